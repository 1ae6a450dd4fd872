"""`vmap`: a function of one example, applied along an axis."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.api.compiling.arguments import call_on_copies
from narrowcast.api.compiling.wrapper import Function, Transformed
from narrowcast.api.surroundings.effects import traced_once
from narrowcast.api.transformations.staging import called, nesting, staged, trace_closure
from narrowcast.errors import ArgumentError, IndexRangeError, OperandTypeError, ShapeError
from narrowcast.ops.control import row_of
from narrowcast.trace import Tracer
from narrowcast.trace.operand import dispatch
from narrowcast.trace.tree import flatten, unflatten
from narrowcast.transforms.autodiff.batch_rules import BatchValue
from narrowcast.transforms.autodiff.batching import Batch


def vmap(
    f: Function, in_axes: Any = 0, out_axes: Any = 0, axis_size: int | None = None
) -> Function:
    """Map `f` over an axis of its arguments, as one compiled program.

    `in_axes` and `out_axes` are an axis, None for what is not mapped, or nested like the arguments
    and results. Keyword arguments are mapped over their first axis.
    """
    made = called("vmap", f)
    if not (axis_size is None or isinstance(axis_size, int | np.integer)):
        raise OperandTypeError(f"{made}: expected an integer as axis_size; got {axis_size!r}")
    return Transformed(f, _call_mapped, in_axes, out_axes, axis_size)


def _call_mapped(
    f: Function,
    in_axes: Any,
    out_axes: Any,
    axis_size: int | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    call, (leaves, structure) = called("vmap"), flatten((args, kwargs))
    axes = _axes(call, "in_axes", in_axes, args) + [0] * len(flatten(kwargs)[0])
    chosen = {at: axis for at, axis in enumerate(axes) if axis is not None}

    def one(*values: Tracer) -> Any:
        replaced = dict(enumerate(leaves)) | dict(zip(chosen, values, strict=True))
        args, kwargs = unflatten(replaced.values(), structure)
        return call_on_copies(f, *args, **kwargs)

    def traced(arrays: list[Tracer]) -> Any:
        arrays = [_moved(call, x, axis, 0) for x, axis in zip(arrays, chosen.values(), strict=True)]
        batch = Batch(_size(call, arrays, axis_size))
        closure = trace_closure(one, list(map(row_of, arrays)), call)
        shared = [BatchValue(x, False) for x in closure.captured]
        outputs = batch.run(closure.graph, [*(BatchValue(x, True) for x in arrays), *shared])
        wanted = _axes(call, "out_axes", out_axes, nesting(closure.structure))
        placed = map(functools.partial(_placed, call, batch.size), outputs, wanted)
        return unflatten(placed, closure.structure)

    with traced_once(call, f):
        return staged(call, traced, [leaves[at] for at in chosen], others=leaves)


def _size(call: str, arrays: Sequence[Tracer], axis_size: int | None) -> int:
    sizes = {x.shape[0] for x in arrays} | ({int(axis_size)} if axis_size is not None else set())
    if len(sizes) != 1 or min(sizes) < 0:
        raise ShapeError(f"{call}: expected mapped axes of one size; got sizes {sorted(sizes)}")
    return sizes.pop()


def _placed(call: str, size: int, output: BatchValue, axis: int | None) -> Tracer:
    if axis is not None:
        moved: Tracer = _moved(call, output.whole(size), 0, axis)
        return moved
    if output.batched:
        raise ArgumentError(f"{call}: out_axes is None for a result that may differ by example")
    return output.tracer


def _moved(call: str, x: Tracer, source: int, destination: int) -> Any:
    axis = source or destination
    if not -x.ndim <= axis < x.ndim:
        raise IndexRangeError(f"{call}: expected an axis of shape {x.shape} to map; got {axis}")
    return dispatch(np.moveaxis, x, source, destination) if axis else x


def _axes(call: str, name: str, axes: Any, tree: Any) -> list[int | None]:
    """An axis for each leaf of `tree`. One axis may stand for a whole branch of it."""
    leaves, structure = flatten(tree)
    if axes is None or isinstance(axes, int | np.integer):
        return [None if axes is None else int(axes)] * len(leaves)
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        return [axis for key in tree for axis in _axes(call, name, axes[key], tree[key])]
    if isinstance(axes, tuple | list) and isinstance(tree, tuple | list) and len(axes) == len(tree):
        return [axis for pair in zip(axes, tree, strict=True) for axis in _axes(call, name, *pair)]
    raise ArgumentError(
        f"{call}: expected {name} to be an axis, None, or to nest as {nesting(structure)!r}; "
        f"got {axes!r}"
    )
