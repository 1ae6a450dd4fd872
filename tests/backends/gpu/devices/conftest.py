import pytest
import tools

import narrowcast as nc
from narrowcast.backends.registry import open_device


@pytest.fixture(params=["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """A device's name, in pedantic mode. Whoever asks for the CUDA tests must have a card."""
    if request.param == "opencl":
        tools.module("pyopencl")
        try:
            open_device("opencl")
        except nc.Error as error:
            tools.require(False, f"an OpenCL device: {error}")
    with nc.math_mode("pedantic"):
        # Its arithmetic is tried before the first program, which no test should see.
        assert (-nc.asarray([1.0], device=request.param)).tolist() == [-1]
        yield request.param


@pytest.fixture
def driver(pytestconfig):
    """The stand-in for NVIDIA's driver, for tests that look inside it or make it fail."""
    if not hasattr(pytestconfig, "fake_driver"):
        pytest.skip("needs -p fake_cuda")
    open_device("cuda")
    yield pytestconfig.fake_driver
    pytestconfig.fake_driver.failing.clear()
