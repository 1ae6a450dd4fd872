"""CUDA's own side: DLPack, streams and failures. These run on a card, or on the stand-in driver."""

import gc

import numpy as np
import pytest
from bits import assert_same_bits
from cards import require_libraries
from dlpack_peer import Producer, consume
from fake_nvidia_libraries import in_memory_of

import narrowcast as nc
from narrowcast.backends.gpu.backend import load_function
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.backends.registry import open_device

pytestmark = pytest.mark.gpu

VALUES = np.arange(48, dtype=np.float32).reshape(4, 12)


def lent(array, **layout):
    """Another library's tensor, as it seems, in the memory of a float32 array of ours."""
    layout = {"shape": array.shape, "device": (2, 0)} | layout
    producer = Producer(array._data.memory.address, 2, 32, **layout)
    producer.array = array
    return producer


@pytest.mark.parametrize("skip", [0, 1, 3, 4])
@pytest.mark.parametrize("kind", [2, 13], ids=["device", "managed"])
def test_a_tensor_is_used_where_it_is(skip, kind):
    owner = nc.asarray(VALUES, device="cuda")
    producer = lent(owner, shape=(4, 8), strides=(12, 1), byte_offset=4 * skip, device=(kind, 0))
    result = nc.jit(lambda x: -x)(producer)
    assert (result.device, producer.streams, producer.deletions) == ("cuda", [1], 1)
    assert_same_bits(result, -VALUES[:, skip : skip + 8])
    nc.asarray(producer)[1] = np.zeros(8, np.float32)
    assert not np.asarray(owner)[1, skip : skip + 8].any()


def test_a_tensor_with_negative_strides_or_an_odd_address():
    owner = nc.asarray(VALUES, device="cuda")
    flipped = nc.asarray(lent(owner, strides=(-12, 1), byte_offset=4 * 36))
    assert_same_bits(flipped, VALUES[::-1])
    assert_same_bits(-flipped, -VALUES[::-1])
    with pytest.raises(nc.Error, match="multiple of 4 bytes"):
        nc.asarray(lent(owner, shape=(2,), byte_offset=2))


def test_an_array_is_lent_where_it_is_and_outlives_its_name():
    x = nc.asarray(VALUES, "bf16", device="cuda")
    assert x.__dlpack_device__() == (2, 0)
    seen = consume(x[1:, 2:].T.__dlpack__(max_version=(1, 0), stream=1))
    assert (seen.kind, seen.code, seen.bits, seen.flags) == (2, 4, 16, 0)
    assert (seen.data - x._data.memory.address, seen.shape, seen.strides) == (28, (10, 3), (1, 12))
    copied = consume(x[::-1].__dlpack__(max_version=(1, 0)))
    assert (copied.flags, copied.strides) == (2, (12, 1))
    del x
    others = [nc.asarray(-VALUES, "bf16", device="cuda") for _ in range(8)]
    for each, expected in [(seen, VALUES[1:, 2:].T), (copied, VALUES[::-1])]:
        layout = {"shape": each.shape, "strides": each.strides, "device": (2, 0)}
        assert_same_bits(nc.asarray(Producer(each.data, 4, 16, **layout)), expected)
        each.delete()
    assert_same_bits(others[0], -VALUES)


def test_a_consumers_stream_is_accepted():
    device = open_device("cuda")
    with device.active():
        stream = int(device.call("cuStreamCreate", 1))
    x = -nc.asarray(VALUES, device="cuda")
    for each in (stream, 2, -1, None):
        consume(x.__dlpack__(stream=each)).delete()
    with pytest.raises(BufferError, match="stream's handle"):
        x.__dlpack__(stream="default")


def test_the_threads_own_context_is_left_alone():
    device = open_device("cuda")
    before = int(device.call("cuCtxGetCurrent"))
    assert_same_bits(-nc.asarray(VALUES, device="cuda"), -VALUES)
    assert int(device.call("cuCtxGetCurrent")) == before


