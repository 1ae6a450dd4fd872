"""The table of `narrowcast perf`: each launch's time, and how near it is to the device's limits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from narrowcast.cli import machine
from narrowcast.ir import Source
from narrowcast.schedule.plans import ProductPlan
from narrowcast.schedule.stages import BranchStep, LoopStep, walk
from narrowcast.schedule.work import Work
from narrowcast.support.text import printable

Timings = Sequence[tuple[Any, float]]
"""The steps of one run, with their seconds."""


class _Entry(NamedTuple):
    seconds: float
    sources: list[Source]
    work: Work | None
    """None for a loop or a branch, whose work depends on the data."""


def print_profile(runs: Sequence[Timings], device: str) -> None:
    """Launches with the same operators and sizes share a row, so repeated layers add up."""
    rows: dict[object, list[_Entry]] = defaultdict(list)
    for entry in _entries(runs):
        rows[_operators(entry.sources), entry.work].append(entry)
    firsts = [entries[0] for entries in rows.values()]
    plans = dict.fromkeys(x.work.plan for x in firsts if x.work and x.work.plan)
    bandwidth, peaks = machine.bandwidth(device), {x: machine.peak(x, device) for x in plans}
    print(f"measured bandwidth: {bandwidth / 1e9:.3g} GB/s; data in cache can beat it")
    for number, (plan, peak) in enumerate(peaks.items(), start=1):
        print(f"plan {number}: {plan}; measured peak {2 * peak / 1e9:.3g} GFLOP/s")

    table = Table(box=None, pad_edge=False)
    for heading in ("ms", "share", "launches", "bandwidth", "peak"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("fused operators, sizes and nodes", overflow="fold")
    totals = [(sum(x.seconds for x in entries), entries) for entries in rows.values()]
    whole = sum(seconds for seconds, _ in totals)
    for seconds, entries in sorted(totals, key=lambda row: -row[0]):
        first, each = entries[0], seconds / len(entries)
        table.add_row(
            f"{seconds * 1e3:.3f}",
            f"{seconds / whole:.1%}",
            str(len(entries)),
            *_shares(first.work, each, bandwidth, peaks),
            _description(first, list(peaks)),
        )
    Console().print(table)


def _entries(runs: Sequence[Timings]) -> list[_Entry]:
    """The best time of each step. A GPU may take several launches for one piece of work."""
    entries: list[_Entry] = []
    for timings in zip(*runs, strict=True):
        step, seconds = timings[0][0], min(seconds for _, seconds in timings)
        leaves = [x for x in walk([step]) if not isinstance(x, LoopStep | BranchStep)]
        work = None if isinstance(step, LoopStep | BranchStep) else step.work
        if work and entries and entries[-1].work is work:
            seconds += entries.pop().seconds
        entries.append(_Entry(seconds, sorted({x for leaf in leaves for x in leaf.sources}), work))
    return entries


def _shares(
    work: Work | None, seconds: float, bandwidth: float, peaks: dict[ProductPlan, float]
) -> tuple[str, str]:
    if work is None:
        return "", ""
    of_peak = f"{work.multiply_adds / seconds / peaks[work.plan]:.0%}" if work.plan else ""
    return f"{work.nbytes / seconds / bandwidth:.0%}", of_peak


def _description(entry: _Entry, plans: list[ProductPlan]) -> Text:
    heading, work = _operators(entry.sources), entry.work
    heading += f" [{'x'.join(map(str, work.shape))}]" if work else " (loop or branch)"
    heading += f" plan {plans.index(work.plan) + 1}" if work and work.plan else ""
    names = _with_shared_start(source.name for source in entry.sources if source.name)
    return Text.assemble(printable(heading), (f"\n{printable(names)}" if names else "", "dim"))


def _operators(sources: Iterable[Source]) -> str:
    return " ".join(source.op for source in sources) or "(copy)"


def _with_shared_start(names: Iterable[str]) -> str:
    """Exporters name nodes by their module's path, which is written once: `/layer/{Add, Mul}`."""
    listed = list(names)
    paths = zip(*(name.split("/")[:-1] for name in listed), strict=False)
    shared = takewhile(lambda parts: len(parts) > 1 and len(set(parts)) == 1, paths)
    start = "".join(f"{parts[0]}/" for parts in shared)
    ends = ", ".join(name.removeprefix(start) for name in listed)
    return f"{start}{{{ends}}}" if start else ends
