"""DLPack on the host, against PyTorch, JAX, NumPy, and a producer and a consumer written here."""

import copy
import ctypes
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import tools
from bits import all_codes, assert_same_bits
from dlpack_peer import Producer, consume
from onnx import TensorProto, helper

import narrowcast as nc

WHOLE = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FP8 = [f"float8_{x}" for x in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
IN_TORCH = [*WHOLE, "bool", "float16", "bfloat16", "float32", "float64", *FP8]
IN_JAX = [x for x in IN_TORCH if "64" not in x]
IN_JAX += ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]
PADDED = {
    "float6_e2m3fn": (15, 6),
    "float6_e3m2fn": (16, 6),
    "float4_e2m1fn": (17, 4),
    "int4": (0, 4),
    "uint2": (1, 2),
}


@pytest.fixture
def torch():
    return tools.module("torch")


@pytest.fixture
def jax():
    return tools.module("jax")


def sample(name):
    return nc.asarray(np.array([[1, 2, 4], [8, 1, 2]]), name, device="reference").to_device("cpu")


def address(array):
    return array.to_bits().ctypes.data


@pytest.mark.parametrize("name", IN_TORCH)
def test_pytorch_shares_every_type_both_ways(torch, name):
    ours = sample(name)
    tensor = torch.from_dlpack(ours)
    assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, name), address(ours))
    assert tensor.double().tolist() == ours.tolist()
    back = nc.asarray(tensor)
    assert (back.dtype, address(back), back.tolist()) == (ours.dtype, address(ours), ours.tolist())


@pytest.mark.parametrize("name", IN_JAX)
def test_jax_shares_every_type_both_ways(jax, name):
    ours = sample(name).copy()  # Results are aligned as JAX wants.
    theirs = jax.dlpack.from_dlpack(ours)
    assert (theirs.dtype.name, theirs.unsafe_buffer_pointer()) == (name, address(ours))
    assert_same_bits(theirs, ours)
    back = nc.asarray(theirs)
    assert (back.dtype, address(back)) == (ours.dtype, address(ours))


def test_a_jax_array_stays_immutable(jax):
    with pytest.raises(nc.Error, match="read-only"):
        nc.asarray(jax.numpy.ones(3, "bfloat16"))[0] = 2


@pytest.mark.parametrize("name", ["int4", "float4_e2m1fn"])
def test_jax_unpacks_what_it_cannot_lend(jax, name):
    assert nc.asarray(jax.numpy.array([1, 2, 3], name)).tolist() == [1, 2, 3]


def test_writes_are_seen_on_both_sides(torch):
    tensor = torch.zeros(4, dtype=torch.bfloat16)
    ours = nc.asarray(tensor)
    ours[1] = 3
    torch.from_dlpack(ours)[2] = 5
    assert tensor.tolist() == ours.tolist() == [0, 3, 5, 0]


def test_tensors_go_straight_to_functions_and_models(torch):
    tensor = torch.arange(24.0).reshape(4, 6).bfloat16()
    views = [tensor.T, tensor[1:, 1::2], tensor[2].expand(3, 6), tensor[1, 1], tensor[:0]]
    for view in views:
        assert nc.jit(lambda x: x * 3)(view).tolist() == (view * 3).tolist()
        assert nc.asarray(view).shape == view.shape
    assert (nc.asarray(tensor) + tensor).tolist() == (tensor + tensor).tolist()
    assert nc.grad(lambda x: (x * x).sum())(tensor).tolist() == (2 * tensor).tolist()
    assert nc.asarray([tensor[0], tensor[1]]).tolist() == tensor[:2].tolist()
    assert nc.from_bits(tensor.view(torch.int16), "bf16").tolist() == tensor.tolist()
    x, y = (helper.make_tensor_value_info(x, TensorProto.BFLOAT16, [4, 6]) for x in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "g", [x], [y])
    assert nc.onnx.load(helper.make_model(graph))({"x": tensor})["y"].tolist() == (-tensor).tolist()


def test_a_lazy_negation_keeps_its_sign(torch):
    tensor = torch.tensor([1 + 2j]).conj().imag
    assert tensor.is_neg() and nc.asarray(tensor).tolist() == [-2]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda torch: torch.ones(2, requires_grad=True), r"needs a gradient.*detach"),
        (lambda torch: torch.ones(2, dtype=torch.complex64), "complex"),
        (lambda torch: torch.ones(2).to_sparse(), "layout"),
        (lambda torch: torch.ones(2, device="meta"), "cannot read a Tensor"),
        (lambda torch: torch.zeros(2).view(torch.float4_e2m1fn_x2), "packed"),
    ],
)
def test_a_tensor_that_cannot_be_read_says_why(torch, make, reason):
    for read in (nc.asarray, nc.jit(lambda x: x)):
        with pytest.raises(nc.Error, match=reason):
            read(make(torch))


@pytest.mark.parametrize("name", PADDED)
def test_codes_of_under_a_byte_are_flagged_as_padded(name):
    ours = nc.asarray([0, 1, 1], name)
    seen = consume(ours.__dlpack__(max_version=(1, 1)))
    assert (seen.code, seen.bits, seen.lanes, seen.flags) == (*PADDED[name], 1, 4)
    codes = ours.to_bits()
    assert nc.asarray(Producer(codes, *PADDED[name], flags=4)).tolist() == [0, 1, 1]
    with pytest.raises(nc.Error, match="packed"):
        nc.asarray(Producer(codes, *PADDED[name]))
    for older in (None, (1, 0)):
        with pytest.raises(BufferError, match="one value to a byte"):
            ours.__dlpack__(max_version=older)


