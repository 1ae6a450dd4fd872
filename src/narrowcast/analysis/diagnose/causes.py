"""Tell causes of damage from what is harmless, by experiment.

An operation is named only if it does damage alone, with all else wide, so it cannot be blamed for
what it inherits. What the causes say to keep wide is a set with which the sample was seen to pass,
with all else narrow. Values out of range are tried first, and plain rounding after.
"""

from collections.abc import Iterator, Sequence, Set
from typing import Literal, NamedTuple

from narrowcast.analysis.diagnose.experiments import Experiments, Outcome
from narrowcast.analysis.diagnose.hazards import Hazard
from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.report.records import Operation
from narrowcast.analysis.run.versions import NARROW, WIDE, Harms, Trial
from narrowcast.analysis.search.fewest import Search
from narrowcast.analysis.search.ranking import shares
from narrowcast.support.text import grouped_by

_FEW = 8
"""In a run of neighbours no longer than this, each is tried as the one to name."""

_TRIFLE = 0.1
"""Operations that do less than this share of the tolerance are only another cause's company."""


class Cause(NamedTuple):
    operation: Operation
    fault: Hazard | Literal["rounding", "constant", "many"]
    """A value out of range; its own rounding, or its constant's; or that of all of `keep`."""
    damage: Outcome
    """With nothing else narrow."""
    keep: frozenset[int]
    alike: int = 0
    """How many more such hazards `keep` is for. They were only measured together."""


def kept_by(causes: Sequence[Cause]) -> frozenset[int]:
    return frozenset[int]().union(*(cause.keep for cause in causes))


