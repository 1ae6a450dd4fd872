"""A report as one HTML page that needs nothing else: no script, no font, no network.

The page is built as a tree of elements, so a name from a model can only ever be text.
"""

import math
import os
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from narrowcast.analysis.report.charts import curve_chart, element, error_chart, range_chart
from narrowcast.analysis.report.compression import Compression
from narrowcast.analysis.report.layers import layers_of
from narrowcast.analysis.report.observed import Observed
from narrowcast.analysis.report.records import Finding, Operation
from narrowcast.analysis.report.report import Report, grouped, likewise, task_line, verdict
from narrowcast.support.files import replacing
from narrowcast.support.text import counted, megabytes

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --good: #2a7fbf; --bad: #d6402b; --warn: #d98e04 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.2rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
.pass { color: #2c9350 } .fail { color: var(--bad) } .caption { opacity: .75; margin: 0 }
code { overflow-wrap: anywhere } li { margin-bottom: .6rem } summary { cursor: pointer }
details details { margin-left: 1rem }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .6rem; border-bottom: 1px solid var(--faint); text-align: right }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
svg { width: 100%; font-size: 11px } svg text { fill: currentColor } circle { opacity: .7 }
.grid { stroke: var(--faint) } .limit { stroke: currentColor; stroke-dasharray: 4 3 }
.good { fill: var(--good) } .bad { fill: var(--bad) } .warn { fill: var(--warn) }
.wide { fill: gray }
.lead { border-left: 4px solid var(--faint); padding: .1rem 1rem; margin: 1rem 0 }
pre { background: var(--faint); padding: .6rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def write_page(subject: Report | Compression, path: str | os.PathLike[str], title: str) -> None:
    report = subject if isinstance(subject, Report) else subject.report
    more = () if isinstance(subject, Report) else _compression(subject)
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width"),
        element("meta", content=_POLICY, http_equiv="Content-Security-Policy"),
        element("title", f"{title}: {verdict(report)}"),
        element("style", " ".join(_STYLE.split())),
    )
    page = element("html", head, element("body", *_sections(report, title, more)), lang="en")
    with replacing(path) as file:
        file.write(
            b"<!doctype html>\n" + tostring(page, method="html", encoding="unicode").encode()
        )


def _sections(report: Report, title: str, more: Iterable[Element]) -> Iterable[Element]:
    word, rest = verdict(report)[:4], verdict(report)[4:]
    yield element("p", title, class_="caption")
    yield element("h1", element("span", word, class_=word.lower()), rest)
    findings = grouped(report.findings)
    lead = [element("div", *_finding(group)) for group in findings[:1]]
    lead += [element("p", "Next:"), element("pre", report.next_step)] if report.next_step else []
    if lead:
        yield element("div", *lead, class_="lead")
    for heading, groups in (
        ("Other causes", findings[1:]),
        ("Risks that the samples cannot show", grouped(report.risks)),
    ):
        if groups:
            yield element("h2", heading)
            yield element("ul", *(element("li", *_finding(group)) for group in groups))
    yield from more
    yield element("h2", "Outputs")
    yield _outputs(report)
    if report.figures:
        yield element("p", f"For the task: {task_line(report)}.")
    if report.observed:
        yield from _observed(report.observed, report.metric)
    if report.operations:
        yield from _layers(report)
    if report.notes:
        yield element("h2", "Notes")
        yield element("ul", *(element("li", note) for note in report.notes))
    if report.assumptions:
        yield element("h2", "Assumptions")
        yield element("p", report.assumptions)


def _compression(compression: Compression) -> Iterable[Element]:
    yield element("h2", "Size against error")
    caption = (
        f"A dot for each file that was written and run, with {compression.rounding} rounding, on "
        "the samples of the search. The verdict above is for others, which were held out."
    )
    yield element("p", caption, class_="caption")
    yield curve_chart(compression.curve, compression.report.tolerance)
    yield element("h2", "Weights")
    totals = (
        [group[0].format, str(len(group)), megabytes(sum(x.size for x in group))]
        for group in compression.by_format()
    )
    yield _table(["format", "weights", "size"], totals)
    rows = (
        [x.name, x.layer, "{} x {}".format(*x.shape), x.format, megabytes(x.size), f"{x.share:.1%}"]
        for x in compression.weights.values()
    )
    table = _table(["weight", "layer", "shape", "format", "size", "estimated share of error"], rows)
    summary = element("summary", f"All {counted(len(compression.weights), 'weight')}")
    yield element("details", summary, table)


