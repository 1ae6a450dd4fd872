"""Arrays on a GPU behave as NumPy's do, and stay there."""

import copy
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
from bits import assert_same_bits
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.backends.device import DeviceData
from narrowcast.backends.registry import open_device

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@contextmanager
def no_downloads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeviceData, "download", lambda _: pytest.fail("an array went to the host"))
        yield


def test_results_stay_on_the_device(gpu):
    x = nc.asarray(VALUES, "bf16", device=gpu)
    with no_downloads():
        results = [x + VALUES, nc.jit(lambda x, n: x * n)(x, 2), nc.grad(lambda x: x.sum())(x)]
        results += [x.T, x[1, 2], nc.asarray(x), nc.from_bits(x.astype(np.int16), "bf16")]
        assert np.result_type(x, 1) == x.dtype
    assert {result.device for result in results} == {gpu}
    assert results[0].tolist() == results[1].tolist() == (2 * VALUES).tolist()
    assert results[2].tolist() == np.ones((4, 6)).tolist()
    assert results[-1].to_bits().tolist() == VALUES.tolist()
    assert nc.jit(lambda x: -x, device="cpu")(x).device == "cpu"


def test_reading_copies_to_the_host(gpu):
    ours, on_host = (nc.asarray(VALUES, "bf16", device=x) for x in (gpu, "cpu"))
    assert repr(ours) == f"{repr(on_host)[:-1]}, device={gpu!r})"
    assert (str(ours), f"{ours:.1f}") == (str(on_host), f"{on_host:.1f}")
    assert (ours.item(7), float(ours[1, 2]), bool(ours[0, 0])) == (7, 8, False)
    assert_same_bits(np.asarray(ours, np.float64), VALUES)
    assert_same_bits(np.from_dlpack(nc.asarray(VALUES, device=gpu), device="cpu"), VALUES)
    with pytest.raises(nc.Error, match="allow a copy"):
        np.asarray(ours, copy=False)
    with pytest.raises(BufferError, match="without a copy"):
        ours.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="read-only"):
        ours.to_bits()[0] = 1


VIEWS = [
    *("x.T", "x[1:3]", "x[::-1, 1::2]", "x[2]", "x[None, :, 3]", "x[:0]", "x[1, 2, ...]"),
    *("x.reshape(2, 12)", "x[1:].ravel()", "x[:, :4].reshape(4, 2, 2)", "np.rot90(x)"),
    *("np.split(x, 2, 1)[1]", "np.diagonal(x)", "np.broadcast_to(x[1], (3, 6))"),
    *("np.lib.stride_tricks.sliding_window_view(x, 3, 1)", "np.einsum('ij->ji', x)"),
]
COPIES = ["x.T.ravel()", "x.T.reshape(24)", "x[1, 2]", "np.unstack(x[0])[1]", "x[[1, 0]]"]


@pytest.mark.parametrize("text", VIEWS + COPIES)
def test_a_view_shares_memory_where_numpys_does(gpu, text):
    arrays = nc.asarray(VALUES, device=gpu), VALUES.copy()
    with no_downloads():
        ours, numpys = (eval(text, {"x": x, "np": np}) for x in arrays)
        for x in arrays:
            x[...] = -VALUES
    assert ours.device == gpu
    assert_same_bits(ours, numpys)


WRITES = [
    *("x[1] = 7", "x[2, 3] = -1", "x[::-2, 1::2] = x[:2, :3]", "x[1:] = x[:-1]", "x += x[0]"),
    *("x.T[1] *= 2", "x[[0, 3], [1, 1]] = 9", "x[VALUES > 20] = 0", "x[:0] = 1"),
    *("np.add(x, 1, out=x, where=VALUES < 3)", "np.add.at(x, [1, 1], 2)"),
]


@pytest.mark.parametrize("text", WRITES)
def test_writes_in_place(gpu, text):
    ours, numpys = nc.asarray(VALUES, device=gpu), VALUES.copy()
    alias = ours[...]
    with no_downloads():
        for x in (ours, numpys):
            exec(text, {"x": x, "np": np, "VALUES": VALUES})
    assert_same_bits(alias, numpys)


def test_a_strided_write_leaves_the_bits_between(gpu):
    codes = np.array([1, 0x7F800001, 2, 0xFFC12345, 3], np.uint32)
    x = nc.from_bits(codes, "f32").to_device(gpu)
    x[::2] = 0
    assert x.to_bits().tolist() == [0, 0x7F800001, 0, 0xFFC12345, 0]
    with pytest.raises(nc.Error, match="read-only"):
        np.broadcast_to(x, (2, 5))[0] = 1


def test_moving_is_a_copy_and_values_cross_in_writes(gpu):
    on_host = nc.asarray(VALUES.copy())
    x = on_host.to_device(gpu)
    on_host[0] = x[1]
    x.to_device("cpu")[...] = 0
    assert_same_bits(x, VALUES)
    assert_same_bits(on_host[0], VALUES[1])


def test_pickling_and_copying(gpu):
    x = nc.asarray(VALUES, device=gpu)
    copies = pickle.loads(pickle.dumps(x.T)).T, copy.deepcopy(x)
    x[...] = -VALUES
    for copied in copies:
        assert copied.device == gpu
        assert_same_bits(copied, VALUES)


@pytest.mark.slow
def test_block_arrays(gpu):
    blocks = pickle.loads(pickle.dumps(nc.quantize(nc.asarray(VALUES, device=gpu), "mxfp4")))
    assert blocks.elements.device == gpu
    assert_same_bits(blocks.dequantize(), nc.quantize(VALUES, "mxfp4").dequantize())


def test_a_split_model_keeps_its_values_on_the_device(gpu):
    nodes = [node("Neg", "x", "n"), node("Reshape", "n shape", "y")]
    proto = model_of(nodes, {"x": ("f4", [4, 6]), "shape": ("i8", [2])})
    y = nc.onnx.load(proto, device=gpu)({"x": VALUES, "shape": nc.asarray([3, 8], device=gpu)})["y"]
    assert y.device == gpu
    assert_same_bits(y, -VALUES.reshape(3, 8))


def test_names_of_devices(gpu):
    assert nc.asarray(1.0, device=f"{gpu}:0").device == gpu
    assert open_device(gpu) is open_device(gpu)
    with pytest.raises(nc.Error, match="device numbered below"):
        nc.asarray(1.0, device=f"{gpu}:99")
    for wrong in ("gpu", "cpu:0", f"{gpu}:-1", f"{gpu}:", 0.5):
        with pytest.raises(nc.Error, match="device must be one of cpu, reference, cuda, opencl"):
            nc.asarray(1.0, device=wrong)
