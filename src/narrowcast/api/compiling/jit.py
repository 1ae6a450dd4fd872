"""`jit`: a NumPy function, traced and compiled for each kind of arguments that it gets."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from narrowcast.api.arrays.array import Array, as_arrays, device_of, held_on, stored_on
from narrowcast.api.compiling.arguments import call_on_copies
from narrowcast.api.compiling.families import strides_of
from narrowcast.api.compiling.flags import flags_among, require_traceable
from narrowcast.api.compiling.leaf_names import argument_names, leaf_names
from narrowcast.api.compiling.programs import Compiled, Programs, Traced, trace_function
from narrowcast.api.compiling.shortcuts import Shortcuts
from narrowcast.api.compiling.wrapper import Method
from narrowcast.api.surroundings.effects import refuse_traced_updates
from narrowcast.api.surroundings.walk import Walk
from narrowcast.api.surroundings.watching import watching
from narrowcast.backends.c_names import ExportNames
from narrowcast.backends.registry import check_device
from narrowcast.errors import ArgumentError, OperandTypeError
from narrowcast.ir import Shape
from narrowcast.support.float_mode import in_default_mode, is_default_mode
from narrowcast.targets import find_target
from narrowcast.trace import Stored, Tracer, active_trace
from narrowcast.trace.tracer import copy_of
from narrowcast.trace.tree import Structure, flatten, unflatten
from narrowcast.trace.values import is_long_integer, is_scalar

if TYPE_CHECKING:
    from narrowcast.driver.lowered import Lowered

Statics = tuple[Any, ...]
"""For each static argument in turn: its position or name, its value, and how that is spelled."""

_SPELLED_BY_TYPE = {bool, int, str, type(None)}


class _Layout(NamedTuple):
    """A call's arguments, without their arrays."""

    structure: Structure
    statics: Statics
    scalars: tuple[bool, ...]
    """Which leaves are scalars, rather than arrays that may have rank 0."""
    untraced: tuple[tuple[int, int], ...]
    """Each leaf that is a flag or an integer of over 64 bits, by its position."""

    def call(self, function: Callable[..., Any], tracers: Iterable[Tracer]) -> Any:
        leaves: list[Any] = list(tracers)
        for leaf, scalar in zip(leaves, self.scalars, strict=True):
            leaf._scalar = scalar
        for position, value in self.untraced:
            leaves[position] = value
        args, kwargs = unflatten(leaves, self.structure)
        for place, value in zip(self.statics[::3], self.statics[1::3], strict=True):
            (args if isinstance(place, int) else kwargs)[place] = value
        return call_on_copies(function, *args, **kwargs)


class Jitted(Method):
    """A compiled function. See `jit`."""

    def __init__(
        self, function: Callable[..., Any], static_argnames: tuple[str, ...], device: str | None
    ) -> None:
        if not callable(function):
            raise OperandTypeError(f"expected a function; got {type(function).__name__}")
        super().__init__(function)
        self.static_argnames = static_argnames
        self.device = device and check_device(device)
        self._static_places = _places(function, static_argnames)
        self._programs = Programs()
        self._shortcuts = Shortcuts(self._programs, Array)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_trace():  # Inside another function, this one is just part of its program.
            leaves, layout = self._split(args, kwargs)
            return layout.call(self.function, map(copy_of, leaves))
        values: Sequence[Any] = args
        static: Statics = ()
        if kwargs or self._static_places:
            values, named, static = self._without_statics(args, kwargs)
            if named:
                values, static = [*values, *named.values()], (*static, tuple(named))
        if (results := self._shortcuts.take(static, values)) is not None:
            return results
        return self._convert_and_call(args, kwargs, static, values)

    @in_default_mode
    def _convert_and_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Statics, values: Sequence[Any]
    ) -> Any:
        leaves, layout = self._split(args, kwargs)
        device = self.device or device_of(leaves)
        arguments = self._stored(leaves, device, held_on)
        compiled, outside = self._program(layout, arguments, device)
        if device == device_of(outside) == "cpu" and compiled.reads and compiled.reads.is_lasting:
            self._shortcuts.add(static, values, compiled, arguments)
        return _results(compiled, [*arguments, *stored_on(device, outside)], device)

    def _program(
        self, layout: _Layout, arguments: list[Stored], device: str
    ) -> tuple[Compiled, list[Any]]:
        """One that is not stale, and the arrays from outside the function that it takes too."""
        outside: Any = None

        def is_current(compiled: Compiled) -> bool:
            nonlocal outside
            outside = compiled.reads and compiled.reads.arrays(self.function, layout.statics)
            return outside is not None

        def trace(shapes: Sequence[Shape]) -> Traced:
            nonlocal outside
            call = functools.partial(layout.call, self.function)
            traced, outside = watching(self.function, layout.statics, call, arguments, shapes)
            return traced._replace(outside=stored_on(device, outside))

        return self._programs.for_sizes(layout, arguments, device, trace, is_current), outside

    @in_default_mode
    def lower(self, *args: Any, target: str | None = None, **kwargs: Any) -> Lowered:
        """The program for these arguments, as text or as an object file and its C header."""
        from narrowcast.driver.lowered import Lowered

        leaves, layout = self._split(args, kwargs)
        require_traceable(leaves, self.function, layout.statics)
        long = tuple((at, leaf) for at, leaf in layout.untraced if is_long_integer(leaf))
        traced, arguments = self._traced(leaves, layout._replace(untraced=long), "cpu")
        inputs = argument_names(self.function, layout.structure)
        outputs = leaf_names(traced.structure)
        names = ExportNames(getattr(self, "__name__", "function"), inputs, outputs)
        return Lowered(traced.graph, list(map(strides_of, arguments)), find_target(target), names)

    @in_default_mode
    def trace(self, *args: Any, **kwargs: Any) -> tuple[Traced, list[Stored]]:
        """The graph for these arguments. In it, every array from outside is a constant."""
        return self._traced(*self._split(args, kwargs), "cpu")

    def _traced(
        self, leaves: list[Any], layout: _Layout, device: str
    ) -> tuple[Traced, list[Stored]]:
        arguments = self._stored(leaves, device)
        return trace_function(functools.partial(layout.call, self.function), arguments), arguments

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], _Layout]:
        positional, named, statics = self._without_statics(args, kwargs)
        leaves, structure = flatten((positional, named))
        untraced = tuple((at, leaf) for at, leaf in enumerate(leaves) if is_long_integer(leaf))
        if any(type(leaf) is bool for leaf in leaves):
            untraced += flags_among([*positional, *named.values()], self.function, statics)
        return leaves, _Layout(structure, statics, tuple(map(is_scalar, leaves)), untraced)

    def _without_statics(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any], Statics]:
        positional, named = list(args), kwargs and dict(kwargs)
        statics: Statics = ()
        for place in self._static_places:
            if place < len(args) if isinstance(place, int) else place in kwargs:
                holder: Any = positional if isinstance(place, int) else named
                value, holder[place] = holder[place], None
                statics += (place, value, _spelling(value, place))
        return positional, named, statics

    def _stored(
        self, leaves: list[Any], device: str, store: Callable[..., list[Stored]] = stored_on
    ) -> list[Stored]:
        try:
            return store(device, leaves)
        except OperandTypeError as error:
            name = getattr(self, "__name__", "a compiled function")
            remedy = "Other arguments must be named in static_argnames"
            raise OperandTypeError(f"in an argument of {name}: {error}. {remedy}") from None


