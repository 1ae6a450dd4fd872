"""Causes, risks, harmless hazards and assumptions, in words."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np

from narrowcast.analysis.diagnose.causes import Cause
from narrowcast.analysis.diagnose.experiments import Outcome
from narrowcast.analysis.diagnose.hazards import Hazard
from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.diagnose.risks import Risk
from narrowcast.analysis.report.records import Finding, Kind, Operation
from narrowcast.formats import Format
from narrowcast.formats.rounding import round_to
from narrowcast.formats.units import MatrixUnit
from narrowcast.ir import Source, current_mode
from narrowcast.support.text import counted, grouped_by, most_common
from narrowcast.transforms.precision.engines import Engine
from narrowcast.transforms.precision.narrowing import Narrowing

_NAMES_SHOWN = 3


def finding(cause: Cause, seen: Observations, narrowing: Narrowing | None) -> Finding:
    operation, fault, fmt = cause.operation, cause.fault, cause.operation.fmt
    assert fmt
    others = [x for id_, x in seen.operations.items() if id_ in cause.keep and id_ != operation.id]
    kind: Kind
    limit: float | None
    if isinstance(fault, Hazard):
        kind = "overflow" if fault.is_large else "underflow"
        kind = "constant" if fault.place == "constant" else kind
        value, limit = fault.value, _limit(fault)
        problem = f"It {_event(fault, narrowing)}."
    elif fault == "constant":
        kind, value = "constant", seen.constants[operation.id]
        limit = float(round_to(np.array(value), fmt))
        problem = f"Its constant of magnitude {value:.7g} rounds to {limit:.7g} in {fmt}."
    elif narrowing and narrowing.weights and operation.id in seen.packing:
        kind, value, limit = "precision", math.nan, None
        whose = f"the weights of {counted(len(cause.keep & seen.packing), 'operation')}"
        problem = f"{narrowing.weights} is too coarse for its weights."
        if fault == "many":
            problem = f"Rounding to {narrowing.weights} adds up over {whose}; these cost most."
    else:
        value = max(operation.peak, operation.operand_peak)
        kind, limit = "precision", _spacing(value, fmt)
        problem = _coarseness(operation, fmt, narrowing)
        if fault == "many":
            types = most_common(each.op for each in (operation, *others))
            problem = f"Rounding adds up over {types}; this one's costs most."
    return Finding(
        node=operation.node,
        op=operation.op,
        kind=kind,
        message=f"{problem} {_damage(cause)} {_remedy(cause, others, narrowing)}",
        value=value if math.isfinite(value) else None,
        limit=limit,
        keep=tuple(dict.fromkeys(each.node for each in (operation, *others))),
        layer=operation.layer,
    )


def difference(outcome: Outcome, is_quantized: bool) -> Finding:
    stored = "quantised" if is_quantized else "stored"
    message = (
        f"With every operation in float32, the model still gives {outcome} against the reference. "
        f"That was lost when its weights were {stored}, or it computes something else. "
        "Keeping nodes wide cannot bring it back: convert the original again."
    )
    return Finding("the model's own weights", "", "reference", message, outcome.error)


def floor(outcome: Outcome, engine: Engine) -> Finding:
    if engine.factors:
        what = f"rounds the factors of float32 products to {engine.factors}"
        remedy = "turn that off where the engine is set up, and verify with no engine"
    else:
        what = "rounds what quantised weights multiply to int8"
        remedy = "give MatMulNBits, or the session, an accuracy level of 0"
    message = (
        f"With every operation in float32, {engine} still gives {outcome}, since it {what}. "
        f"Keeping nodes wide cannot help: {remedy}."
    )
    return Finding(engine.name, "", "engine", message, outcome.error)


def risk(found: Risk, sources: Mapping[int, Source], seen: Observations, fmt: Format) -> Finding:
    source, count = found.source, len(found.keep)
    others = [sources[x] for x in sorted(found.keep - {source.id}) if x in sources]
    known = [seen.operations[x] for x in found.keep if x in seen.operations]
    fmt = next((each.fmt for each in known if each.fmt), fmt)
    value = limit = None
    if found.kind == "position":
        value, limit = max(max(x.peak, x.operand_peak) for x in known), 2.0**fmt.precision
        message = (
            f"It computes with a position, a length or a count, which reaches {value:.6g} in the "
            f"samples and grows with the input. {fmt} has every whole number only up to "
            f"{limit:.0f}, so a longer input can go wrong although these do not."
        )
        if value <= 1:  # The program keeps the positions wide, but not their frequencies.
            message = (
                f"What it rounds to {fmt} is multiplied by a position, so its error grows with "
                "the input, and a longer one can go wrong although these do not."
            )
    elif found.kind == "untested":
        message = (
            f"No sample runs the branch or loop that it is in, so nothing is known of its "
            f"{counted(count, 'narrow operation')}. Add a sample that does."
        )
    else:
        message = (
            "What it rounds decides an index or a size. On other inputs a near tie can flip that, "
            "and the result is then another one, not a slightly different one."
        )
    names = [f"{each.op} at {each.name}" for each in others]
    return Finding(
        source.name,
        source.op,
        found.kind,
        f"{message} {_keep_it(names)}.",
        value,
        limit,
        tuple(dict.fromkeys(each.name for each in (source, *others))),
        source.layer,
    )


def _limit(hazard: Hazard) -> float:
    fmt = hazard.fmt
    if hazard.is_large:
        return fmt.max
    return fmt.smallest_positive if hazard.value < fmt.smallest_positive else fmt.smallest_normal


def _event(hazard: Hazard, narrowing: Narrowing | None) -> str:
    fmt, limit = hazard.fmt, _limit(hazard)
    largest = f"{limit:.6g}, the largest {fmt} value"
    if hazard.place == "inside":
        return (
            f"gives Inf or NaN although its true result, up to {hazard.value:.6g}, fits: a step "
            f"inside it passes the largest value of its format ({limit:.6g} in {fmt})"
        )
    what = {"constant": "reads a constant of", "operand": "reads a value of", "result": "reaches"}
    event = f"{what[hazard.place]} magnitude {hazard.value:.6g}"
    if hazard.is_large:
        is_clamped = (
            _narrows(narrowing) and hazard.place == "constant" and hazard.source.typing != "narrow"
        )
        return f"{event}, {'which was clamped to' if is_clamped else 'past'} {largest}"
    if hazard.value <= fmt.smallest_positive / 2:
        return f"{event}, which rounds to zero: the smallest {fmt} value is {limit:.3g}"
    return f"{event}, where {fmt} runs out of digits: below {limit:.3g}"


def _narrows(narrowing: Narrowing | None) -> bool:
    return narrowing is not None and not narrowing.is_as_it_is


def _spacing(magnitude: float, fmt: Format) -> float:
    exponent = math.frexp(max(min(magnitude, fmt.max), fmt.smallest_normal))[1] - 1
    return math.ldexp(1, exponent - fmt.mantissa_bits)


def _coarseness(operation: Operation, fmt: Format, narrowing: Narrowing | None) -> str:
    peak = max(operation.peak, operation.operand_peak)
    whose = "results" if peak == operation.peak else "operands"
    text = (
        f"Rounding is too coarse here. Its {whose} reach {peak:.6g}, where {fmt} values are "
        f"{_spacing(peak, fmt):.3g} apart."
    )
    if narrowing and (narrowing.operands or narrowing.accumulate):
        text += " That includes the operand and accumulator formats, where they apply."
    return text


def _damage(cause: Cause) -> str:
    who = "Together they give" if cause.fault == "many" else "Alone, this gives"
    alike = f" Another {cause.alike} like it were only measured together." if cause.alike else ""
    return f"{who} {cause.damage}.{alike}"


def _keep_it(others: Sequence[str]) -> str:
    more = [f"{len(others) - _NAMES_SHOWN} more"] if others[_NAMES_SHOWN:] else []
    return "Keep it wide" + (
        f", with {', '.join([*others[:_NAMES_SHOWN], *more])}" if others else ""
    )


def _remedy(cause: Cause, others: list[Operation], narrowing: Narrowing | None) -> str:
    fault = cause.fault
    remedy = (
        "Keep them wide" if fault == "many" else _keep_it([f"{x.op} at {x.node}" for x in others])
    )
    if fault == "constant" or (isinstance(fault, Hazard) and fault.place == "constant"):
        return f"{remedy}; or use a constant that {cause.operation.fmt} holds."
    if not isinstance(fault, Hazard):
        return f"{remedy}; or use a format with more mantissa bits."
    if fault.place == "inside" and narrowing and narrowing.accumulator:
        return f"{remedy}; or accumulate in a wider format."
    return f"{remedy}; or scale the values {'down' if fault.is_large else 'up'} before it."


def outcome(kept: Set[int], remaining: Outcome, samples: int) -> str:
    which = "the worst sample has" if samples == 1 else f"the {samples} worst samples have"
    return f"with {counted(len(kept), 'operation')} kept wide, as above, {which} {remaining}"


def harmless(
    hazards: Iterable[Hazard], narrowing: Narrowing | None, engine: Engine | None
) -> list[str]:
    """A note for each kind of overflow that is no finding. Harmless underflow is everywhere."""
    where = f" on {engine}" if engine else ""
    large = (hazard for hazard in hazards if hazard.is_large and hazard.source.typing != "clamped")
    return [
        f"{first.source} {_event(first, narrowing)}"
        + (f" (likewise {len(repeats)} more {first.source.op})" if repeats else "")
        + ("" if first.place == "constant" else f"; the outputs do not show it{where}")
        for first, *repeats in grouped_by(large, lambda each: (each.harm, each.source.op))
    ]


def _adding(accumulator: Format | MatrixUnit | None) -> str:
    if not isinstance(accumulator, MatrixUnit):
        return f"sums and products add up in {accumulator or 'float32 or wider'}"
    return (
        f"products add up as the matrix unit {accumulator} does, from their first term to their "
        "last, and other sums in float32 or wider"
    )


def assumptions(
    narrowing: Narrowing | None, has_reference: bool, engine: Engine | None = None
) -> str:
    accumulator = narrowing.accumulate if narrowing else None
    unless = ", unless it is fused with the next" if current_mode().is_fast else ""
    clauses = [f"each operation rounds its operands and its result once{unless}"]
    clauses += [_adding(accumulator)]
    clauses += _of_engine(engine, is_asked=isinstance(accumulator, Format)) if engine else []
    if not (_narrows(narrowing) or has_reference):
        clauses += ["the wide run is the same program and stored weights in float32"]
    if narrowing:
        clauses += [f"products read {narrowing.operands} operands"] if narrowing.operands else []
        stored = f"weights are rounded to the nearest {narrowing.weights}, and read as floats"
        clauses += [stored] if narrowing.weights else []
        clauses += ["CUDA's autocast chooses what is narrow"] if narrowing.autocast else []
        clauses += ["overflow saturates"] if narrowing.saturate else []
        clauses += [f"{', '.join(narrowing.keep)} kept wide"] if narrowing.keep else []
    clauses += [f"{current_mode()} math mode"]
    if engine:
        return f"{'; '.join(clauses)}. It holds for {engine} alone. {engine.caveat}"
    return f"{'; '.join(clauses)}. An engine that fuses or accumulates differently may differ."


def _of_engine(engine: Engine, *, is_asked: bool) -> list[str]:
    deeds = []
    if engine.widens:
        deeds += [f"computes {engine.widens} in float32, and mostly rounds only where data moves"]
    if kinds := sorted({kind for kind, _ in engine.fuses} - {"inverse root"}, key=str.lower):
        deeds += [f"rounds once for each {' or '.join(kinds)} that it fuses"]
    if engine.factors:
        deeds += [f"rounds the factors of float32 products to {engine.factors}"]
    if engine.accumulator and not is_asked:
        deeds += [f"adds up {engine.accumulator} products in that format, unless casts widen them"]
    if engine.rounds_activations:
        deeds += ["rounds what quantised weights multiply to int8, where it has a kernel for that"]
    return [f"but {engine} {', and '.join(deeds)}"] if deeds else []
