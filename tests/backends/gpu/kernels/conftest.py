import pytest

import narrowcast as nc
from narrowcast.backends.gpu.schedule import tiles


@pytest.fixture(autouse=True)
def pedantic_with_large_tiles(monkeypatch):
    """With this limit, matrices of a testable size get every tile."""
    monkeypatch.setattr(tiles, "ENOUGH_BLOCKS", 1)
    with nc.math_mode("pedantic"):
        yield
