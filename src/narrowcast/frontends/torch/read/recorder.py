"""One ATen call as a source operation, in the types that PyTorch gave it.

A module that was captured in a narrow type becomes a graph in float32, in which each source says
whether PyTorch would have rounded there. So one capture serves any format, and a trial can keep any
operation wide. A type that the module has of its own stays what it is.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from narrowcast.errors import OperandTypeError
from narrowcast.formats import FLOAT32, DType, promote
from narrowcast.frontends.torch.capture.places import Place
from narrowcast.frontends.torch.operators.registry import OPERATORS, AtenOperator
from narrowcast.frontends.torch.read.calls import Call, Slot, mapped
from narrowcast.frontends.torch.read.memory import Contents, Held, Viewpoint
from narrowcast.frontends.torch.tensors import our_type
from narrowcast.ir import Node, Source, Trait
from narrowcast.ir.graph import Typing
from narrowcast.ops.core import convert
from narrowcast.trace import Tracer, lift

_ROOM = 2**24
"""For the ids of the operations of each kind between two submodules."""


class Recorder:
    def __init__(self, carrier: torch.dtype | None, *, has_gradient: bool) -> None:
        """Without `has_gradient`, nothing is detached, so that a search can follow every path."""
        self.carrier, self.has_gradient = carrier, has_gradient
        self.place = Place()
        """Of the call that is being recorded."""
        self.places: dict[int, Place] = {}
        self.halves: set[Node] = set()
        """The values that are of the carrier's type."""
        self._counts = Counter[int]()

    @property
    def is_detaching(self) -> bool:
        return self.has_gradient and not self.place.has_gradient

    def type_of(self, dtype: torch.dtype) -> DType:
        return FLOAT32 if dtype == self.carrier else our_type(dtype)

    def held(self, tracer: Tracer, dtype: torch.dtype, *, is_rounded: bool = False) -> Held:
        tracer = convert(tracer, self.type_of(dtype))
        if dtype == self.carrier:
            self.halves.add(tracer.node)
        return Held(Contents(tracer, is_rounded), dtype)

    def rounded(self, value: Held) -> Tracer:
        """As it would lie in memory."""
        tracer, is_rounded = value.contents
        if is_rounded or value.dtype != self.carrier:
            return tracer
        return self.cast("to", value, value.dtype).contents.tracer

    def cast(self, name: str, value: Held, dtype: torch.dtype) -> Held:
        typing = self._typing(self.carrier in (value.dtype, dtype))
        return self._cast(name, value.contents.tracer, dtype, typing, Trait.NONE)

    def limit(self, constant: Tracer) -> Held:
        """`constant` has float32's limits where `torch.finfo` gave the carrier's."""
        return self._cast("finfo", constant, self.carrier, "clamped", Trait.LIMIT)

    def _cast(
        self, name: str, x: Tracer, dtype: torch.dtype, typing: Typing | None, traits: Trait
    ) -> Held:
        arguments, types = (("x", Slot(False, 0)),), (self.type_of(dtype),)
        call = Call(name, OPERATORS["to"], "cast", arguments, types, self.is_detaching)
        source = self._source(name, typing, traits, computes=typing != "wide")
        return self.held(call.recorded([x], [], source)[0], dtype, is_rounded=True)

    def operation(
        self,
        name: str,
        operator: AtenOperator,
        arguments: dict[str, Any],
        dtypes: Sequence[torch.dtype],
        base: Held | None,
    ) -> list[Held]:
        """Results of these types, which are views if there is a `base`."""
        work = _working_type(tree_leaves(arguments), dtypes[0], operator)
        if operator.multiplies and self.carrier and not self.place.has_autocast:
            _require_one_type(arguments)
        operands = _Operands(self, operator, work)
        slots = tuple((key, operands.placed(key, x)) for key, x in arguments.items())
        updated = [arguments[key] for key in operator.updates if arguments.get(key) is not None]
        wanted = [*dtypes, *(x.dtype for x in updated)]
        given = [work if x.is_floating_point and work else x for x in wanted]

        role = "compute" if operands.has_numbers and base is None else operator.role
        own = promote(*(x.dtype for x in operands.data)) if operands.data else None
        types = tuple(None if x == own else x for x in map(self.type_of, given))
        call = Call(name, operator, role, slots, types, self.is_detaching, (*operands.checked,))
        typing = "clamped" if operands.has_limit else self._typing(operands.is_narrow)
        computes = role == "compute" and work is not None
        source = self._source(name, typing, operator.traits, computes=computes)
        is_rounded = role == "compute" or (bool(operands.data) and operands.are_rounded)

        results = []
        for at, tracer in enumerate(call.recorded(operands.data, operands.indices, source)):
            result = self.held(tracer, given[at], is_rounded=is_rounded)
            if given[at] != wanted[at]:
                result = self.cast(name, result, wanted[at])
            elif base is not None:
                result = Held(result.contents, given[at], self._viewpoint(base, call, at, typing))
            results.append(result)
        for old, new in zip(updated, results[len(dtypes) :], strict=False):
            old.write(new.contents)
        return results[: len(dtypes)]

    def _viewpoint(self, base: Held, call: Call, at: int, typing: Typing | None) -> Viewpoint:
        def noted(x: Tracer) -> Tracer:
            return self.held(x, base.dtype).contents.tracer

        def source() -> Source:
            return self._source(call.name, typing, Trait.NONE, computes=False)

        return Viewpoint(
            base,
            lambda x: noted(call.recorded([x], [], source())[at]),
            lambda x, values: noted(call.written(x, at, values, source())),
        )

    def _typing(self, is_narrow: bool) -> Typing | None:
        return self.carrier and ("narrow" if is_narrow else "wide")

    def _source(self, op: str, typing: Typing | None, traits: Trait, *, computes: bool) -> Source:
        """An id counts from the last time that a submodule was entered or left.

        So it is the same for every shape, although one may add a slice here or spare a mask there.
        """
        place, group = self.place, 2 * self.place.stretch + (not computes)
        id_ = group * _ROOM + self._counts[group]
        self._counts[group] += 1
        self.places[id_] = place
        callers = tuple(Source(-1, visit.kind, visit.path) for visit in place.visits)
        layer = re.sub(r"\.(?!\d+(\.|$))", "/", place.path)
        return Source(id_, op, str(place), callers, layer, traits, typing)


