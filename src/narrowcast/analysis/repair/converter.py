"""Choose what stays wide, write the model, and check it on every sample, until it is good."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from narrowcast.analysis.diagnose.experiments import Experiments
from narrowcast.analysis.measure.statistics import extent
from narrowcast.analysis.repair import reasons
from narrowcast.analysis.repair.plan import Planner
from narrowcast.analysis.repair.rescaling import Rescaling
from narrowcast.analysis.report import wording
from narrowcast.analysis.report.conversion import Conversion
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.verdict.comparison import Comparison
from narrowcast.analysis.verdict.examination import HARDEST, Examination, tally_of
from narrowcast.api.program import Program, Writer
from narrowcast.errors import ArgumentError, ToleranceError
from narrowcast.ir import Graph
from narrowcast.support.text import counted, described, most_common
from narrowcast.trace import stored
from narrowcast.transforms.precision.recipe import Precision

MARGIN = 0.8
"""The samples must come within this part of the tolerance. The rest is for unseen inputs."""

ROUNDS = 6
"""How many models are written and checked before giving up."""

STRICTER = 0.7
"""Where what is written misses although its trial passed, the next trials aim this much lower."""

CARE = 0.3
"""The diagnosis only has to start the search off, so it gets this much of its usual time."""
_MUCH = 0.1


class Rescaled(NamedTuple):
    """What a converter of a rescaled program has to know of the original."""

    original: Program
    exponents: Mapping[str, int]
    doubts: Mapping[int, reasons.Reason]
    notes: Sequence[str]


def best_conversion(writer: Writer, examination: Examination, diagnosis: Report) -> Conversion:
    """That of the program as it is, or rescaled if that leaves less wide."""
    plain = Converter(writer, examination, diagnosis)
    if not (rescaled := plain.rescaled()):
        return plain.conversion()
    found = []
    with suppress(ToleranceError):
        found.append(rescaled.conversion())
        if rescaled.cost < plain.cost:
            return found[0]
    examination.progress("trying without rescaling")
    with suppress(*[ToleranceError] * len(found)):
        conversion = plain.conversion()
        if not found or plain.cost <= rescaled.cost:
            conversion.report.notes.append("rescaling was tried, and did no better than wide nodes")
            return conversion
    return found[0]


class Converter:
    def __init__(
        self,
        writer: Writer,
        examination: Examination,
        diagnosis: Report,
        rescaled: Rescaled | None = None,
    ) -> None:
        self._writer, self._narrowing = writer, writer.narrowing
        self._examination, self._diagnosis = examination, diagnosis
        self._tolerance, self._progress = diagnosis.tolerance, examination.progress
        self._rescaled = rescaled or Rescaled(examination.comparison.program, {}, {}, ())
        precisions = writer.precisions(self._peaks())
        self._planner = Planner(writer, examination, precisions, self._rescaled.doubts)
        self.cost = self._planner.cost()
        """What its conversion leaves wide. Until that is made, the least that it could."""

    def rescaled(self) -> "Converter | None":
        """That of the same function with its large values scaled down, if any can be."""
        planner, before, comparison = self._planner, self._examination, self._examination.comparison

        def graphs() -> Iterator[Graph]:
            stepper = comparison.run(before.samples[before.hardest[0]]).stepper
            yield from (graph for graph, _ in stepper.graphs)

        if not (planner.large and (scales := self._writer.scales(graphs()))):
            return None
        rescaling = Rescaling(scales, before.seen, planner.large, self._narrowing.fmt)
        moved, exponents = rescaling.exponents
        if not exponents:
            return None
        self._progress(f"rescaling {counted(len(exponents), 'constant')}")
        writer = scales.writer(exponents)
        after = replace(comparison, program=writer.program, narrowing=writer.narrowing)
        examination = Examination(
            after, before.samples, self._tolerance, before.map, self._progress
        )
        writer.study(before.samples)
        examination.explained(CARE)
        doubts = {x: reason for x, reason in planner.twins.items() if moved.get(x, 0) >= 0}
        doubts |= dict.fromkeys(rescaling.fragile, reasons.FRAGILE)
        rescaled = Rescaled(comparison.program, exponents, doubts, list(rescaling.notes()))
        return Converter(writer, examination, self._diagnosis, rescaled)

    def conversion(self) -> Conversion:
        """Where a trial has the bits of what is written, only an untried sample can miss."""
        aim, hardest = MARGIN * self._tolerance, self._examination.hardest[:1]
        allowance, samples = 1.0, self._examination.samples
        for remaining in reversed(range(ROUNDS)):
            experiments = self._examination.experiments(hardest)
            if (found := self._planner.keep_set(experiments, allowance * aim)) is None:
                aim = self._tolerance  # What a reference differs by may leave no margin.
                found = self._planner.keep_set(experiments, aim)
            kept = self._writer.completed(self._worthwhile(found))
            overrides = self._planner.overrides(kept, experiments, aim)
            self._progress(f"converting, with {counted(len(kept), 'node')} wide")
            written = self._writer.write(overrides)
            try:
                report, errors = self._measured(written)
            except ArgumentError:  # Its engine has refused to run it.
                if remaining and any(self._writer.learns_from(written, x) for x in samples):
                    continue
                raise
            if self._narrowing.unit:
                report, errors = self._also_on_unit(overrides, report, errors)
            worst = int(np.argmax(errors))
            if max(errors) <= aim or not remaining:
                break
            if worst not in hardest:
                hardest = [worst, *hardest][:HARDEST]
            elif self._writer.is_exact:
                break
            elif not self._writer.learns_from(written, samples[worst]):
                allowance *= STRICTER
        if report.passed:
            self.cost = self._planner.cost(kept)
            return self._described(written, kept, report, experiments)
        raise ToleranceError(
            f"the last of {counted(ROUNDS - remaining, 'attempt')} in {self._narrowing.fmt} still "
            f"gives {described(report.error, report.failure)}, and the tolerance is "
            f"{self._tolerance:g}"
        )

    def _also_on_unit(
        self, overrides: Mapping[int, Precision | None], report: Report, errors: list[float]
    ) -> tuple[Report, list[float]]:
        """Nothing that is written can name a card, so its recipe is run there. The worse counts."""
        examination, narrowing = self._examination, self._narrowing.overridden(overrides)
        reference = examination.comparison.reference or self._rescaled.original
        on_unit = replace(
            examination.comparison, narrowing=narrowing, reference=reference, surveys=None
        )
        what = f"checking it as {narrowing.unit} adds, on"
        tally = tally_of(on_unit, examination.samples, examination.map, self._progress, what)
        worse = tally.report(self._tolerance) if max(tally.errors) >= max(errors) else report
        return worse, list(map(max, errors, tally.errors))

    def _peaks(self) -> dict[str, float]:
        """The largest value that the samples give each operand that is quantized."""
        peaks: dict[str, float] = {}
        if probe := self._writer.probe:
            self._progress(f"calibrating the scales of {self._narrowing.operands} operands")
            examination = self._examination
            for _, found in examination.map(partial(_peaks, probe), examination.samples):
                peaks = {name: max(peak, peaks.get(name, 0)) for name, peak in found.items()}
        return peaks

    def _worthwhile(self, kept: set[int] | None) -> set[int]:
        fmt = self._narrowing.fmt
        if kept is None:
            raise ToleranceError(
                f"the model misses the tolerance {self._tolerance:g} even with every node wide"
            )
        coarsest = min(self._narrowing.formats, key=lambda each: each.mantissa_bits)
        rounding = 2.0 ** -(coarsest.mantissa_bits + 1)
        if self._tolerance < rounding and self._planner.is_futile(kept):
            raise ToleranceError(
                f"cannot meet the tolerance {self._tolerance:g} in {fmt} except by leaving the "
                f"model's work wide: one rounding to {coarsest} may cost {rounding:.2g}. "
                "Raise the tolerance, or choose a finer format"
            )
        return kept

    def _measured(self, written: Program) -> tuple[Report, list[float]]:
        """The written model against the original, and the error of each sample."""
        examination, before = self._examination, self._examination.comparison
        reference = before.reference or self._rescaled.original
        comparison = Comparison(written, None, before.judge, reference, surveys=None)
        what = "checking the new model on"
        tally = tally_of(comparison, examination.samples, examination.map, self._progress, what)
        return tally.report(self._tolerance), tally.errors

    def _described(
        self, written: Program, kept: Set[int], report: Report, experiments: Experiments
    ) -> Conversion:
        planner, diagnosis = self._planner, self._diagnosis
        report = replace(
            report,
            fmt=diagnosis.fmt,
            notes=[*report.notes, *planner.notes(kept), *self._notes(kept, report)],
            risks=self._examination.risks_left(kept),
            assumptions=wording.assumptions(self._narrowing, diagnosis.has_reference),
            has_reference=diagnosis.has_reference,
            unjudged_weights=diagnosis.unjudged_weights,
        )
        model, code = self._writer.finished(written)
        return Conversion(
            model=model,
            kept=planner.explained(kept, experiments),
            report=report,
            diagnosis=diagnosis,
            wide_product_work=planner.wide_work(kept),
            computing_nodes=len(planner.computing),
            size_nodes=len(planner.sizes),
            code=code,
            rescaled=dict(self._rescaled.exponents),
        )

    def _notes(self, kept: Set[int], report: Report) -> Iterator[str]:
        yield from self._rescaled.notes
        if (report.error or 0) > MARGIN * self._tolerance:
            yield "the error is close to the tolerance, so other inputs may exceed it"
        task = self._diagnosis.suggested_metric
        if task and (self._planner.wide_work(kept) or 0) > _MUCH:
            yield f"if only the task matters, the metric {task} may leave far less wide"
        if (note := self._writer.operands_note) and self._planner.quantizes(kept):
            yield note
        if plain := self._planner.unquantized(kept):
            yield f"a file cannot give {self._narrowing.operands} operands to {most_common(plain)}"


def _peaks(probe: Callable[[Any], Mapping[str, Any]], sample: Any) -> dict[str, float]:
    return {name: extent(stored(value)).peak for name, value in probe(sample).items()}
