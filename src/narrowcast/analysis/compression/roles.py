"""Which samples calibrate, which judge the trials, and which are held out of the search."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from narrowcast.analysis.run.samples import SampleStore, stored_samples
from narrowcast.api.program import Packer
from narrowcast.errors import ArgumentError

_TURNS = ("calibrating", "held out", "trying", "calibrating")
"""Samples take these in turn, so that a list that is sorted gives each role some of every kind."""

PARTS = 8
"""If there are too few samples for one turn, each batch is cut into at most this many."""


class Roles(NamedTuple):
    calibrating: SampleStore
    trying: SampleStore
    """Empty if there are only two samples."""
    held_out: SampleStore
    batches: SampleStore | None
    """The samples as they were given, if they have been cut up."""

    @property
    def searched(self) -> Iterator[Any]:
        yield from self.trying
        yield from self.calibrating


@contextmanager
def in_roles(samples: SampleStore, packer: Packer, *, may_cut: bool) -> Iterator[Roles]:
    parts: Sequence[Any] | SampleStore = samples
    if may_cut and len(samples) < len(_TURNS):
        parts = [part for sample in samples for part in packer.parts(sample, PARTS)]
    if len(parts) < 2:
        raise ArgumentError(
            "expected at least two samples, or a batch of two, so that one can be held out of the "
            "search; got one"
        )
    with ExitStack() as stack:

        def having(role: str) -> SampleStore:
            numbers = (at for at in range(len(parts)) if _TURNS[at % len(_TURNS)] == role)
            return stack.enter_context(stored_samples(parts[at] for at in numbers))

        batches = samples if len(parts) > len(samples) else None
        yield Roles(having("calibrating"), having("trying"), having("held out"), batches)
