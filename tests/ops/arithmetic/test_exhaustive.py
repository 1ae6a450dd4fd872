"""All 2**32 inputs of the commonest casts and operations, against ml_dtypes and NumPy."""

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc

pytestmark = pytest.mark.slow

CHUNK = 2**19


def count_mismatches(actual, expected):
    """How many 16-bit codes differ, other than in being different NaNs."""
    actual, expected = (np.asarray(x) for x in (actual, expected))
    differ = actual.view(np.uint16) != expected.view(np.uint16)
    if not differ.any():
        return 0
    return np.count_nonzero(~(np.isnan(actual[differ]) & np.isnan(expected[differ])))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@np.errstate(all="ignore")
def test_every_float32_casts_as_in_ml_dtypes_and_numpy(dtype, set_threads):
    set_threads(1)
    cast, offsets = nc.jit(lambda x: x.astype(dtype)), np.arange(CHUNK, dtype=np.uint32)
    for start in range(0, 2**32, CHUNK):
        x = (offsets + start).view(np.float32)
        # NumPy takes minutes over the overflows and underflows. Rounding is monotonic, so a
        # chunk whose ends round alike has one answer.
        first, last = x[[0, -1]].astype(dtype)
        expected = np.full(CHUNK, first) if first == last else x.astype(dtype)
        assert count_mismatches(cast(x), expected) == 0, f"from code {start:#x}"


@pytest.mark.parametrize("operation", [np.add, np.subtract, np.multiply, np.divide])
@np.errstate(all="ignore")
def test_every_pair_of_bf16_values_equals_ml_dtypes(operation, set_threads):
    set_threads(1)
    compiled, values = nc.jit(operation), np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    for left in values.reshape(-1, CHUNK // values.size, 1):
        assert count_mismatches(compiled(left, values), operation(left, values)) == 0, left
