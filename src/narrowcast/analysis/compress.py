"""`compress`: the smallest model within a tolerance, or the best within a size."""

import re
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

from narrowcast.analysis.cluster.workers import Progress, silent
from narrowcast.analysis.compression.compressor import Compressor, Wanted
from narrowcast.analysis.compression.roles import in_roles
from narrowcast.analysis.convert import convert
from narrowcast.analysis.measure import MetricLike, default_tolerance
from narrowcast.analysis.report import wording
from narrowcast.analysis.report.compression import Compression
from narrowcast.analysis.verdict.examination import comparison_of, workbench
from narrowcast.analysis.verdict.tally import checked_tolerance
from narrowcast.api.program import program_of
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT32, FormatLike
from narrowcast.formats.weights import as_weight_format, is_integer_format
from narrowcast.support.float_mode import in_default_mode
from narrowcast.transforms.precision.engines import engine_named

FOR_ACTIVATIONS = 0.25
"""The part of the tolerance within which `convert` has to keep the activations."""

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmg", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}


@in_default_mode
def compress(
    model: Any,
    inputs: Any,
    *,
    tolerance: float | None = None,
    size: int | str | None = None,
    metric: MetricLike = None,
    weights: FormatLike | Iterable[FormatLike] = ("int4", "int8"),
    fmt: FormatLike | None = None,
    outputs: str | Iterable[str] | None = None,
    reference: Any = None,
    engine: str | None = None,
    keep: str | Iterable[str] = (),
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Compression:
    """`model` with each weight in the format that suits it, as a `Conversion`.

    It is the smallest file that was found within `tolerance`; or, given only a `size` in bytes or
    such as "100MB", the one with the least error. `weights` are the formats to choose among. A
    bare "int4" or "int8" leaves the blocks and zero points open, and a weight may also stay as it
    is. With `fmt`, f16 or bf16, the model is first converted as by `convert`. The file is for
    `engine`, or else for onnxruntime. The weights of the nodes that match `keep` stay as they are.

    A quarter of the samples is held out of the search, and `report` is the written model's error
    on those. Raises `ToleranceError`, with the best that can be had, if the budget cannot be met.
    """
    original, progress = program_of(model), progress or silent
    tolerance, limit, wanted = checked_tolerance(tolerance), bytes_in(size), wanted_formats(weights)
    patterns = narrowing_of(fmt or FLOAT32, keep, None, False).keep
    runs_on = engine_named(engine)
    packer = original.packer(runs_on, patterns)
    for each, is_family in wanted.items():
        packer.check(each, is_family=is_family)
    reference = model if reference is None else reference
    comparison = comparison_of(original, None, metric, outputs, reference, runs_on)
    judge = comparison.judge
    bound = default_tolerance(judge.metric, [], True) if tolerance is None else tolerance
    with (
        workbench(comparison, inputs, scheduler, progress) as (samples, map_),
        in_roles(samples, packer, may_cut=not judge.metric.is_joint) as roles,
    ):
        converted = None
        if fmt is not None:
            converted = convert(
                model,
                roles.searched,
                fmt,
                tolerance=FOR_ACTIVATIONS * bound,
                metric=metric,
                outputs=judge.patterns,
                engine=engine,
                keep=patterns,
                scheduler=scheduler,
                progress=progress,
            )
            comparison = replace(comparison, program=program_of(converted.model))
            packer = comparison.program.packer(runs_on, patterns)
        compressor = Compressor(packer, comparison, roles, wanted, map_, progress)
        if limit is not None and tolerance is None:
            outcome = compressor.under_size(limit, bound)
        else:
            outcome = compressor.under_tolerance(bound, limit, must_pack=converted is None)
        diagnosis = converted.diagnosis if converted else compressor.diagnosis(bound)
        risks = compressor.risks(outcome.trial)
    earlier = converted.report if converted else None
    report = replace(
        outcome.report,
        fmt=earlier.fmt if earlier else None,
        weights="packed",
        notes=[*outcome.notes, *compressor.notes(outcome.trial), *outcome.report.notes],
        risks=[*(earlier.risks if earlier else ()), *risks],
        assumptions=f"{packer.assumptions}; {wording.assumptions(None, True, runs_on)}",
    )
    return Compression(
        model=outcome.program.original,
        kept=converted.kept if converted else {},
        report=report,
        diagnosis=diagnosis if converted else replace(diagnosis, fmt=None, weights="uncalibrated"),
        wide_product_work=converted.wide_product_work if converted else None,
        computing_nodes=converted.computing_nodes if converted else 0,
        size_nodes=converted.size_nodes if converted else 0,
        rescaled=converted.rescaled if converted else {},
        float32_sums=converted.float32_sums if converted else [],
        size=outcome.trial.size,
        weights=compressor.stored(outcome.trial),
        curve=compressor.curve(outcome.trial),
        rounding=outcome.trial.menu.rounding,
    )


def wanted_formats(weights: FormatLike | Iterable[FormatLike]) -> Wanted:
    is_one = isinstance(weights, str | type) or not isinstance(weights, Iterable)
    wanted: dict[Any, bool] = {}
    for name in [weights] if is_one else weights:  # type: ignore[union-attr]
        is_family = isinstance(name, str) and is_integer_format(name) and ":" not in name
        fmt = as_weight_format(name)
        wanted[fmt] = is_family or wanted.get(fmt, False)
    if not wanted:
        raise ArgumentError("expected at least one format for the weights, such as int4; got none")
    return wanted


def bytes_in(size: int | str | None) -> int | None:
    if size is None:
        return None
    count = int(size) if isinstance(size, Integral) and not isinstance(size, bool) else 0
    text = size.strip().lower() if isinstance(size, str) else ""
    if (match := re.fullmatch(r"(\d{1,15}\.?\d*) *([a-z]*)", text)) and match[2] in _UNITS:
        count = round(float(match[1]) * _UNITS[match[2]])
    if count <= 0:
        raise ArgumentError(
            f"expected a size in bytes, or such as '100MB', '1.5GB' or '64MiB'; got {size!r}"
        )
    return count
