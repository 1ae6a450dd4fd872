"""`vmap`: a function of one example, applied along an axis."""

import functools
from collections.abc import Callable
from typing import Any

from narrowcast.api.staging import staged, trace_closure
from narrowcast.autodiff.batching import Batch, Value
from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.ir import placeholder
from narrowcast.library.shapes import moveaxis
from narrowcast.trace import Tracer
from narrowcast.trace.context import user_line
from narrowcast.trace.tree import flatten, unflatten


def vmap(
    f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, axis_size: int | None = None
) -> Callable[..., Any]:
    """Map `f` over an axis of its arguments, as one compiled program.

    `in_axes` and `out_axes` are an axis, None for what is not mapped, or nested like the arguments
    and results. Keyword arguments are mapped over their first axis.
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        axes = _axes((in_axes, 0), (args, kwargs), "in_axes")
        chosen = {at: axis for at, axis in enumerate(axes) if axis is not None}

        def one(*values: Tracer) -> Any:
            replaced = dict(zip(chosen, values, strict=True))
            args, kwargs = unflatten(
                (replaced.get(at, x) for at, x in enumerate(leaves)), structure
            )
            return f(*args, **kwargs)

        def traced(arrays: list[Tracer]) -> Any:
            arrays = [moveaxis(x, axis, 0) for x, axis in zip(arrays, chosen.values(), strict=True)]
            sizes = {x.shape[0] for x in arrays} | ({axis_size} if axis_size is not None else set())
            if len(sizes) != 1:
                raise ShapeError(
                    f"vmap at {user_line()}: expected mapped axes of one size; got {sorted(sizes)}"
                )
            closure = trace_closure(
                one, [Tracer(placeholder(x.dtype, x.shape[1:])) for x in arrays]
            )
            batch = Batch(sizes.pop())
            arguments = [
                *(Value(x, True) for x in arrays),
                *(Value(x, False) for x in closure.captured),
            ]
            outputs = batch.run(closure.graph, arguments)
            wanted = _axes(
                out_axes, unflatten((x.tracer for x in outputs), closure.structure), "out_axes"
            )
            return unflatten(
                map(functools.partial(_placed, batch), outputs, wanted), closure.structure
            )

        return staged(traced, [leaves[at] for at in chosen], others=leaves)

    return mapped


def _placed(batch: Batch, output: Value, axis: int | None) -> Tracer:
    if axis is not None:
        return moveaxis(batch.whole(output), 0, axis)
    if output.batched:
        raise ArgumentError("vmap: out_axes is None for a result that depends on a mapped argument")
    return output.tracer


def _axes(axes: Any, tree: Any, name: str) -> list[int | None]:
    """An axis for each leaf of `tree`. One axis may stand for a whole branch of it."""
    if axes is None or isinstance(axes, int):
        return [axes] * len(flatten(tree)[0])
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        return [axis for key in tree for axis in _axes(axes[key], tree[key], name)]
    if isinstance(axes, tuple | list) and isinstance(tree, tuple | list) and len(axes) == len(tree):
        return [axis for pair in zip(axes, tree, strict=True) for axis in _axes(*pair, name)]
    nesting = unflatten(iter(lambda: "*", None), flatten(tree)[1])
    raise ArgumentError(
        f"vmap: expected {name} to be an axis, None, or to nest as {nesting}; got {axes}"
    )
