"""Choose what stays wide, write the model, and check it on every sample, until it is good."""

from collections.abc import Iterator, Set
from dataclasses import replace
from functools import cached_property

import numpy as np

from narrowcast.analysis.diagnose.experiments import Experiments
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.repair.calibration import calibrate
from narrowcast.analysis.repair.plan import Planner
from narrowcast.analysis.report import wording
from narrowcast.analysis.report.conversion import Conversion
from narrowcast.analysis.report.records import Report
from narrowcast.analysis.run.subject import Subject
from narrowcast.analysis.verdict.comparison import Comparison
from narrowcast.analysis.verdict.examination import HARDEST, Examination, tally_of
from narrowcast.errors import ToleranceError
from narrowcast.formats import Format
from narrowcast.frontends.onnx import write as writer
from narrowcast.frontends.onnx.model import Model
from narrowcast.support.text import counted, described, most_common

MARGIN = 0.8
"""The samples must come within this part of the tolerance. The rest is for unseen inputs."""

ROUNDS = 6
"""How many models are written and checked before giving up."""

CARE = 0.3
"""The diagnosis only has to start the search off, so it gets this much of its usual time."""
_MUCH = 0.1


class Converter:
    def __init__(
        self, model: Model, examination: Examination, diagnosis: Report, engine: str | None
    ) -> None:
        assert examination.comparison.narrowing
        self._model, self._narrowing = model, examination.comparison.narrowing
        self._examination, self._diagnosis, self._engine = examination, diagnosis, engine
        self._tolerance, self._progress = diagnosis.tolerance, examination.progress
        self._planner = Planner(model, self._narrowing, examination, engine)

    def conversion(self) -> Conversion:
        aim = target = MARGIN * self._tolerance
        hardest, round_tables = self._examination.hardest[:1], True
        for remaining in reversed(range(ROUNDS)):
            experiments = self._examination.experiments(hardest)
            if (kept := self._planner.keep_set(experiments, target)) is None:
                aim = target = self._tolerance  # What a reference differs by may leave no margin.
                kept = self._planner.keep_set(experiments, target)
            kept = self._worthwhile(kept)
            written = self._written(kept, round_tables)
            report, errors = self._measured(written)
            if max(errors) <= aim or (report.passed and not remaining):
                return self._described(written, kept, report, experiments)
            if (worst := int(np.argmax(errors))) not in hardest:
                hardest = [worst, *hardest][:HARDEST]
            elif round_tables and not self._narrowing.operands:
                round_tables = False  # The file is worse than its trial, which has exact tables.
            else:  # Nor has a trial fixed scales.
                tried = severity(experiments.sparing(kept).error)
                target = tried * min(max(aim / max(errors), 0.25), 0.9)
        raise ToleranceError(
            f"the last of {ROUNDS} attempts in {self._narrowing.fmt} still gives "
            f"{described(report.error, report.failure)}, and the tolerance is {self._tolerance:g}"
        )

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

    def _written(self, kept: Set[int], round_tables: bool) -> Model:
        narrowing, scales = replace(self._narrowing, kept_ids=frozenset(kept)), self._scales
        self._progress(f"converting, with {counted(len(kept), 'node')} wide")
        exact = self._planner.exact_values(kept) if round_tables else None
        scaled = self._planner.scaled
        return writer.write(
            self._model, narrowing, engine=self._engine, scales=scales, scaled=scaled, exact=exact
        )

    @cached_property
    def _scales(self) -> dict[str, float]:
        if not isinstance(operands := self._narrowing.operands, Format):
            return {}
        self._progress(f"calibrating the scales of {operands} operands")
        kept = frozenset(writer.unwritable(self._model, self._narrowing.fmt, self._engine))
        names = writer.quantized_values(
            self._model, replace(self._narrowing, kept_ids=kept), self._engine
        )
        examination = self._examination
        return calibrate(self._model, names, examination.samples, operands, examination.map)

    def _measured(self, written: Model) -> tuple[Report, list[float]]:
        """The written model against the original, and the error of each sample."""
        examination, before = self._examination, self._examination.comparison
        reference = before.reference or before.subject
        comparison = Comparison(Subject(written), None, before.judge, reference, surveys=None)
        what = "checking the new model on"
        tally = tally_of(comparison, examination.samples, examination.map, self._progress, what)
        return tally.report(self._tolerance), tally.errors

    def _described(
        self, written: Model, kept: Set[int], report: Report, experiments: Experiments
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
        return Conversion(
            model=written,
            kept=planner.explained(kept, experiments),
            report=report,
            diagnosis=diagnosis,
            wide_product_work=planner.wide_work(kept),
            computing_nodes=len(planner.computing),
            size_nodes=len(planner.sizes),
        )

    def _notes(self, kept: Set[int], report: Report) -> Iterator[str]:
        if (report.error or 0) > MARGIN * self._tolerance:
            yield "the error is close to the tolerance, so other inputs may exceed it"
        task = self._diagnosis.suggested_metric
        if task and (self._planner.wide_work(kept) or 0) > _MUCH:
            yield f"if only the task matters, the metric {task} may leave far less wide"
        if operands := self._narrowing.operands:
            operations = self._examination.seen.operations
            narrowing = replace(self._narrowing, kept_ids=frozenset(kept))
            quantized = writer.quantized_ids(self._model, narrowing, self._engine)
            plain = [
                x.op
                for id_, x in operations.items()
                if x.work and x.fmt and id_ not in {*kept, *quantized}
            ]
            if plain:
                yield f"a file cannot give {operands} operands to {most_common(plain)}"
