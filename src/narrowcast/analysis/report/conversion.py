"""What `convert` made: as data, as JSON, and as text for a terminal."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from narrowcast.analysis.report.layers import block_of
from narrowcast.analysis.report.records import Kind
from narrowcast.analysis.report.report import Report, grouped, task_line, verdict
from narrowcast.support.float_mode import in_default_mode
from narrowcast.support.text import counted, grouped_by, most_common, printable

CAUSES_SHOWN = 3

KeptKind = Kind | Literal["headroom", "unsupported", "fused", "asked"]


@dataclass(frozen=True)
class Kept:
    """A node that stays wide."""

    node: str
    op: str
    kind: KeptKind
    reason: str
    value: float | None = None
    """The figure in `reason`: a magnitude, or a share of the squared error."""
    layer: str = ""


@dataclass(frozen=True)
class Conversion:
    model: Any
    """The converted program, of the kind that was given. A model's `save` writes the file."""
    kept: dict[str, Kept] = field(repr=False)
    """The computing nodes that stay wide, by name, each with its reason."""
    report: Report = field(repr=False)
    """`model` against the original, on every sample."""
    diagnosis: Report = field(repr=False)
    """What `verify` says of the original in the format, before any repair."""
    wide_product_work: float | None
    """The share of multiply-adds in products that stays wide, or None if there are no products."""
    computing_nodes: int
    """How many nodes compute with floats, those in `kept` included."""
    size_nodes: int
    """How many of those are wide by rule, since they only work out sizes."""
    code: str | None = field(default=None, repr=False)
    """For a module: Python that defines `repair(module)`, which makes `model` from the original."""
    rescaled: dict[str, int] = field(default_factory=dict, repr=False)
    """The constants that were multiplied by a power of two, each with its exponent."""
    float32_sums: list[str] = field(default_factory=list, repr=False)
    """The narrow products that stand between casts, so that the engine adds them up in float32."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of version 1 has no counts of nodes."""
        counts = {"computing_nodes": len(state["diagnosis"].operations), "size_nodes": 0}
        vars(self).update(counts | {"rescaled": {}, "float32_sums": []} | state)

    def to_json(self) -> dict[str, Any]:
        before = {
            "passed": self.diagnosis.passed,
            "error": self.diagnosis.error,
            "findings": [finding.to_json() for finding in self.diagnosis.findings],
            "risks": [risk.to_json() for risk in self.diagnosis.risks],
        }
        return self.report.to_json() | {
            "kept": list(map(asdict, self.kept.values())),
            "wide_product_work": self.wide_product_work,
            "rescaled": self.rescaled,
            "float32_sums": self.float32_sums,
            "before": before,
        }

    @in_default_mode
    def __str__(self) -> str:
        return f"{diagnosis_text(self.diagnosis)}\n{self.repair_text()}"

    def repair_text(self) -> str:
        report = self.report
        lines = [*self._repair(), *self._sums(), f"after:  {verdict(report)}"]
        lines += [f"  task: {task_line(report)}"] if report.figures else []
        lines += [*_titles(report), *(f"note: {note}" for note in report.notes)]
        return "\n".join(map(printable, lines))

    def _sums(self) -> list[str]:
        count = counted(len(self.float32_sums), "product")
        return [f"  float32 sums: {count}, such as {x}" for x in self.float32_sums[:1]]

    def _repair(self) -> list[str]:
        work, total = self.wide_product_work, counted(self.computing_nodes, "computing node")
        products = "" if work is None else f", with {work:.1%} of the work in products"
        sizes = f"{self.size_nodes} that only work out sizes"
        rescale = f"rescale {counted(len(self.rescaled), 'constant')}" if self.rescaled else ""
        if not self.kept:
            nothing = "no node is kept wide" if self.float32_sums else "none needed"
            return [
                f"repair: {rescale or nothing}"
                + (f"; {sizes} stay wide{products}" if self.size_nodes else "")
            ]
        also = f", and {sizes}" if self.size_nodes else ""
        first = rescale and f"{rescale}, and "
        lines = [f"repair: {first}keep {len(self.kept)} of {total} wide{also}{products}"]
        kinds = grouped_by(self.kept.values(), lambda each: each.kind)
        for nodes in sorted(kinds, key=lambda nodes: nodes[0].kind in ("headroom", "fused")):
            kind = nodes[0].kind
            lines.append(f"  {kind}: {most_common(each.op for each in nodes)}")
            # The first overflow is the cause of those after it, but roundings only add up.
            shown = max(nodes, key=lambda x: x.value or 0) if kind == "precision" else nodes[0]
            lines.append(f"    such as {shown.node}: {shown.reason}")
        if blocks := [f"in {block_of(each.layer)}" for each in self.kept.values() if each.layer]:
            lines.append(f"  by layer: {most_common(blocks, shown=3)}")
        return lines


def diagnosis_text(diagnosis: Report) -> str:
    """The verdict and the first causes, briefly."""
    return "\n".join(map(printable, [f"before: {verdict(diagnosis)}", *_titles(diagnosis)]))


def _titles(report: Report) -> list[str]:
    return [
        f"  {label}{first.title}{f', and {len(repeats)} more' if repeats else ''}"
        for label, findings in (("", report.findings), ("risk of ", report.risks))
        for first, *repeats in grouped(findings)[:CAUSES_SHOWN]
    ]
