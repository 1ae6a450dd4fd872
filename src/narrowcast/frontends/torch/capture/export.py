"""One capture of a module by `torch.export`, undecomposed, in the type that is asked for.

Every tensor of the module is an input of the capture, and only its type and shape are shown to
PyTorch. So no weight is copied, converted or written to.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from narrowcast.errors import ArgumentError, Error, UnsupportedError
from narrowcast.frontends.torch.capture.autocast import cuda_autocast
from narrowcast.frontends.torch.capture.branches import Branch, Guesses
from narrowcast.frontends.torch.capture.nesting import Flat, Nesting, flattened, is_record
from narrowcast.frontends.torch.capture.places import Surveyor, line_of
from narrowcast.frontends.torch.capture.state import State, numbers_in

DEPENDS_ON_VALUES = (
    "expected shapes and Python numbers that follow from the shapes of the inputs; got one that "
    "depends on the values in a tensor. Write it with torch.where, torch.cond or a mask, or pass a "
    "submodule that does not contain it"
)

_STAY_WHOLE = ("GeneratedBackwardFor_", "CondAutogradOp")
"""A registered operator and `torch.cond` stay one node, for which we have the derivative."""


class Casting(NamedTuple):
    """How a module is made narrow."""

    carrier: torch.dtype | None = None
    """The type that stands for the format. With None, the module is as it is."""
    autocast: bool = False


@dataclass(frozen=True, eq=False)
class Capture:
    graph: torch.fx.GraphModule
    """Its inputs are the `constants`, the module's tensors, and those of the arguments."""
    constants: list[torch.Tensor]
    """What the module's code made from numbers, or found outside the module."""
    casting: Casting
    has_gradient: bool
    """Whether autograd was on."""
    outputs: Nesting
    """Of the result, and then of each argument that is an object, as the call leaves it."""
    paths: list[tuple[str, ...]]
    differentiable: list[bool]
    """For each of their tensors, whether it requires a gradient."""
    counters: dict[tuple[str, str], Any]
    """The numbers among its attributes that a call changes, with their new values."""
    custom_derivative: str | None
    """The name of a `torch.autograd.Function` on the way to its results."""
    branches: list[Branch]
    """What it guessed. Their conditions are the graph's last outputs."""
    refusal: Error | None
    """What happens on those branches, in place of a result."""
    fits: Callable[[Sequence[torch.Tensor]], bool]
    """Whether it holds for arguments with these shapes."""
    held: Any
    """What its key identifies by address."""


def records_in(arguments: Any) -> list[Any]:
    args, kwargs = arguments
    return [x for x in (*args, *kwargs.values()) if is_record(x)]


def captured(
    state: State,
    given: Flat,
    casting: Casting,
    guesses: Guesses,
    varying: Set[tuple[int, int]] = frozenset(),
) -> Capture:
    """`varying` are the axes whose size is left open, each after the number of its tensor."""
    caller = _Caller(_Notes(state, given.nesting, casting, guesses))
    held = {id(x) for x in (*state.module.parameters(), *state.module.buffers())}
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        # `module.to` leaves a plain attribute as it is.
        own = [_blank(x, casting if id(x) in held else Casting()) for x in state.tensors]
        blanks = [_blank(x, casting) for x in given.tensors]
        axes = [
            {axis: torch.export.Dim.AUTO for axis in range(x.ndim) if (at, axis) in varying}
            for at, x in enumerate(blanks)
        ]
        open_sizes = ([None] * len(own), axes) if varying else None
        with _explained(caller.surveyor), torch.autocast("cpu", enabled=False):
            program = torch.export.export(caller, (own, blanks), dynamic_shapes=open_sizes)
    lifted = (x.target for x in program.graph_signature.input_specs if x.target is not None)
    inputs = [x.meta["val"] for x in program.graph.nodes if x.op == "placeholder"]
    paths, outputs = caller.results
    return Capture(
        program.graph_module,
        [program.constants[name] for name in lifted],
        casting,
        torch.is_grad_enabled(),
        outputs,
        paths,
        caller.differentiable,
        caller.counters,
        caller.custom_derivative,
        guesses.branches,
        caller.refusal,
        _guard(inputs[len(inputs) - len(blanks) :], given.tensors, bool(varying)),
        (state._foreign, given.nesting),
    )


