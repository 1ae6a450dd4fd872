"""Code that asks about types, and arrays whose type has its own arithmetic."""

import numbers
from collections import abc

import numpy as np
import pytest
from api.compiling.ways import WAYS, compiled

import narrowcast as nc

MATRIX = np.array([[1.0, 2.0], [3.0, 4.0]]).view(np.matrix)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_a_dtype_equals_the_names_that_numpys_does(dtype):
    names = ["float32", "f4", "<f4", ">f4", "single", "float", "f8", "half", "int32", "?", "no"]

    def answers(x):
        return [x.dtype == name for name in names] + [name != x.dtype for name in names]

    x = np.ones(2, dtype)
    assert answers(nc.asarray(x)) == nc.jit(answers)(x) == answers(x)


def test_a_format_equals_our_names_for_it():
    assert nc.Format(8, 7) == "bfloat16" and nc.Format(8, 7) in ("f16", "BF16")
    assert nc.Format(5, 4) == "e5m4" and nc.Format(5, 10) == "f16" and nc.Format(4, 3) != "e4m3"


def test_isinstance_gives_plain_pythons_answers():
    def answers(*values):
        types = (bool, int, float, np.float32, np.ndarray, numbers.Integral)
        return [[np.isscalar(x), *(isinstance(x, each) for each in types)] for x in values]

    values = (True, 1, 1.0, np.float32(1), np.array(1.0), np.ones(2))
    assert nc.jit(answers)(*values) == answers(*values)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("value", [1, 1.0, np.float32(1), np.int8(1), np.array(1.0), np.ones(2)])
def test_duck_typing_gives_plain_pythons_answers(value, way):
    def answers(x):
        types = (abc.Iterable, abc.Sized, abc.Container, abc.Sequence, abc.Hashable, np.generic)
        names = ("__len__", "__iter__", "__index__", "shape", "dtype", "astype", "keys")
        found = [*(isinstance(x, each) for each in types), *(hasattr(x, name) for name in names)]
        return np.array([*found, np.iterable(x), getattr(x, "ndim", 7), type(x) in (list, tuple)])

    assert compiled(way, answers, "reference")(value).tolist() == answers(value).tolist()


def test_a_traced_number_still_takes_an_arrays_methods():
    total = nc.fori_loop(0, 4, lambda i, total: total + i.astype("f32").sum() * i.size, 0)
    assert total.item() == 6


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_format_has_the_attributes_of_its_dtype(dtype):
    for name in ("char", "str", "num", "byteorder", "isnative", "names", "shape", "hasobject"):
        assert getattr(nc.asarray(np.ones(2, dtype)).dtype, name) == getattr(np.dtype(dtype), name)
    with pytest.raises(nc.Error, match=r"to give \.char; got tf32\. Write \.name"):
        _ = nc.asarray([1], "tf32").dtype.char


def test_an_array_with_its_own_arithmetic_is_refused():
    class Metres(np.ndarray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    ours = nc.asarray(np.eye(2))
    for call in [
        lambda: nc.jit(lambda m: m * m)(MATRIX),
        lambda: nc.jit(lambda x: x * MATRIX)(ours),
        lambda: nc.grad(lambda m: (m * m).sum())(MATRIX),
        lambda: MATRIX * ours,
        lambda: nc.jit(np.negative)(np.ones(2).view(Metres)),
    ]:
        with pytest.raises(TypeError, match=r"got a (matrix|Metres).*np\.asarray"):
            call()


def test_a_subclass_that_computes_as_numpy_does_is_taken(tmp_path):
    mapped = np.memmap(tmp_path / "values", np.float32, "w+", shape=2)
    assert nc.jit(lambda x: x + 1)(mapped).tolist() == [1, 1]


@pytest.mark.parametrize(
    "arguments",
    [([1, 2],), ([1, 2], "bf16"), (MATRIX.A,), (MATRIX.A, "bf16"), (MATRIX.A, MATRIX.dtype)],
)
def test_calling_the_type_of_arrays_says_what_to_write(arguments):
    with pytest.raises(nc.Error, match=r"test_types.py:\d+: expected nc\.asarray\(values, dtype\)"):
        nc.Array(*arguments)