def test_a_format_that_dlpack_lacks_is_named():
    with pytest.raises(BufferError, match="no type for tf32"):
        nc.asarray([1], "tf32").__dlpack__()


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_byte_offsets_and_missing_strides(version):
    values = np.arange(8, dtype=np.float32)
    producer = Producer(values, 2, 32, shape=(2, 3), byte_offset=8, version=version)
    assert nc.asarray(producer).tolist() == [[2, 3, 4], [5, 6, 7]]


def test_misaligned_data_is_copied():
    raw = np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), np.uint8)
    assert (nc.asarray(Producer(raw, 2, 32, shape=(2,), byte_offset=1)) * 2).tolist() == [2, 4]


def test_a_later_major_version_is_refused_and_freed():
    producer = Producer(np.ones(2, np.float32), 2, 32, version=(2, 0))
    with pytest.raises(nc.Error, match="expected version 1; got 2"):
        nc.asarray(producer)
    gc.collect()
    assert producer.deletions == 1


def test_borrowed_memory_is_freed_once_after_its_last_view():
    producer = Producer(np.ones(4, np.float32), 2, 32)
    view = np.asarray(nc.asarray(producer)[1:])
    gc.collect()
    assert producer.deletions == 0
    del view
    assert producer.deletions == 1


@pytest.mark.parametrize("version", [None, (1, 1)])
def test_lent_memory_lives_until_the_deleter_is_called_from_any_thread(version):
    values = np.ones(4, np.float32)
    alive, ours = weakref.ref(values), nc.asarray(values)
    unused, seen = (
        ours.__dlpack__(max_version=version),
        consume(ours.__dlpack__(max_version=version)),
    )
    del values, ours, unused
    gc.collect()
    assert alive() is not None and ctypes.c_float.from_address(seen.data).value == 1
    thread = threading.Thread(target=seen.delete)  # ctypes drops the GIL for the call.
    thread.start()
    thread.join()
    assert alive() is None


def test_a_deleter_may_be_called_after_the_interpreter_has_gone():
    code = """if True:
        import ctypes, numpy as np, narrowcast as nc
        from dlpack_peer import consume
        ours = nc.asarray(np.ones(4, np.float32))
        kept, seen = np.from_dlpack(ours), consume(ours.__dlpack__(max_version=(1, 1)))
        words = map(ctypes.c_void_p, (seen.deleter, seen.address, None))
        ctypes.CDLL(None).__cxa_atexit(*words)
    """
    path = f"import sys; sys.path[:] = {sys.path!r}\n"
    done = subprocess.run([sys.executable, "-c", path + code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_read_only_data_is_flagged_or_copied():
    values = np.ones(3, np.float32)
    values.flags.writeable = False
    ours = nc.asarray(values)
    assert not np.from_dlpack(ours).flags.writeable
    assert np.shares_memory(np.from_dlpack(ours), values)
    assert consume(ours.__dlpack__()).data != address(ours)
    with pytest.raises(BufferError, match="read-only"):
        ours.__dlpack__(copy=False)
    with pytest.raises(nc.Error, match="read-only"):
        nc.asarray(Producer(np.ones(3, np.float32), 2, 32, flags=1))[0] = 2


def test_negative_strides_are_copied_for_consumers(torch):
    flipped = sample("bfloat16")[:, ::-1]
    assert torch.from_dlpack(flipped).tolist() == flipped.tolist()
    with pytest.raises(BufferError, match="negative stride"):
        torch.from_dlpack(flipped, copy=False)
    assert torch.from_dlpack(flipped[:, :1], copy=False).tolist() == [[4], [2]]


def test_the_copy_device_and_stream_arguments():
    ours = sample("float32")
    assert ours.__dlpack_device__() == (1, 0)
    copied = consume(ours.__dlpack__(max_version=(1, 0), copy=True, dl_device=(1, 0)))
    assert copied.flags == 2 and copied.data != address(ours)
    with pytest.raises(BufferError, match="to_device"):
        ours.__dlpack__(dl_device=(2, 0))
    with pytest.raises(BufferError, match="no stream"):
        ours.__dlpack__(stream=5)


COPIERS = [copy.deepcopy, *(lambda x, n=n: pickle.loads(pickle.dumps(x, n)) for n in (2, 5))]


@pytest.mark.parametrize("copier", COPIERS, ids=["deepcopy", "pickle2", "pickle5"])
def test_arrays_pickle_and_deep_copy(copier, device):
    formats = ["bf16", "e2m1fn", nc.Format(5, 4)]
    arrays = [*map(all_codes, formats), *map(sample, ["int4", "bool"]), sample("f16").T[::-1]]
    for array in (x.to_device(device) for x in arrays):
        copied = copier(array)
        assert (copied.dtype, copied.device) == (array.dtype, device)
        assert_same_bits(copied, array)
        assert not np.shares_memory(copied.to_bits(), array.to_bits())
    blocks = nc.quantize(nc.asarray(np.arange(40.0), "f32", device=device), "nvfp4")
    assert_same_bits(copier(blocks).dequantize(), blocks.dequantize())
    total = alias = copier(sample("bf16").sum())
    total += 1
    assert (alias, total) == (18, 19)
