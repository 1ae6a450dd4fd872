"""The figures that every float output gets beside its error, whatever the metric."""

from typing import NamedTuple

from narrowcast.analysis.measure import logits
from narrowcast.analysis.measure.default import pair_of
from narrowcast.analysis.measure.metric import Case, is_float, is_spoiled
from narrowcast.analysis.measure.statistics import closeness, extent
from narrowcast.analysis.report.records import Agreement
from narrowcast.trace import stored


class Closeness(NamedTuple):
    """Of one output, over one sample or several."""

    largest: float | None = None
    cosine: float | None = None
    rows: int = 0
    agreeing: int = 0

    @staticmethod
    def of(case: Case, name: str) -> "Closeness":
        narrow, wide = case.narrow[name], case.wide[name]
        if not (is_float(wide) and wide.size and narrow.shape == wide.shape):
            return Closeness()
        pair, is_distribution = pair_of(case, name), logits.is_distribution(name, wide)
        found = Closeness()
        if not is_spoiled(narrow, wide):
            expected = stored(pair.wide)
            found = Closeness(*closeness(stored(pair.narrow), expected, extent(expected).peak))
        if not (is_distribution or logits.may_be_logits(name, wide)):
            return found
        same = logits.agreeing(name, logits.regrets(pair.narrow, pair.wide), is_distribution)
        return found._replace(rows=same.size, agreeing=int(same.sum()))

    def joined(self, other: "Closeness") -> "Closeness":
        return Closeness(
            max((x for x in (self.largest, other.largest) if x is not None), default=None),
            min((x for x in (self.cosine, other.cosine) if x is not None), default=None),
            self.rows + other.rows,
            self.agreeing + other.agreeing,
        )

    @property
    def agreement(self) -> Agreement:
        top1 = self.agreeing / self.rows if self.rows else None
        return Agreement(self.largest, self.cosine, top1)