@overload
def jit(
    f: Callable[..., Any], *, static_argnames: str | Iterable[str] = (), device: str | None = None
) -> Jitted: ...
@overload
def jit(
    *, static_argnames: str | Iterable[str] = (), device: str | None = None
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    f: Callable[..., Any] | None = None,
    *,
    static_argnames: str | Iterable[str] = (),
    device: str | None = None,
) -> Any:
    """Compile a function written in plain NumPy. It can be used as a decorator.

    Arguments and results are arrays, numbers, or nested tuples, lists and dicts of them. Arguments
    are never modified, so `f` must return one that it writes to. Python numbers are traced. `f` is
    traced again for new types, bools or static arguments, and when anything else that it reads has
    changed, but a writable array is simply read at each call. For a second shape it is traced for a
    range of sizes. `device` is `"cpu"`, `"reference"`, `"cuda"` or `"opencl"`, and by default that
    of the arguments.
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    if f is None:
        return functools.partial(jit, static_argnames=names, device=device)
    return Jitted(f, names, device)


@in_default_mode
def call_once(function: Callable[..., Any], args: tuple[Any, ...], device: str) -> Any:
    """`jit(function)(*args)`, for a program that is not kept and so cannot go stale."""
    walk, jitted = Walk(function), Jitted(function, (), device)
    traced, arguments = jitted._traced(*jitted._split(args, {}), device)
    refuse_traced_updates(walk)
    return _results(Programs().add(None, traced, arguments, device), arguments, device)


def _results(compiled: Compiled, arguments: Sequence[Stored], device: str) -> Any:
    return unflatten(as_arrays(compiled(arguments), device), compiled.structure)


def _places(function: Callable[..., Any], names: tuple[str, ...]) -> list[int | str]:
    """The positions and keywords by which the named parameters can be passed."""
    if not names:
        return []
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if not takes_any and (unknown := set(names) - set(parameters)):
        raise ArgumentError(
            f"expected static_argnames among {', '.join(parameters)}; got {', '.join(unknown)}"
        )
    positional = [name for name, each in parameters.items() if each.kind < each.VAR_POSITIONAL]
    return [*names, *(position for position, name in enumerate(positional) if name in names)]


def _spelling(value: Any, place: int | str) -> object:
    """What tells equal static arguments apart: 1 equals 1.0, and 0.0 equals -0.0."""
    kind: Any = type(value)
    if kind in _SPELLED_BY_TYPE or (kind.__eq__ is object.__eq__ and kind.__hash__):
        return kind
    try:
        hash(value)
    except TypeError:
        got = "traced value" if isinstance(value, Tracer) else kind.__name__
        raise OperandTypeError(f"static argument {place!r} must be hashable; got a {got}") from None
    # In another library's floating-point mode, a subnormal would equal 0 and print as it does.
    return repr(value) if is_default_mode() else in_default_mode(repr)(value)
