"""Choose what stays wide, write the model, and check it on every sample, until it is good."""

from collections.abc import Set
from dataclasses import replace
from functools import cached_property

import numpy as np

from narrowcast.analysis import writer
from narrowcast.analysis.comparison import Comparison
from narrowcast.analysis.conversion import Conversion
from narrowcast.analysis.metrics import Metric, severity
from narrowcast.analysis.repair.calibration import calibrate
from narrowcast.analysis.repair.plan import Planner
from narrowcast.analysis.repair.trials import Trials
from narrowcast.analysis.report import Report
from narrowcast.analysis.sample_store import SampleStore
from narrowcast.analysis.subject import Subject
from narrowcast.analysis.tally import Tally
from narrowcast.analysis.text import counted, described
from narrowcast.analysis.workers import Map, Progress
from narrowcast.api.model import Model
from narrowcast.errors import ToleranceError
from narrowcast.formats import Format
from narrowcast.passes.assign import Narrowing

MARGIN = 0.8
"""The samples must come within this part of the tolerance. The rest is for unseen inputs."""

ROUNDS = 6
"""How many models are written and checked before giving up."""


class Converter:
    def __init__(
        self,
        model: Model,
        samples: SampleStore,
        narrowing: Narrowing,
        diagnosis: Report,
        metric: Metric | None,
        map_: Map,
        progress: Progress,
    ) -> None:
        self._model, self._samples, self._narrowing = model, samples, narrowing
        self._diagnosis, self._tolerance = diagnosis, diagnosis.tolerance
        self._metric, self._map, self._progress = metric, map_, progress
        self._trials = Trials(model, narrowing, metric, progress)
        self._trials.add(samples[0])
        self._planner = Planner(model, narrowing, diagnosis, self._trials, progress)

    def conversion(self) -> Conversion:
        aim = target = MARGIN * self._tolerance
        round_tables = True
        for remaining in reversed(range(ROUNDS)):
            kept = self._keep_set(target)
            written = self._written(kept, round_tables)
            report, errors = self._measured(written)
            if max(errors) <= aim or (report.passed and not remaining):
                return self._described(written, kept, report)
            del written  # The next one is as large.
            self._trials.add(self._samples[int(np.argmax(errors))])
            if (tried := self._trials.error(kept)) <= target:
                # The file is worse than its trial, which has exact tables and no fixed scales.
                if round_tables and not self._narrowing.operands:
                    round_tables = False
                else:
                    target = tried * min(max(aim / max(errors), 0.25), 0.9)
        raise ToleranceError(
            f"the last of {ROUNDS} attempts in {self._narrowing.fmt} still gives "
            f"{described(report.error)}, and the tolerance is {self._tolerance:g}"
        )

    def _keep_set(self, target: float) -> set[int]:
        fmt, kept = self._narrowing.fmt, self._planner.keep_set(target)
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
        self._trials.release()
        self._progress(f"converting, with {counted(len(kept), 'node')} wide")
        exact = self._planner.exact_values(kept) if round_tables else None
        scaled = self._planner.scaled
        return writer.write(self._model, narrowing, scales=scales, scaled=scaled, exact=exact)

    @cached_property
    def _scales(self) -> dict[str, float]:
        if not isinstance(operands := self._narrowing.operands, Format):
            return {}
        self._progress(f"calibrating the scales of {operands} operands")
        narrowing = replace(
            self._narrowing, kept_ids=writer.unwritable(self._model, self._narrowing.fmt)
        )
        names = writer.quantized_values(self._model, narrowing)
        return calibrate(self._model, names, self._samples, operands, self._map)

    def _measured(self, written: Model) -> tuple[Report, list[float]]:
        """The written model against the original, and the error of each sample."""
        comparison = Comparison(
            Subject(self._model), self._narrowing, self._metric, stand_in=written
        )
        tally = Tally(self._narrowing, self._tolerance)
        for (number, _), measurement in self._map(comparison, enumerate(self._samples, start=1)):
            self._progress(f"checking sample {number} of {len(self._samples)}")
            tally.add(measurement)
        return tally.report(self._narrowing.formats), list(map(severity, tally.errors))

    def _described(self, written: Model, kept: Set[int], report: Report) -> Conversion:
        notes = [*report.notes, *self._planner.notes(kept)]
        if (report.error or 0) > MARGIN * self._tolerance:
            notes.append("the error is close to the tolerance, so other inputs may exceed it")
        return Conversion(
            model=written,
            kept=self._planner.explained(kept),
            report=replace(report, notes=notes),
            diagnosis=self._diagnosis,
            wide_product_work=self._planner.wide_work(kept),
        )
