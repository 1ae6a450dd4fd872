"""PyTorch's tensors and types as ours, and back. On the CPU, no element is copied."""

from functools import cache

import numpy as np
import torch

from narrowcast.errors import OperandTypeError, UnsupportedError
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, DType, Format, as_dtype, storage
from narrowcast.trace import Stored

_CODES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
HALVES = {FLOAT16: torch.float16, BFLOAT16: torch.bfloat16}


@cache
def our_type(dtype: torch.dtype) -> DType:
    if dtype.is_complex:
        raise UnsupportedError(f"expected real numbers; got {dtype}")
    return as_dtype(str(dtype).removeprefix("torch."))


def their_type(dtype: DType) -> torch.dtype:
    return getattr(torch, str(dtype))


def carrier_of(fmt: Format) -> torch.dtype:
    """The type in which a module is captured for `fmt`: the one whose range is most like it."""
    if fmt.holds(FLOAT32):
        return torch.float32
    return torch.float16 if fmt.max < 2 * FLOAT16.max else torch.bfloat16


def stored_tensor(tensor: torch.Tensor) -> Stored:
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        kind = "meta" if tensor.is_meta else "quantized" if tensor.is_quantized else tensor.layout
        raise OperandTypeError(f"expected dense tensors that have values; got a {kind} tensor")
    dtype = our_type(tensor.dtype)
    codes = tensor.detach().cpu().resolve_neg().view(_CODES[tensor.itemsize]).numpy()
    return Stored(codes.view(storage(dtype)), dtype)


def tensor_of(array: Stored) -> torch.Tensor:
    data = array.data
    data = data if data.flags.writeable and min(data.strides, default=0) >= 0 else data.copy()
    codes = torch.from_numpy(data.view(np.uint8 if data.itemsize == 1 else f"i{data.itemsize}"))
    return codes.view(their_type(array.dtype))