def _observed(observed: Observed, metric: str) -> Iterable[Element]:
    yield element("h2", "Observed values")
    yield element("ul", *(element("li", line) for line in observed.lines(metric)))
    caption = (
        "Each one's distance from the run that rounds nothing, on its hardest sample. A value is "
        "explained if it stays within the limit, which allows for chance."
    )
    yield element("p", caption, class_="caption")
    rows = (
        [
            *(x.name, x.node, str(x.sample), *map(_number, (x.distance, x.rounding, x.excess))),
            "yes" if x.explained else "NO",
        ]
        for x in observed.values
    )
    headings = ["value", "node", "sample", "distance", "by rounding", "of the limit", "explained"]
    yield _table(headings, rows)


def _outputs(report: Report) -> Element:
    rows = []
    for name, error in report.outputs.items():
        more = report.agreement.get(name)
        cosine, top1 = (more.cosine, more.top1) if more else (None, None)
        rows.append(
            [
                name,
                _error(error),
                _number(more.largest_error if more else None),
                "" if cosine is None else f"{cosine:.6f}",
                "" if top1 is None else f"{top1:.1%}",
            ]
        )
    return _table(["output", "error", "largest difference", "cosine", "top-1 agreement"], rows)


def _finding(group: Sequence[Finding]) -> list[Element | str]:
    first, *repeats = group
    parts: list[Element | str] = [
        element("b", first.kind),
        f" in {first.op} at " if first.op else " in ",
    ]
    parts += [element("code", first.node), element("div", first.message)]
    if repeats:
        others = (element("li", element("code", x.node), f": {x.message}") for x in repeats)
        parts += [element("details", element("summary", likewise(repeats)), element("ul", *others))]
    return parts


def _layers(report: Report) -> Iterable[Element]:
    layers = layers_of(report.operations)
    drawn = [x for x in layers if not all(each.holds_mask for each in x.operations)]
    yield element("h2", "Where the error grows")
    caption = (
        "A dot for each operation: the relative error of its result in the narrow run. Causes are "
        "red, and Inf or NaN is orange. Point at a dot for its name."
    )
    yield element("p", caption, class_="caption")
    yield error_chart(report, drawn)
    yield element("h2", "How large the values get")
    caption = (
        "A dot for each operation: its largest magnitude in the wide run. Red ones overflow, and "
        "grey ones stay wide."
    )
    if masks := sum(each.holds_mask for each in report.operations):
        caption += f" Left out: {counted(masks, 'operation')} that only a mask makes large."
    yield element("p", caption, class_="caption")
    yield range_chart(report, drawn)
    yield element("h2", "Every operation")
    tables = (_operations(x.name, x.operations) for x in layers)
    summary = element("summary", f"All {counted(len(report.operations), 'operation')}")
    yield element("details", summary, *tables)


def _operations(name: str, operations: Sequence[Operation]) -> Element:
    headings = ["node", "op", "format", "largest", "headroom", "own error", "inherited", "total"]
    rows = (
        [
            *(each.node, each.op, str(each.fmt or "wide")),
            *map(_number, (each.peak, each.headroom)),
            *map(_error, (each.own_error, each.inherited_error, each.total_error)),
        ]
        for each in operations
    )
    return element("details", element("summary", name), _table(headings, rows))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    head = element("tr", *(element("th", heading) for heading in headings))
    return element(
        "table", head, *(element("tr", *(element("td", x) for x in row)) for row in rows)
    )


def _number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.3g}"


def _error(value: float | None) -> str:
    return "Inf or NaN" if value is None else _number(value)
