"""Why a node stays wide, in words."""

from narrowcast.analysis.diagnose.ranges import HEADROOM
from narrowcast.analysis.report.conversion import KeptKind
from narrowcast.analysis.report.records import Finding, Operation
from narrowcast.formats import Format
from narrowcast.ir import Source
from narrowcast.support.text import counted

Reason = tuple[KeptKind, str, float | None]
"""The kind, the sentence, and the figure in it."""

ASKED: Reason = ("asked", "matches a pattern to keep", None)
FRAGILE: Reason = ("headroom", "works on squares of rescaled values, which span too much", None)
THRESHOLD: Reason = ("constant", "compares an exact value with one that the format lacks", None)
"""An engine may drop the value's cast, and a marker such as -9999 then no longer equals itself."""


def of_range(operation: Operation, fmt: Format) -> Reason:
    writes = operation.peak > fmt.max or fmt.max >= operation.operand_peak < operation.peak
    peak = operation.peak if writes else operation.operand_peak
    access = f"{'gives' if writes else 'reads'} {peak:.3g}"
    limit = f"the largest {fmt} value, {fmt.max:.5g}"
    if peak > fmt.max:
        return "overflow", f"{access}, above {limit}", peak
    if peak * HEADROOM > fmt.max:
        return "headroom", f"{access}, within {HEADROOM:g}x of {limit}", peak
    return "headroom", f"{access}, which comes from values near or above {limit}", peak


def of_twin(twin: Operation, rows: int) -> Reason:
    doubt = f"{counted(rows, 'row')} of samples cannot vouch for this one"
    return "untested", f"the same operation overflows in {twin.layer}, and {doubt}", None


def of_finding(source: Source, finding: Finding) -> Reason:
    if finding.node == source.name:
        return finding.kind, finding.message.partition(" Keep it wide")[0], None
    return finding.kind, f"belongs with {finding.op} at {finding.node}, which is kept wide", None


def of_rounding(share: float | None) -> Reason:
    if share is None:
        return "precision", "the error is too large with it narrow", None
    return "precision", f"its roundings cause about {100 * share:.2g}% of the squared error", share