class _Operands:
    """The tensors of one call, as they are gathered from its arguments."""

    def __init__(
        self, recorder: Recorder, operator: AtenOperator, work: torch.dtype | None
    ) -> None:
        self._recorder, self._operator, self._work = recorder, operator, work
        self.is_narrow = work is not None and work == recorder.carrier
        self.data: list[Tracer] = []
        self.indices: list[Tracer] = []
        self.checked: list[int] = []
        self.are_rounded, self.has_limit, self.has_numbers = True, False, False

    def placed(self, name: str, argument: Any) -> Any:
        """The argument, with a slot for each tensor in it."""
        signature = self._operator.signature
        may_be_index = name in signature.indices or name not in signature.parameters

        def slot(x: Any) -> Any:
            if isinstance(x, Held) and (x.dtype.is_floating_point or not may_be_index):
                return self._data(self._tensor(x))
            if isinstance(x, Held):
                self.indices.append(x.contents.tracer)
                return Slot(True, len(self.indices) - 1)
            is_number = type(x) in (int, float) and name in signature.operands
            return self._number(x, name) if is_number and self._work else x

        return mapped(slot, argument)

    def _data(self, tracer: Tracer) -> Slot:
        self.data.append(tracer)
        return Slot(False, len(self.data) - 1)

    def _tensor(self, x: Held) -> Tracer:
        tracer = x.contents.tracer if self.is_narrow else self._recorder.rounded(x)
        self.are_rounded &= x.contents.is_rounded and x.dtype == self._work
        return self._working(tracer) if x.dtype.is_floating_point else tracer

    def _working(self, tracer: Tracer) -> Tracer:
        return convert(tracer, self._recorder.type_of(self._work))

    def _number(self, number: float, name: str) -> Any:
        """`torch.finfo` gave the carrier's limit, which stands for that of any format."""
        carrier = self._recorder.carrier
        self.has_numbers |= bool(number)
        largest = torch.finfo(carrier).max if carrier else math.nan
        if abs(number) == largest:
            limit = lift(np.float32(math.copysign(FLOAT32.max, number)))
            self.has_limit |= self.is_narrow
            limit = limit if self.is_narrow else self._recorder.limit(limit).contents.tracer
            return self._data(self._working(limit))
        if self.is_narrow and name in self._operator.fills and largest < abs(number) <= FLOAT32.max:
            self.checked.append(len(self.data))
            return self._data(lift(np.float32(number)))
        return number


def _require_one_type(arguments: dict[str, Any]) -> None:
    """PyTorch's kernels do, though its stand-ins for tensors let it pass."""
    factors = tree_leaves([x for name, x in arguments.items() if name != "attn_mask"])
    types = {str(x.dtype) for x in factors if isinstance(x, Held) and x.dtype.is_floating_point}
    if len(types) > 1:
        raise OperandTypeError(
            f"expected factors of one type; got {' and '.join(sorted(types))}, which PyTorch "
            "refuses. Make a tensor in its partner's dtype, or register it as a buffer"
        )


def _working_type(
    arguments: Sequence[Any], result: torch.dtype, operator: AtenOperator
) -> torch.dtype | None:
    """The float type of a call. One that reads wider tensors than it gives is wide, and then cast.

    That is a sum in place, say, or a batch norm under autocast, whose statistics stay in float32.
    """
    floats = [x for x in arguments if isinstance(x, Held) and x.dtype.is_floating_point]
    types = [x.dtype for x in floats if x.shape]
    if result.is_floating_point:
        types = [result] if operator.multiplies else [result, *types]
    distinct = dict.fromkeys(types or [x.dtype for x in floats])
    return reduce(torch.promote_types, distinct) if distinct else None
