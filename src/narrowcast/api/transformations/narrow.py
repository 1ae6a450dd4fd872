"""`narrow`: the same function or model, with every operation rounded to a format."""

from collections.abc import Iterable
from typing import Any

from narrowcast.api.compiling.arguments import call_on_copies
from narrowcast.api.compiling.jit import Jitted
from narrowcast.api.compiling.wrapper import Function, Transformed
from narrowcast.api.transformations.staging import Closure, trace_closure
from narrowcast.errors import ArgumentError, OperandTypeError
from narrowcast.formats import Format, FormatLike, as_format
from narrowcast.formats.blocks import BLOCK_FORMATS, BlockFormat, find_block_format
from narrowcast.frontends.onnx.model import Model
from narrowcast.ir import Graph
from narrowcast.trace import Tracer
from narrowcast.trace.tree import flatten, unflatten
from narrowcast.transforms.precision import narrow as narrow_pass
from narrowcast.transforms.precision.assign import Narrowing, assign, outline_of


def narrow(
    f_or_model: Any,
    fmt: FormatLike,
    *,
    keep: str | Iterable[str] = (),
    operands: FormatLike | None = None,
    accumulate: FormatLike | None = None,
    saturate: bool = False,
) -> Any:
    """The same program in `fmt`. Its inputs and outputs keep their types.

    Each NumPy call or ONNX node has its float operands cast to `fmt`, and its results rounded
    once. Moving data never rounds. Constants are folded wide, then rounded, and clamped if they
    would overflow. Floats that only feed sizes stay wide.

    `keep` lists what stays wide: operator types, or globs over node names or `file:line`.
    `operands` is an 8-bit or block format, to which the operands of matrix products and
    convolutions are scaled and rounded; `"mxfp4:up"` rounds a block's scale up. `accumulate` is the
    format in which sums and products add up. With `saturate`, a result that overflows becomes the
    largest finite value.
    """
    return narrowed_by(f_or_model, narrowing_of(fmt, keep, accumulate, saturate, operands))


def narrowed_by(f_or_model: Any, narrowing: Narrowing) -> Model | Jitted:
    if isinstance(f_or_model, Model):
        return f_or_model.narrowed(narrowing)
    jitted = as_jitted(f_or_model)
    narrowed = Transformed(f_or_model, _call_narrowed, narrowing)
    return Jitted(narrowed, jitted.static_argnames, jitted.device)


def narrowing_of(
    fmt: FormatLike,
    keep: str | Iterable[str],
    accumulate: FormatLike | None,
    saturate: bool,
    operands: FormatLike | None = None,
) -> Narrowing:
    patterns = (keep,) if isinstance(keep, str) else tuple(keep)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise OperandTypeError(f"expected operator types or name patterns to keep; got {keep!r}")
    accumulator = None if accumulate is None else as_format(accumulate)
    return Narrowing(
        as_format(fmt), patterns, accumulator, bool(saturate), _operand_format(operands)
    )


def _operand_format(name: FormatLike | None) -> Format | BlockFormat | None:
    if name is None:
        return None
    if blocks := find_block_format(name):
        return blocks
    fmt = as_format(name)
    if fmt.bits > 8 or not fmt.signed:
        raise ArgumentError(
            "expected a signed format of up to 8 bits, or one of "
            f"{', '.join(BLOCK_FORMATS)}, for the operands; got {fmt}"
        )
    return fmt


def as_jitted(function: Any) -> Jitted:
    if not callable(function):
        raise OperandTypeError(
            "expected a function, or a model from narrowcast.onnx.load; "
            f"got {type(function).__name__}"
        )
    return function if isinstance(function, Jitted) else Jitted(function, (), None)


def _call_narrowed(
    function: Function, narrowing: Narrowing, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    leaves, structure = flatten((args, kwargs))
    tracers = [leaf for leaf in leaves if isinstance(leaf, Tracer)]

    def flat(*stand_ins: Tracer) -> Any:
        remaining = iter(stand_ins)
        replaced = (next(remaining) if isinstance(x, Tracer) else x for x in leaves)
        inner_args, inner_kwargs = unflatten(replaced, structure)
        return call_on_copies(function, *inner_args, **inner_kwargs)

    graph, captured, outputs, weak = trace_closure(flat, tracers)
    if _is_only_numbers(graph):  # They keep their precision beside arrays, but here are the data.
        tracers = [Tracer(x.node, x.weak and not isinstance(x.dtype, Format)) for x in tracers]
        graph, captured, outputs, weak = trace_closure(flat, tracers)
    graph = narrow_pass.narrow(graph, assign(outline_of(graph), narrowing), narrowing)
    return unflatten(Closure(graph, captured, outputs, weak)(tracers), outputs)


def _is_only_numbers(graph: Graph) -> bool:
    calls = [node["composite"] for node in graph.nodes if node.op == "call"]
    return bool(calls) and all(each.weak and all(each.weak) for each in calls)
