"""The 4-bit integers that quantised models return are arrays like any other."""

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc

VALUES = np.arange(-8, 8).reshape(4, 4)


def test_arithmetic_wraps(device):
    x = nc.asarray(VALUES.tolist(), "int4", device=device)
    assert np.asarray(x).dtype == ml_dtypes.int4
    assert (x @ x).astype("f32").tolist() == ((VALUES @ VALUES + 8) % 16 - 8).tolist()
    assert (x[2:] ** x[2:]).tolist() == ((VALUES[2:] ** VALUES[2:] + 8) % 16 - 8).tolist()
    assert str(x[0]) == "[-8 -7 -6 -5]"
    with pytest.raises(OverflowError, match="int4 holds; got 100"):
        x + 100
