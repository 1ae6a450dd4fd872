"""A module that runs another in a narrow format, and whose `backward` reaches its parameters.

The parameters are arguments of the compiled programs, so a step of an optimiser is seen at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from narrowcast.api.compiling.programs import Programs, Traced
from narrowcast.formats import UINT64
from narrowcast.frontends.torch.calling import Calling, casting_for
from narrowcast.frontends.torch.capture.captures import Captures
from narrowcast.frontends.torch.capture.export import records_in
from narrowcast.frontends.torch.read.module_graph import read_capture
from narrowcast.frontends.torch.tensors import stored_tensor, tensor_of
from narrowcast.ir import Graph, Shape, placeholder
from narrowcast.ir.outline import outline_of
from narrowcast.support.float_mode import in_default_mode
from narrowcast.trace import Stored, tracing
from narrowcast.transforms.autodiff.residuals import TwoPasses
from narrowcast.transforms.precision.narrow import narrow
from narrowcast.transforms.precision.narrowing import Narrowing


class NarrowedModule(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self, module: torch.nn.Module, narrowing: Narrowing, captures: Captures | None = None
    ) -> None:
        super().__init__()
        self.module, self.narrowing, self.training = module, narrowing, module.training
        self._captures, self._programs = captures or Captures(), Programs()

    def extra_repr(self) -> str:
        accumulate = self.narrowing.accumulate
        adding = f", accumulate={accumulate}" if accumulate else ""
        return f"{self.narrowing.fmt}{adding}{', autocast' * self.narrowing.autocast}"

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run((args, kwargs), has_effects=True)

    @in_default_mode
    def run(self, arguments: Any, *, has_effects: bool) -> Any:
        """Its effects are what the module's own call would write: running statistics, say.

        Without them it is only being measured, and its results are not rounded a second time.
        """
        calling = Calling(self.module, arguments, casting_for(self.narrowing), self._captures)
        results, (halves, written, *_) = settled(calling, self.narrowing, self._programs)
        own = calling.float_type if has_effects else torch.float32
        device, tensors = calling.device, calling.tensors
        outputs = [
            x.to(device, own if is_half else x.dtype)
            for x, is_half in zip(results, halves, strict=False)
        ]
        result, records = calling.capture.outputs.filled(outputs)
        if has_effects:
            for at, new in zip(written, results[len(outputs) :], strict=True):
                # Not a write that autograd hears of: the way back has its own copy.
                tensors[at].data.copy_(new.detach())
            for old, new in zip(records_in(arguments), records, strict=True):
                vars(old).update(vars(new))
            for (path, name), number in calling.capture.counters.items():
                setattr(self.module.get_submodule(path), name, number)
        return result


def settled(
    calling: Calling, narrowing: Narrowing, programs: Programs
) -> tuple[Sequence[torch.Tensor], _Layout]:
    """Run until the capture has the branches that the values take."""
    while True:
        step, tensors = _Step(calling, narrowing, programs), calling.tensors
        results = _Differentiable.apply(step, *tensors) if any(step.active) else step.forward()[0]
        if calling.confirms(results[: len(step.layout.halves)]):
            return results, step.layout


class _Layout(NamedTuple):
    """What the forward program gives, in this order, and the way back from there."""

    halves: list[bool]
    """For each output, whether PyTorch would give it in the narrow type."""
    written: list[int]
    """The inputs whose new values follow. The rest are the residuals."""
    draws: bool
    passes: TwoPasses | None


class _Step:
    """One call, forward and then perhaps back."""

    def __init__(self, calling: Calling, narrowing: Narrowing, programs: Programs) -> None:
        self._calling, self._narrowing, self._programs = calling, narrowing, programs
        capture, seed = calling.capture, np.zeros((), np.uint64)
        self.active = tuple(x.requires_grad and capture.has_gradient for x in calling.tensors)
        self.differentiable = capture.differentiable
        self._arrays = arrays = [*map(stored_tensor, calling.tensors), Stored(seed, UINT64)]
        if any(self.active):  # The way back is made later, for the sizes of this way forward.
            trace = partial(self._traced, [x.data.shape for x in arrays])
            self._compiled = programs.get((capture, self.active), arrays, "cpu", trace)
        else:
            self._compiled = programs.for_sizes(
                capture, arrays, "cpu", self._traced, withholds=False
            )
        layout: Any = self._compiled.structure
        self.layout: _Layout = layout
        if self.layout.draws:
            seed[...] = calling.seed
        for at in self.layout.written if any(self.active) else ():
            arrays[at] = arrays[at]._replace(data=arrays[at].data.copy(order="K"))

    def _traced(self, shapes: Sequence[Shape]) -> Traced:
        pairs = zip(self._arrays, shapes, strict=True)
        *inputs, seed = (placeholder(x.dtype, shape) for x, shape in pairs)
        with tracing():
            reading = read_capture(self._calling.capture, inputs, seed)
            graph = Graph((*inputs, seed), (*reading.outputs, *reading.written.values()))
            draws, halves = seed in graph.nodes, [x in reading.halves for x in reading.outputs]
            own = inputs[: self._calling.first_argument]
            graph = narrow(graph, self._narrowing.recipe(outline_of(graph), own))
        passes = TwoPasses(graph, [*self.active, False], len(halves)) if any(self.active) else None
        layout = _Layout(halves, list(reading.written), draws, passes)
        return Traced(passes.forward if passes else graph, layout)

    def forward(self) -> tuple[list[torch.Tensor], list[Stored]]:
        results, count = self._compiled(self._arrays), len(self.layout.halves + self.layout.written)
        return list(map(tensor_of, results[:count])), results[count:]

    @in_default_mode
    def backward(
        self, residuals: Sequence[Stored], cotangents: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        self._calling.require_derivative()
        given, passes = tuple(x is not None for x in cotangents), self.layout.passes
        assert passes

        def traced() -> Traced:
            graph, reached = passes.backward(given)
            return Traced(graph, tuple(reached))

        seeds = (stored_tensor(x) for x in cotangents if x is not None)
        arrays, tensors = [*self._arrays, *residuals, *seeds], self._calling.tensors
        compiled = self._programs.get((passes, given), arrays, "cpu", traced)
        found = dict(zip(compiled.structure or (), compiled(arrays), strict=True))
        return [tensor_of(found[at]).to(x) if at in found else None for at, x in enumerate(tensors)]


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, step: _Step, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, residuals = step.forward()
        context.step, context.dtypes = step, [x.dtype for x in residuals]
        context.set_materialize_grads(False)
        flags = chain(step.differentiable, repeat(False))
        context.mark_non_differentiable(*(x for x in results if not next(flags)))
        # Autograd then frees the residuals, and refuses a parameter that has changed meanwhile.
        codes = (torch.from_numpy(x.data) for x in residuals)
        context.save_for_backward(*codes, *(x for x in tensors if x.requires_grad))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        pairs = zip(context.saved_tensors, context.dtypes, strict=False)
        residuals = [Stored(x.numpy(), dtype) for x, dtype in pairs]
        return None, *context.step.backward(residuals, cotangents)