class Inquiry:
    """The causes for which some samples miss a tolerance, the root cause first."""

    def __init__(
        self,
        seen: Observations,
        experiments: Experiments,
        tolerance: float,
        casts: Set[int],
        care: float,
    ) -> None:
        """`care` is the share of the experiments' allowance that goes into each kind of cause."""
        self._seen, self._experiments, self._tolerance = seen, experiments, tolerance
        self._casts, self._care = casts, care
        self._place = {id_: at for at, id_ in enumerate(seen.operations)}

    def causes(self, kept: Set[int]) -> list[Cause]:
        """Those that are left once `kept` are wide."""
        seen, causes = self._seen, self._of_range(kept)
        roots = {cause.operation.id for cause in causes} | kept
        followers = kept_by(causes) - roots
        search = Search(
            lambda wide: severity(self._experiments.sparing(wide).error),
            self._tolerance,
            self._experiments.budget(self._care),
            lambda: self._experiments.roundings,
            lambda sets: self._experiments.foresee(map(self._experiments.trial, sets)),
        )
        products = seen.products
        others = dict.fromkeys(seen.narrow - products.keys(), 1)
        enough = search.fewest(
            roots | followers, frozenset().union(*seen.positions), others, products
        )
        more = self._of_rounding((enough or set()) - roots - followers, causes)
        return [*causes, *more]

    def _harms(self, outcome: Outcome) -> bool:
        return severity(outcome.error) > self._tolerance / 2

    def _of_range(self, kept: Set[int]) -> list[Cause]:
        def order(hazard: Hazard) -> tuple[int, bool]:
            return self._place[hazard.source.id], hazard.place != "constant"

        hazards = (x for x in self._seen.hazards.found.values() if x.source.id not in kept)
        # Tiny values are everywhere and nearly always harmless, so one experiment clears a kind.
        kinds = grouped_by(sorted(hazards, key=order), lambda x: x.is_large and x.harm)
        found = [cause for kind in kinds for cause in self._culprits(kind, kept)]
        causes: dict[int, Cause] = {}
        for cause in sorted(found, key=lambda x: order(x.fault)):  # type: ignore[arg-type]
            first = causes.setdefault(cause.operation.id, cause)
            causes[cause.operation.id] = first._replace(keep=first.keep | cause.keep)
        return list(causes.values())

    def _culprits(self, hazards: list[Hazard], kept: Set[int]) -> list[Cause]:
        """Halve a harmful group for as long as a half is harmful, the earlier half first."""

        def outcome(group: Sequence[Hazard]) -> Outcome:
            trial = {x: harms for x, harms in _suffering(group).items() if x not in kept}
            is_noisy = any(hazard.place == "inside" for hazard in group)
            return self._experiments.outcome(trial, None if is_noisy else group[0].fmt)

        def cause(group: Sequence[Hazard], named: Hazard) -> Cause:
            keep = frozenset(x for each in group for x in (each.source.id, *each.followers))
            operation = self._seen.operations[named.source.id]
            return Cause(operation, named, outcome(group), keep, len(group) - 1)

        causes: list[Cause] = []
        pending, has_time = [hazards], self._experiments.budget(self._care)
        while pending and (not causes or has_time()):
            if not self._harms(outcome(group := pending.pop())):
                continue
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            if len(group) > 1 and any(self._harms(outcome(half)) for half in halves):
                pending += halves[::-1]
            else:
                own = {x: severity(self._seen.operations[x.source.id].own_error) for x in group}
                causes.append(cause(group, max(group, key=own.__getitem__)))
        # There was no time to tell the rest apart. They are kept with the first that was proved.
        if (rest := [x for group in pending for x in group]) and self._harms(outcome(rest)):
            keep, alike = causes[0].keep | cause(rest, rest[0]).keep, causes[0].alike + len(rest)
            causes[0] = causes[0]._replace(keep=keep, alike=alike)
        return causes

    def _of_rounding(self, needed: set[int], earlier: list[Cause]) -> list[Cause]:
        """Divide what has to be wide into runs of neighbours, and find who in each is to blame."""
        causes, diffuse = list[Cause](), set[int]()
        runs = list(self._runs(needed))
        blame = (
            shares(self._experiments.roundings, set())
            if len(runs) > 1 or len(needed) > _FEW
            else {}
        )
        runs.sort(key=lambda run: -sum(blame.get(x, 0) for x in run))
        has_time = self._experiments.budget(self._care)
        # The estimates cannot see a tie, which the last rounding makes.
        last = max(needed - self._casts, key=self._place.__getitem__, default=-1)
        for run in runs:
            is_tried = (
                not (causes or diffuse)
                or (has_time() and (not diffuse or len(runs) <= _FEW))
                or last in run
            )
            if is_tried and (cause := self._root(run, blame, last)):
                causes.append(cause)
            elif len(run) <= _FEW and (at := self._neighbour(run, earlier)) is not None:
                earlier[at] = earlier[at]._replace(keep=earlier[at].keep | run)
            else:
                diffuse |= run
        if diffuse:
            costliest = max(sorted(diffuse - self._casts or diffuse), key=lambda x: blame.get(x, 0))
            damage = self._experiments.alone(diffuse)
            if severity(damage.error) < _TRIFLE * self._tolerance and (named := causes or earlier):
                named[0] = named[0]._replace(keep=named[0].keep | diffuse)
            else:
                operation = self._seen.operations[costliest]
                causes.append(Cause(operation, "many", damage, frozenset(diffuse)))
        return causes

    def _root(self, run: set[int], blame: dict[int, float], last: int) -> Cause | None:
        """The first operation whose damage alone is of the order of the whole run's."""
        likely = sorted(sorted(run - self._casts or run), key=lambda x: -blame.get(x, 0))
        if not self._harms(whole := self._experiments.alone(run)):
            return None
        tried = {*likely[: _FEW if len(run) <= _FEW else 3], *run & {last}}
        for id_ in sorted(tried, key=self._place.__getitem__):
            damage = self._experiments.alone({id_})
            if self._harms(damage) and severity(damage.error) >= min(severity(whole.error), 1) / 4:
                is_constant = id_ in self._seen.constants and severity(
                    damage.error
                ) / 2 <= severity(self._experiments.outcome({id_: frozenset(["constants"])}).error)
                fault: Literal["constant", "rounding"] = "constant" if is_constant else "rounding"
                return Cause(self._seen.operations[id_], fault, damage, frozenset(run))
        return None

    def _runs(self, ids: set[int]) -> Iterator[set[int]]:
        neighbours = {x: self._seen.readers[x] & ids for x in ids}
        for maker in ids:
            for reader in list(neighbours[maker]):
                neighbours[reader].add(maker)
        left = set(ids)
        while left:
            run, pending = set[int](), {min(left)}
            while pending:
                run |= pending
                pending = set[int]().union(*map(neighbours.__getitem__, pending)) - run
            left -= run
            yield run

    def _neighbour(self, run: set[int], causes: list[Cause]) -> int | None:
        readers = self._seen.readers
        for at, cause in enumerate(causes):
            if any(readers[x] & run for x in cause.keep) or any(
                readers[x] & cause.keep for x in run
            ):
                return at
        return None


def _suffering(hazards: Sequence[Hazard]) -> Trial:
    trial: dict[int, Harms] = {}
    for hazard in hazards:
        id_ = hazard.source.id
        own = NARROW if hazard.place == "inside" else frozenset([hazard.harm])
        trial[id_] = trial.get(id_, WIDE) | own
        # Adding to a clamped constant can still overflow, and small values lose more at each step.
        onward: Harms = frozenset(["overflow" if hazard.is_large else "underflow"])
        for follower in (id_, *hazard.followers) if hazard.harm != "small constant" else ():
            trial[follower] = trial.get(follower, WIDE) | onward
    return trial
