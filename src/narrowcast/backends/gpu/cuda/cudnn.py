"""Convolutions through cuDNN's graph API, by NVIDIA's front end.

cuDNN labels each of its engines with what it does to the numbers. Only those that add up the
written products, in the accumulator's format and in a fixed order, are admitted.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from narrowcast.backends.device import Launcher, import_extra
from narrowcast.backends.gpu.cuda.calls import Geometry, VendorCall
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.errors import DeviceError
from narrowcast.formats import FLOAT32
from narrowcast.ir import Shape

WORKSPACE_BYTES = 2**30
"""The most that an engine may ask for. It is fixed, so that free memory never changes a bit."""

OLDEST_VERSION = 91200
"""cuDNN 9.12. It may be another package's copy, such as PyTorch's."""

_INSTALL = "In a checkout: pip install '.[cudnn]'"
_RUNTIME_VARIABLE = "CUDNN_FRONTEND_CUDART_LIB_NAME"
_TYPES = {"bfloat16": "BFLOAT16", "float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}
_BARRED = (
    "NONDETERMINISTIC",
    "REDUCED_PRECISION_REDUCTION",
    "DOWN_CONVERT_INPUTS",
    # These two transform the operands, which costs precision and spreads an Inf to its neighbours.
    "FFT",
    "WINOGRAD",
)


def prepare_cudnn(device: CudaDevice, call: VendorCall) -> Launcher:
    cudnn, handle, plan = import_extra("cudnn", "cuda"), open_cudnn(device), call.plan
    assert isinstance(call.problem, Geometry)
    geometry = _at_least_flat(call.problem)
    data, compute = (
        getattr(cudnn.data_type, _TYPES[dtype.name]) for dtype in (plan.result, plan.accumulator)
    )
    graph = cudnn.pygraph(
        io_data_type=data, intermediate_data_type=compute, compute_data_type=compute, handle=handle
    )
    filters, image = (
        graph.tensor(dim=list(shape), stride=_packed(shape), data_type=data)
        for shape in (geometry.filters, geometry.image)
    )
    result = graph.conv_fprop(  # A cross-correlation. The channels of the two imply the groups.
        image=image,
        weight=filters,
        padding=list(geometry.padding),
        stride=list(geometry.strides),
        dilation=list(geometry.dilations),
    )
    tensors = [filters, image]
    if call.has_bias:  # The bias meets the sums in the compute type.
        shape = (1, geometry.result[1], *[1] * len(geometry.padding))
        tensors.append(graph.tensor(dim=list(shape), stride=_packed(shape), data_type=data))
        result.set_dim(list(geometry.result)).set_stride(_packed(geometry.result))
        result = graph.bias(input=result, bias=tensors[-1])
    result.set_output(True).set_data_type(data)
    result.set_dim(list(geometry.result)).set_stride(_packed(geometry.result))

    # Tensor cores have no float32: they would take it for TF32.
    barred = [*_BARRED, *["TENSOR_CORE"] * (plan.result == FLOAT32 and plan.compute != "TF32")]
    with _own_runtime():
        graph.validate()
        graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
    graph.deselect_workspace_greater_than(WORKSPACE_BYTES)
    graph.check_support()
    graph.build_plans()
    workspace_bytes = graph.get_workspace_size()

    def launch(addresses: Sequence[int]) -> None:
        workspace = device.allocate(workspace_bytes)
        places = dict(zip((*tensors, result), addresses, strict=True))
        graph.execute(places, workspace.address, handle=handle)

    return launch


def _at_least_flat(geometry: Geometry) -> Geometry:
    """cuDNN's engines are for two or three spatial axes, so a line becomes an image one high."""
    if len(geometry.padding) > 1:
        return geometry
    image, filters, result = ((*shape[:2], 1, *shape[2:]) for shape in geometry[:3])
    padding, strides, dilations = geometry[3:]
    return Geometry(image, filters, result, (0, *padding), (1, *strides), (1, *dilations))


def _packed(shape: Shape) -> list[int]:
    """Unlike ours, cuDNN's stride of an axis of size 1 is not 0."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@cache
def open_cudnn(device: CudaDevice) -> Any:
    """A new handle works on the legacy default stream, which is the device's."""
    with _own_runtime():
        cudnn = import_extra("cudnn", "cuda")
        try:
            version = cudnn.backend_version()
        except RuntimeError as error:
            raise DeviceError(f"its library is missing ({error}). {_INSTALL}") from None
        if version < OLDEST_VERSION:
            raise DeviceError(f"expected version {OLDEST_VERSION} or later; got {version}")
        return cudnn.create_handle()


@contextmanager
def _own_runtime() -> Iterator[None]:
    """The front end opens a CUDA runtime when it first needs one. Left to itself it prefers that
    of CUDA 12, and does not find a wheel's copy. A user's own choice stands."""
    if _RUNTIME_VARIABLE in os.environ:
        yield
        return
    runtime = import_extra("cuda.pathfinder", "cuda").load_nvidia_dynamic_lib("cudart")
    os.environ[_RUNTIME_VARIABLE] = runtime.abs_path or "libcudart.so.13"
    try:
        yield
    finally:
        os.environ.pop(_RUNTIME_VARIABLE, None)
