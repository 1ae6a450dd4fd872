"""`asarray`, `from_bits`, and the ways out of an `Array`."""

import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from formats.samples import NARROW_DTYPES

import narrowcast as nc


@pytest.mark.parametrize("dtype", [*NARROW_DTYPES, np.float32, np.float64, np.int8, bool], ids=str)
def test_memory_is_shared_both_ways(dtype):
    source = np.ones((4, 6), dtype)[::2, ::-1].T
    for array in (nc.asarray(source), nc.asarray(source, dtype)):
        view = np.asarray(array)
        assert array.dtype == view.dtype == source.dtype
        assert np.shares_memory(view, source) and np.shares_memory(array.to_bits(), source)
        assert not np.shares_memory(np.array(array), source)


def test_swapped_and_unaligned_data():
    values = np.array([1.5, -2], np.float32)
    unaligned = np.frombuffer(b"\0" + values.tobytes(), np.float32, offset=1)
    for source in (values.astype(">f4"), unaligned):
        assert (nc.asarray(source) * 2).tolist() == [3, -4]
    assert nc.from_bits(np.array([0x3FC0, -0x4000], ">i2"), "bf16").tolist() == [1.5, -2]


def test_dlpack_only_objects():
    source = np.arange(3, dtype=np.float32)

    class Tensor:
        __dlpack__, __dlpack_device__ = source.__dlpack__, source.__dlpack_device__

    assert np.shares_memory(np.asarray(nc.asarray(Tensor())), source)


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    for dtype in (
        torch.float16,
        torch.float32,
        torch.float64,
        torch.int64,
        torch.uint8,
        torch.bool,
    ):
        tensor = torch.arange(6).reshape(2, 3).to(dtype).T
        array = nc.asarray(tensor)
        assert array.tolist() == tensor.tolist()
        assert np.shares_memory(np.asarray(array), tensor.numpy())
    narrow = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    array = nc.from_bits(narrow.view(torch.int16), "bf16")
    narrow[0] = 3
    assert array.tolist() == [3, -2]
    assert nc.asarray(narrow).tolist() == [3, -2]
    with pytest.raises(nc.Error, match="detach"):
        nc.asarray(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("beside", [[], [0.5], [-1], ["1"], [2**200], [np.float32(1)]], ids=str)
def test_large_integers_are_rounded_once(beside):
    for power in (60, 63, 100):
        array = nc.asarray([2**power + 2 ** (power - 8) + 1, *beside], "bf16")
        assert array.tolist()[0] == 2**power + 2 ** (power - 7)


def test_integers_beyond_every_format():
    assert nc.asarray([10**5000, -(10**5000)], "bf16").tolist() == [math.inf, -math.inf]
    assert nc.asarray(2**70).dtype == np.float64


def test_integer_types_are_read_exactly():
    assert nc.asarray(["9007199254740993", "-2.9"], "int64").tolist() == [2**53 + 1, -2]
    assert nc.asarray([2**64 - 1, 0.5, math.nan, -1.0], "uint64").tolist() == [2**64 - 1, 0, 0, 0]
    assert nc.asarray([2**200, 0], bool).tolist() == [True, False]
    for numbers, dtype in [([1, 300], "int8"), (-1, "uint8"), ([10**5000], "int64")]:
        with pytest.raises(OverflowError, match=f"integer that {dtype} holds"):
            nc.asarray(numbers, dtype)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="long double is float64 here")
def test_long_doubles_are_rounded_once():
    above_tie = np.longdouble(1 + 2**-8) + np.longdouble(2**-60)
    assert_same_bits(nc.asarray(np.array([above_tie, -0.0]), "bf16"), [1.0078125, -0.0])


def test_lists_of_arrays():
    def gather(x):
        return nc.asarray([[x, 2.5], [x * 2, "0.1"]], "bf16")

    one = nc.asarray(1, nc.Format(5, 4))
    for result in (gather(one), nc.jit(gather)(one)):
        assert result.tolist() == [[1, 2.5], [2, 0.10009765625]]
    assert nc.asarray([one, one]).dtype == one.dtype
    assert nc.asarray([[], []], "bf16").shape == (2, 0)


def endless_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 2], [3]], "equal lengths"),
        ([["1", "2"], "3"], "equal lengths"),
        ([nc.asarray([1, 2]), nc.asarray([3])], "shapes"),
        (endless_list(), "nested"),
        (1j, "complex"),
        (np.ones(2, np.complex64), "complex64"),
        ([2**100, 1j], "complex"),
        (None, "NoneType"),
        ({"a": 1}, "dict"),
        (b"1.5", "expected an array"),
        (np.ma.masked_array([1.0], [True]), "masked"),
        (np.eye(2).view(np.matrix), "got a matrix"),
        (np.array(["2020-01-01"], "datetime64[D]"), "datetime"),
    ],
)
def test_what_is_not_an_array_is_refused(value, message):
    with pytest.raises(nc.Error, match=message):
        nc.asarray(value, "bf16")


def test_from_bits():
    codes = np.array([0x3F80, 0xC000], np.uint16)
    assert np.shares_memory(nc.from_bits(codes, "bf16").to_bits(), codes)
    assert nc.from_bits(0x7E, "e4m3fn").item() == 448
    assert_same_bits(nc.from_bits([2**63, 1], "f64"), [-0.0, 5e-324])
    assert nc.from_bits([], "tf32").to_bits().dtype == np.uint32
    assert nc.jit(lambda codes: nc.from_bits(codes, "bf16") * 2)(codes).tolist() == [2, -4]


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([16], "from 0 to 0xf; got 0x10"),
        (np.uint8([16]), "got 0x10"),
        ([-1], "got -0x1"),
        ([2**80], "from 0 to 0xf"),
        ([1.0], "integer codes"),
        ([True], "integer codes"),
        (nc.asarray([1], "bf16"), "integer codes"),
        ("7", "integer codes"),
        ([[1], [2, 3]], "equal lengths"),
    ],
)
def test_bad_codes(codes, message):
    with pytest.raises(nc.Error, match=message):
        nc.from_bits(codes, "e2m1fn")


def test_a_format_without_a_dtype_leaves_exactly():
    assert np.asarray(nc.asarray([1.0625], nc.Format(5, 4))).dtype == np.float32
    wide = nc.asarray([1 + 2**-40], nc.Format(11, 40))
    assert np.asarray(wide).tolist() == [1 + 2**-40]
    with pytest.raises(ValueError, match="cannot be viewed"):
        np.asarray(wide, copy=False)


def test_numpy_conversions_round_once():
    assert np.asarray(nc.asarray(1 + 2**-8 + 2**-40), ml_dtypes.bfloat16) == 1.0078125
    assert float(np.asarray(nc.asarray(16842753), ml_dtypes.bfloat16)) == 16908288
    assert np.asarray(nc.asarray([1.5], "bf16"), complex).tolist() == [1.5]
    with pytest.raises(ValueError, match="cannot be viewed"):
        np.asarray(nc.asarray([1], "bf16"), np.float32, copy=False)


def test_python_conversions():
    x = nc.asarray(-2.5, "e5m2")
    assert (float(x), int(x), bool(x), [10, 20][nc.asarray(1)]) == (-2.5, -2, True, 20)
    copy = pickle.loads(pickle.dumps(x))
    assert (copy.item(), copy.dtype) == (-2.5, x.dtype)
    for refused in (lambda: bool(nc.asarray([1, 2])), lambda: int(nc.asarray(math.nan))):
        with pytest.raises(nc.Error):
            refused()
