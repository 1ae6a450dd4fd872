"""Operations, taken together by the model's own layers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.analysis.report.records import Operation
from narrowcast.support.text import grouped_by

_MOST_UNNAMED = 40
_NUMBERED = re.compile(r"(.*?\.\d+(?:/[^/]*\.\d+(?=/[^/]*\.\d+))?)(?:/|$)")


class Layer(NamedTuple):
    name: str
    operations: list[Operation]
    is_named: bool
    """Whether the model names it. If not, it is only a run of operations."""

    @property
    def error(self) -> float | None:
        """Of what it hands on."""
        return next((x.total_error for x in self.operations[::-1] if not x.holds_mask), 0.0)


def block_of(layer: str) -> str:
    """A path up to its numbered block: `encoder/layer.2` for `encoder/layer.2/output/dense`."""
    found = _NUMBERED.match(layer)
    return found[1] if found else "/".join(layer.split("/")[:3])


def layers_of(operations: Sequence[Operation]) -> list[Layer]:
    """In order of evaluation."""
    if any(each.layer for each in operations):
        groups = grouped_by(operations, lambda each: block_of(each.layer))
        return [
            Layer(block_of(x[0].layer) or "the model itself", x, bool(x[0].layer)) for x in groups
        ]
    count = -(-len(operations) // _MOST_UNNAMED) or 1
    runs = (list(operations[at : at + count]) for at in range(0, len(operations), count))
    return [Layer(f"{'from ' * (len(x) > 1)}{x[0].node}", x, False) for x in runs]
