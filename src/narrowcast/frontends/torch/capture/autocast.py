"""CUDA's autocast, for tensors on the CPU.

The CPU's own is no stand-in: it leaves softmax, norms, powers and sums narrow. So each operator
that either of them casts for gets a kernel here, which follows the lists that CUDA's are built
from. The kernels sit on a dispatch key that no tensor has, and only `cuda_autocast` turns that on.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowcast.errors import UnsupportedError

_OURS, _CPUS = torch._C.DispatchKey.AutocastIPU, torch._C.DispatchKey.AutocastCPU
_HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"
_CUDNN: tuple[str, ...] = ("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input")
_CUDNN += ("cudnn_convolution", "cudnn_convolution_transpose")
"""On a card these are cuDNN's, which autocast makes narrow apart from its lists."""

Policy = Callable[..., Any]


@contextmanager
def cuda_autocast(dtype: torch.dtype) -> Iterator[None]:
    """A module's code sees autocast as on for both devices, and may turn it off for either."""
    _libraries()
    before = {x: (torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES}
    try:
        _set(dict.fromkeys(_DEVICES, (True, dtype)))
        with (
            torch._C._IncludeDispatchKeyGuard(_OURS),
            torch._C._SetExcludeDispatchKeyGuard(_OURS, False),
        ):
            yield
    finally:
        _set(before)


_DEVICES = ("cpu", "cuda")


def _set(states: dict[str, tuple[bool, torch.dtype]]) -> None:
    for device, (is_enabled, dtype) in states.items():
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)


@cache
def policies() -> dict[str, Policy]:
    """By the name of an overload, such as `softmax.int`."""
    if not _HEADER.exists():
        raise UnsupportedError(f"autocast=True reads PyTorch's lists from {_HEADER}; found none")
    found: dict[str, Policy] = dict.fromkeys(_CUDNN, _narrow)
    lists = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)", _HEADER.read_text()))
    for name, policy in _POLICIES.items():
        plain = re.findall(r"_\((\w+)(?:, (\w+))?\)", lists[name])
        quoted = re.findall(r'"(\w+)\.(\w+)"', lists[name])
        found |= {".".join(filter(None, parts)): policy for parts in (*plain, *quoted)}
    return found | {"binary_cross_entropy": _refused}


@cache
def _libraries() -> tuple[torch.library.Library, ...]:
    """The kernels last as long as these do."""
    others, ours = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _OURS.name)
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key(_CPUS.name)
    for name in {*policies(), *(x[6:] for x in on_cpu if x.startswith("aten::"))}:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        ours.impl(name, partial(_kernel, operator, policies().get(name)), _OURS.name)
    return others, ours


def _kernel(operator: Any, policy: Policy | None, /, *args: Any, **kwargs: Any) -> Any:
    is_enabled = all(map(torch.is_autocast_enabled, _DEVICES))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_OURS).add(_CPUS)):
        if policy and is_enabled:
            return policy(operator, *args, **kwargs)
        return operator(*args, **kwargs)


def _is_cast(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64


def _in_type(dtype: torch.dtype, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(_is_cast, lambda x: x.to(dtype), (args, kwargs))
    return operator(*args, **kwargs)


def _narrow(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _in_type(torch.get_autocast_dtype("cpu"), operator, *args, **kwargs)


def _widest(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_wide = any(_is_cast(x) and x.dtype == torch.float32 for x in tree_leaves((args, kwargs)))
    return (_wide if is_wide else _narrow)(operator, *args, **kwargs)


def _refused(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise RuntimeError(
        "CUDA's autocast refuses binary_cross_entropy. Use binary_cross_entropy_with_logits"
    )


_wide = partial(_in_type, torch.float32)
_POLICIES: dict[str, Policy] = {
    "LOWER_PRECISION_FP": _narrow,
    "FP32": _wide,
    # These two ask for a float32 result, which is what float32 operands give.
    "FP32_SET_OPT_DTYPE": _wide,
    "DIFFERENT_REDISPATCH_SIGNATURE": _wide,
    "PROMOTE": _widest,
}
