"""Price the weights, choose how to round, search, and check the result on samples that are new."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from narrowcast.analysis.cluster.workers import Map, Progress
from narrowcast.analysis.compression.budgets import best_within, mix_within, smallest_within
from narrowcast.analysis.compression.curvature import Curvatures
from narrowcast.analysis.compression.menu import Item, Menu
from narrowcast.analysis.compression.roles import Roles
from narrowcast.analysis.compression.trials import Trial, Trials
from narrowcast.analysis.diagnose.experiments import Witnesses
from narrowcast.analysis.diagnose.survey import survey
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.report.compression import Point, StoredWeight
from narrowcast.analysis.report.records import Finding
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.run.judge import has_cache
from narrowcast.analysis.run.samples import SampleStore
from narrowcast.analysis.verdict.comparison import Comparison
from narrowcast.analysis.verdict.examination import tally_of
from narrowcast.api.program import Offer, Packer, Program, Weight
from narrowcast.errors import ArgumentError, ToleranceError
from narrowcast.formats.weights import WeightFormat
from narrowcast.support.text import counted, described, megabytes

AIM = 0.5
"""The samples that are searched on must come within this part of the tolerance, where any mix can
do that. The rest is for inputs of another kind."""

LOWER_AIM, DEAR = 0.75, 1.5
"""`AIM` is not worth a file that is over `DEAR` times as large as one within `LOWER_AIM`. The
search then takes as much margin as that size buys."""

STRICTER = 0.9
"""After a miss, the trials aim this much lower than would just have made up for it."""

ROUNDS = 6
WITNESSES = 8
"""The most samples that each trial runs."""

PROBES = 8
"""Few samples are gone back through several times, to make about this many passes."""

MANY_TOKENS = 8
"""A product of fewer rows waits for its weights, and so must not have them unpacked to floats.
A decoder's samples may be long, but it goes on one token at a time."""

Wanted = Mapping[WeightFormat, bool]
"""The formats to choose among, and whether each stands for its whole family."""


class Outcome(NamedTuple):
    program: Program
    trial: Trial
    report: Report
    """On the samples that were held out."""
    notes: list[str]


