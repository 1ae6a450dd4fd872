"""PyTorch and CuPy on the same card. PyTorch's half also runs on the CPU, where CI can check it."""

import numpy as np
import pytest
import tools

import narrowcast as nc


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, pytestconfig):
    torch = tools.module("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch, request.param


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float32", "int64"])
def test_pytorch_shares_memory_both_ways(place, name):
    torch, device = place
    tensor = torch.arange(12, device=device).reshape(3, 4).to(getattr(torch, name))
    for view in (tensor, tensor.T, tensor[1:, 1:]):
        ours = nc.asarray(view)
        assert (ours.device, ours.tolist()) == (device, view.float().tolist())
        assert torch.from_dlpack(ours).data_ptr() == view.data_ptr()
        result = torch.from_dlpack(nc.jit(lambda x: x + x)(view))
        assert (result.dtype, result.device) == (view.dtype, view.device)
        assert torch.equal(result.float(), 2 * view.float())
        assert nc.jit(lambda x: x, device="cpu")(view).tolist() == view.float().tolist()


def test_work_on_another_stream_is_waited_for(place):
    torch, device = place
    backend, size = getattr(torch, device), 2**26 if device == "cuda" else 2**8
    double = nc.jit(lambda x: x + x)
    with backend.stream(backend.Stream()):
        x = torch.zeros(size, device=device)
        for _ in range(20):
            x = torch.from_dlpack(double(x + 1)) - x - 1
        assert x.min() == x.max() == 20


@pytest.mark.gpu
def test_cupy_shares_memory_both_ways():
    cupy = pytest.importorskip("cupy")
    theirs = cupy.arange(12, dtype=np.float16).reshape(3, 4)[:, 1:]
    ours = nc.asarray(theirs)
    assert (ours.device, cupy.from_dlpack(ours).data.ptr) == ("cuda", theirs.data.ptr)
    assert cupy.from_dlpack(nc.jit(lambda x: x + x)(theirs)).tolist() == (2 * theirs).tolist()