class _Caller(torch.nn.Module):  # type: ignore[misc]
    """It takes and gives flat lists, and notes all else that a call shows."""

    def __init__(self, notes: _Notes) -> None:
        super().__init__()
        self._notes = notes

    def __getattr__(self, name: str) -> Any:
        """`torch.export` puts a module's own attributes back as they were."""
        return getattr(self._notes, name)

    def forward(self, own: list[torch.Tensor], given: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = self._notes.call(own, given)
        return tensors


class _Notes:
    def __init__(self, state: State, nesting: Nesting, casting: Casting, guesses: Guesses) -> None:
        self._state, self._nesting, self._casting = state, nesting, casting
        self._guesses, self.surveyor = guesses, Surveyor(guesses)
        self.refusal: Error | None = None

    def call(self, own: list[torch.Tensor], given: list[torch.Tensor]) -> list[torch.Tensor]:
        twin, arguments = self._state.twin(own), self._nesting.filled(given)
        buffers, numbers = dict(twin.named_buffers()), numbers_in(twin)
        carrier, autocast = self._casting
        try:
            with cuda_autocast(carrier) if autocast else nullcontext():
                result = self.surveyor.run(twin, *arguments)
        except Exception as error:
            if not self._guesses.branches:
                raise
            result, self.refusal = (), _refusal(error, self.surveyor)  # A guess may have led here.
        for name, new in twin.named_buffers():
            old = buffers.get(name, new)
            if new is not old and new.shape == old.shape:  # As if it had been written in place.
                old.copy_(new.detach())
        after = numbers_in(twin).items()
        self.counters = {key: x for key, x in after if numbers.get(key, x) != x}
        flat = flattened((result, records_in(arguments)))
        self.results = flat.paths, flat.nesting
        self.differentiable = [x.requires_grad for x in flat.tensors]
        self.custom_derivative = _custom_derivative(flat.tensors)
        return [*self.surveyor.guarded(flat.tensors), *self._guesses.conditions]


def _blank(tensor: torch.Tensor, casting: Casting) -> torch.Tensor:
    """Its memory is never touched, and so takes no room."""
    is_cast = casting.carrier and not casting.autocast and tensor.is_floating_point()
    dtype = casting.carrier if is_cast else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="cpu", requires_grad=tensor.requires_grad)


def _guard(
    stand_ins: list[torch.Tensor], tensors: list[torch.Tensor], is_open: bool
) -> Callable[[Sequence[torch.Tensor]], bool]:
    if not is_open:
        shapes = [x.shape for x in tensors]
        return lambda others: [x.shape for x in others] == shapes
    sizes = stand_ins[0].fake_mode.shape_env
    code = compile(sizes.produce_guards_expression(stand_ins, ignore_static=False), "", "eval")
    return lambda others: sizes.evaluate_guards_expression(
        code, [torch.empty(x.shape, device="meta") for x in others]
    )


def _custom_derivative(results: list[torch.Tensor]) -> str | None:
    """`torch.export` records what such a function computes, and drops its `backward`."""
    seen = {x.grad_fn for x in results} - {None}
    pending = list(seen)
    while pending:
        step = pending.pop()
        function = getattr(step, "_forward_cls", None)
        if function and not function.__name__.startswith(_STAY_WHOLE):
            return str(function.__name__)
        earlier = {x for x, _ in step.next_functions} - {None} - seen
        seen |= earlier
        pending += earlier
    return None


@contextmanager
def _explained(surveyor: Surveyor) -> Iterator[None]:
    """PyTorch prints the graph so far when a capture fails, and logs the stack."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", ".*Disabling autocast")
            yield
    except Error:
        raise
    except Exception as error:
        raise _refusal(error, surveyor) from error
    finally:
        logging.disable(level)


def _refusal(error: Exception, surveyor: Surveyor) -> Error:
    if isinstance(error, Error):
        return error
    where = surveyor.place._replace(line=line_of(error))
    start = f"cannot capture {where if str(where) else 'the module'}"
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, GuardOnDataDependentSymNode) or reason.startswith(
        ("DataDependent", "DynamicOutput")
    ):
        return UnsupportedError(f"{start}: {DEPENDS_ON_VALUES}")
    if isinstance(error, Warning):
        return UnsupportedError(
            f"{start}: it turns on autocast for a device that this machine lacks. Take that out, "
            "and pass autocast=True"
        )
    if any(words in reason for words in ("numpy", "data pointer", "FakeTensor")):
        return UnsupportedError(
            f"{start}: expected only PyTorch's operators on tensors; got {reason}. Write that step "
            "with them, or pass a submodule that does not contain it"
        )
    return ArgumentError(
        f"{start}: it raised {reason}. A sample is a tensor, a tuple of arguments or a dict of "
        "keyword arguments, on which PyTorch must be able to run the module in this type"
    )