@pytest.mark.whole_card
def test_a_full_card_gives_an_error_and_recovers():
    device, blocks = open_device("cuda"), []

    def fill():
        while True:
            blocks.append(device.allocate(device.memory_bytes // 20))

    with pytest.raises(MemoryError, match="cannot allocate"):
        fill()
    count = len(blocks)
    blocks.append(blocks)  # Only the collector can free these.
    blocks = []
    assert device.allocate(count // 2 * device.memory_bytes // 20).nbytes


@pytest.fixture
def libraries(pytestconfig, monkeypatch):
    """NVIDIA's own on a card. With the stand-in driver, stand-ins that work in its memory."""
    if driver := getattr(pytestconfig, "fake_driver", None):
        in_memory_of(driver, monkeypatch)
    require_libraries("cuBLAS", "cuDNN")


@pytest.mark.parametrize("fmt", ["bf16", "f16", "f32", "f64", "e4m3fn"])
def test_vendor_routines_find_inputs_weights_and_temporaries(libraries, fmt):
    """Sums of these small integers are exact in any order."""

    def whole(*shape):
        return nc.asarray(np.random.default_rng(shape).integers(-2, 3, shape), fmt)

    weights, arguments = whole(48, 16), (whole(35, 32), whole(32, 48), whole(2, 8, 9, 9))
    filters = whole(8, 8, 3, 3)

    def function(a, b, image):
        hidden = np.clip(a @ b, -2, 2)
        return hidden, hidden @ weights, nc.conv(image, filters, padding=1)

    a, *others = (x.to_device("cuda") for x in arguments)
    expected = nc.jit(function)(arguments[0][3:], *arguments[1:])
    for actual, wanted in zip(nc.jit(function)(a[3:], *others), expected, strict=True):
        assert_same_bits(actual, wanted)
    assert "cuBLAS" in nc.jit(function).lower(a[3:], *others, target="sm_90").graph


def test_a_call_waits_only_if_another_library_has_its_argument(driver):
    x = nc.asarray(VALUES, device="cuda")
    np.negative(x)
    assert driver.queue
    nc.jit(lambda x: -x)(lent(x))
    assert not driver.queue


def test_lent_memory_is_not_reused_before_the_consumer_is_done(driver):
    x = -nc.asarray(VALUES, device="cuda")
    consume(x.__dlpack__(stream=77)).delete()
    assert driver.waits[-1] == (77, 1) and not driver.events
    before = driver.calls["cuCtxSynchronize"]
    del x
    open_device("cuda").allocate(1)
    assert driver.calls["cuCtxSynchronize"] > before


def test_two_cards(driver):
    first, second = (nc.asarray(VALUES, device=name) for name in ("cuda", "cuda:1"))
    assert (open_device("cuda:1").target.name, second.__dlpack_device__()) == ("sm_75", (2, 1))
    with pytest.raises(nc.Error, match="some on cuda and some on cuda:1"):
        first + second
    assert_same_bits(first.to_device("cuda:1") + second, 2 * VALUES)
    moved = nc.jit(np.add, device="cuda:1")(first, second)
    assert moved.device == "cuda:1"
    assert_same_bits(moved, 2 * VALUES)


def test_modules_are_unloaded_after_their_last_use(driver):
    result = nc.jit(lambda x: x * x - x, device="cuda")(VALUES)
    loaded = set(driver.modules)
    load_function.cache_clear()
    gc.collect()
    nc.jit(lambda x: x * x + x, device="cuda")(VALUES)
    assert max(loaded) not in driver.modules
    assert_same_bits(result, VALUES * VALUES - VALUES)


def test_the_compilers_complaint_is_passed_on():
    device = open_device("cuda")
    with pytest.raises(nc.Error, match=r"cuModuleLoadDataEx.*INVALID_PTX.*ptxas"), device.active():
        device.load(b".version 7.0\n.target sm_75\n.address_size 64\nnonsense")


@pytest.mark.parametrize(
    "function",
    [
        *("cuCtxPushCurrent", "cuMemAlloc", "cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemcpyDtoDAsync"),
        *("cuModuleLoadDataEx", "cuModuleGetFunction", "cuLaunchKernel", "cuStreamSynchronize"),
        *("cuEventCreate", "cuEventRecord", "cuStreamWaitEvent", "cuMemFree", "cuCtxSynchronize"),
    ],
)
def test_every_status_is_checked(driver, function):
    def use():
        x = nc.jit(lambda x: -x, device="cuda")(VALUES)
        x.__dlpack__(stream=77, copy=True)
        x.tolist()
        open_device("cuda").trim()

    open_device("cuda").trim()
    load_function.cache_clear()
    driver.failing[function] = 719
    with pytest.raises(nc.Error, match=f"cuda: {function} failed with CUDA_ERROR_LAUNCH_FAILED"):
        use()
    assert not driver.contexts


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("cuInit", 100, "No NVIDIA card"),
        ("cuInit", 3, "forked"),
        ("cuDeviceGetCount", 803, "SYSTEM_DRIVER_MISMATCH"),
        ("cuDevicePrimaryCtxRetain", 46, "DEVICE_UNAVAILABLE"),
    ],
)
def test_a_driver_that_does_not_start(driver, function, status, message):
    driver.failing[function] = status
    with pytest.raises(nc.Error, match=message):
        CudaDevice("cuda", 0)