class Compressor:
    def __init__(
        self,
        packer: Packer,
        comparison: Comparison,
        roles: Roles,
        wanted: Wanted,
        map_: Map,
        progress: Progress,
    ) -> None:
        """`comparison` has the packer's program, and the one to compare with."""
        self._packer, self._comparison, self._roles = packer, comparison, roles
        self._map, self._progress = map_, progress
        self._misses = 0
        """How many files the held-out samples have ruled out."""
        self._unrun = self._never_run()
        self._items = self._priced(wanted)
        most = None if comparison.judge.metric.is_joint else WITNESSES
        samples = list(itertools.islice(roles.trying or roles.calibrating, most))
        self._trials = Trials(packer, Witnesses(comparison, samples, own=False), map_, progress)
        plain = Menu(self._items, "nearest")
        self.plain = self._trials.of(plain, plain.smallest)
        """The smallest mix, with each weight rounded to its nearest code."""

    def under_size(self, size: int, tolerance: float | None) -> Outcome:
        if self.plain.size > size:
            raise ToleranceError(
                f"cannot write the model in {size:,} bytes: the smallest file is "
                f"{self.plain.size:,} bytes, or {self.plain}"
            )
        menu, notes = self._better_rounding(size)
        trial = best_within(self._trials, menu, self.plain, size) or self.plain
        program, _ = self._trials.written(trial.menu, trial.mix)
        report = self.measured(program, self._roles.held_out, tolerance)
        if report.error is None or math.isinf(trial.error):
            raise ToleranceError(
                f"the best file of at most {size:,} bytes gives {described(None, report.failure)}"
            )
        notes += [f"no tolerance was asked for; the search's samples have error {trial.error:.3g}"]
        return Outcome(program, trial, report, notes)

    def under_tolerance(self, tolerance: float, size: int | None, *, must_pack: bool) -> Outcome:
        """If the margin and the budget cannot both be had, the margin gives way."""
        menu, notes = self._better_rounding(None)

        def is_acceptable(trial: Trial) -> bool:
            is_packed = any(choice.fmt for choice in trial.mix)
            return trial.size <= (size or math.inf) and (is_packed or not must_pack)

        for target, aim in (self._first_aim(menu, tolerance), (tolerance, tolerance)):
            if outcome := self._confirmed(menu, target, aim, tolerance, is_acceptable):
                return outcome._replace(notes=[*notes, *outcome.notes])
        raise ToleranceError(self._refusal(menu, tolerance, size))

    def _first_aim(self, menu: Menu, tolerance: float) -> tuple[float, float]:
        """The error to look for among the trials, and the one for all the search's samples."""
        safe = smallest_within(self._trials, menu, AIM * tolerance, above=0)
        near = [x for x in self._trials.made_from(menu) if x.error <= LOWER_AIM * tolerance]
        if not near or safe.size <= DEAR * near[0].size:
            return AIM * tolerance, AIM * tolerance
        return min(x.error for x in near if x.size <= DEAR * near[0].size), LOWER_AIM * tolerance

    def _confirmed(
        self,
        menu: Menu,
        target: float,
        aim: float,
        tolerance: float,
        is_acceptable: Callable[[Trial], bool],
    ) -> Outcome | None:
        """A trial that has the search's samples within `aim`, and the rest within `tolerance`."""
        roles, above = self._roles, 0
        for _ in range(ROUNDS):
            trial = smallest_within(self._trials, menu, target, above)
            if trial.size <= above or not is_acceptable(trial):
                break
            program, _ = self._trials.written(menu, trial.mix)
            error = self._error(program, roles.calibrating, roles.trying)
            if error <= aim:
                report = self.measured(program, roles.held_out, tolerance)
                error = max(error, severity(report.error), self._error(program, roles.batches))
                if error <= tolerance:
                    return Outcome(program, trial, report, list(self._doubts(error, tolerance)))
                self._misses += 1
            shortfall = max(aim / error, 1 / 4)
            target, above = STRICTER * shortfall * min(trial.error, target), trial.size
        return None

    def measured(self, program: Program, samples: SampleStore, tolerance: float | None) -> Report:
        before = self._comparison
        comparison = Comparison(program, None, before.judge, before.reference, surveys=None)
        what = "checking the new model on"
        return tally_of(comparison, samples, self._map, self._progress, what).report(tolerance)

    def diagnosis(self, tolerance: float) -> Report:
        program, _ = self._trials.written(self.plain.menu, self.plain.mix)
        return self.measured(program, self._roles.held_out, tolerance)

    def curve(self, chosen: Trial) -> list[Point]:
        return [x.point(is_chosen=x is chosen) for x in self._trials.made_from(chosen.menu)]

    def stored(self, trial: Trial) -> dict[str, StoredWeight]:
        total = sum(choice.cost for choice in trial.mix) or 1
        return {
            weight.name: StoredWeight(
                name=weight.name,
                layer=weight.layer,
                shape=weight.shape,
                format=str(choice.fmt or weight.fmt),
                size=choice.size,
                share=choice.cost / total,
                readers=len(weight.readers),
            )
            for item, choice in zip(self._items, trial.mix, strict=True)
            for weight in [item.weight]
        }

    def risks(self, trial: Trial) -> list[Finding]:
        """A packed weight that is also read where no sample has been."""
        packed = (x.weight for x, choice in zip(self._items, trial.mix, strict=True) if choice.fmt)
        sources = self._comparison.program.bound(self._roles.calibrating[0]).outline.sources
        message = "No sample runs the branch or loop in which it reads {}. Add a sample that does."
        return [
            Finding(source.name, source.op, "untested", message.format(x.name), layer=source.layer)
            for x in packed
            for source in map(sources.__getitem__, sorted(x.readers.keys() & self._unrun))
        ]

    def notes(self, trial: Trial) -> Iterator[str]:
        pairs = zip(self._items, trial.mix, strict=True)
        if floats := [item.weight for item, choice in pairs if choice.is_unpacked]:
            memory = megabytes(sum(math.prod(x.shape) * x.fmt.bits // 8 for x in floats))
            yield f"unpacked as the file loads: {counted(len(floats), 'weight')}, to {memory}"
        if left := [x for x in self._packer.weights if self._unrun >= x.readers.keys()]:
            count = counted(len(left), "weight")
            yield f"not packed, since no sample reaches them: {count}, such as {left[0].name}"
        if guessed := [item.weight for item in self._items if not item.is_estimated]:
            count = counted(len(guessed), "weight")
            yield f"priced without a derivative: {count}, such as {guessed[0].name}"

    def _never_run(self) -> set[int]:
        """The operations in branches and loops that no sample of the search enters."""
        comparison, ran = self._comparison, set[int]()
        blocks = comparison.program.bound(self._roles.calibrating[0]).outline.blocks
        for sample in self._roles.searched if blocks else ():
            ran.update(survey(comparison.run(sample).stepper, with_errors=False).operations)
        return set[int]().union(*(block.ids for block in blocks if ran.isdisjoint(block.ids)))

    def _priced(self, wanted: Wanted) -> list[Item]:
        packer, comparison, samples = self._packer, self._comparison, self._roles.calibrating
        offered = [
            (weight, offers)
            for weight in packer.weights
            if weight.readers.keys() - self._unrun and (offers := _offers(packer, weight, wanted))
        ]
        if not offered:
            raise ArgumentError(
                f"expected a model with weights to store in {', '.join(map(str, wanted))}; got "
                "none that only products, convolutions and lookups read, in a shape that suits it"
            )
        blocks = [(x, {y.activation_block or 0 for y in offers} - {0}) for x, offers in offered]
        curvatures = Curvatures(comparison.program, comparison.judge, blocks)
        for number, sample in enumerate(samples, start=1):
            self._progress(f"estimating what each weight costs: sample {number} of {len(samples)}")
            curvatures.add(sample, -(-PROBES // len(samples)))
        items, is_decoder = [], has_cache(comparison.program.output_names or ())
        for weight, offers in offered:
            curvature = curvatures.found.pop(weight.name)
            if is_decoder or curvature.tokens < MANY_TOKENS:
                offers = _kept_packed(offers)
            items.append(Item(weight, offers, packer, curvature))
        return items

    def _better_rounding(self, size: int | None) -> tuple[Menu, list[str]]:
        """Calibration must win at equal size, on samples that it has not seen."""
        plain, unseen = self.plain.menu, self._trials.count if self._roles.trying else 0
        mix = plain.smallest if size is None else mix_within(plain, self.plain, size)
        if not any(x.is_calibrated(choice.fmt) for x, choice in zip(self._items, mix, strict=True)):
            return plain, []
        if not unseen:
            return plain, ["rounding was not calibrated: that takes three samples or more"]
        self._progress("calibrating the rounding")
        other = Menu(self._items, "calibrated")
        own = other.smallest if size is None else mix_within(other, self.plain, size)
        before, after = (self._trials.of(*x).mean_error for x in ((plain, mix), (other, own)))
        return other if after < before else plain, [
            f"calibrated rounding {'won' if after < before else 'lost'}, with a mean error of "
            f"{after:.3g} against {before:.3g} on {counted(unseen, 'sample')} that it had not seen"
        ]

    def _error(self, program: Program, *stores: SampleStore | None) -> float:
        errors = (self.measured(program, samples, None).error for samples in stores if samples)
        return max(map(severity, errors), default=0.0)

    def _doubts(self, error: float, tolerance: float) -> Iterator[str]:
        if self._misses:
            files = counted(self._misses, "other file")
            yield f"the held-out samples ruled out {files}, so they flatter this one"
        if error > tolerance * LOWER_AIM:
            yield "the error is close to the tolerance, so other inputs may exceed it"

    def _refusal(self, menu: Menu, tolerance: float, size: int | None) -> str:
        """It gives the best that can be had, with its error on all the samples."""
        if size is None:
            what, best = "with each weight at its finest, it is", self._trials.of(menu, menu.finest)
        elif fitting := best_within(self._trials, menu, self.plain, size):
            what, best = f"the best in {size:,} bytes is", fitting
        else:
            what, best = f"none fits in {size:,} bytes, and the smallest is", self.plain
        error = self._error(self._trials.written(best.menu, best.mix)[0], *self._roles)
        best = best._replace(error=error)
        return f"found no file that meets the tolerance {tolerance:g}: {what} {best}"


def _kept_packed(offers: Sequence[Offer]) -> Sequence[Offer]:
    """Those that the engine leaves packed, and any that have no such rival of as many bits."""
    rivals = {offer.fmt.bits for offer in offers if not offer.is_unpacked}
    return [offer for offer in offers if not (offer.is_unpacked and offer.fmt.bits in rivals)]


def _offers(packer: Packer, weight: Weight, wanted: Wanted) -> Sequence[Offer]:
    offers = (packer.offers(weight, fmt, is_family=flag) for fmt, flag in wanted.items())
    return list(dict.fromkeys(itertools.chain.from_iterable(offers)))
