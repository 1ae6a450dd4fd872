import pytest

import narrowcast as nc
from narrowcast.runtime.pool import thread_count


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests compile what they run, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NARROWCAST_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return request.param


@pytest.fixture
def set_threads():
    before = thread_count()
    yield nc.set_num_threads
    nc.set_num_threads(before)
