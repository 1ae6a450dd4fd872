"""The charts of a report's page, as SVG: a row for each layer, and a dot for each operation."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from narrowcast.analysis.report.compression import Point
from narrowcast.analysis.report.layers import Layer
from narrowcast.analysis.report.records import Operation
from narrowcast.analysis.report.report import Report
from narrowcast.support.text import described, megabytes, printable

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 960, 260, 780, 40, 17
_LONGEST_NAME = 40


class _Dot(NamedTuple):
    operation: Operation
    value: float
    detail: str
    colour: str


def range_chart(report: Report, layers: Sequence[Layer]) -> Element:
    """Masks are left out: they are huge on purpose, and would hide what overflows."""

    def dots(layer: Layer) -> Iterable[_Dot]:
        for each in layer.operations:
            if each.peak and not each.holds_mask:
                colour = "wide" if not each.fmt else "good" if each.peak <= each.fmt.max else "bad"
                yield _Dot(each, each.peak, f"{each.peak:.3g}", colour)

    peaks = [dot.value for layer in layers for dot in dots(layer)] or [1]
    lowest, highest = max(min(peaks), max(peaks) / 1e12), max(peaks)
    limits = {}
    if report.fmt and report.fmt.max < 1e6 * highest:
        limits[f"largest {report.fmt}"] = report.fmt.max
    if report.fmt and report.fmt.smallest_normal > lowest / 10:
        limits["smallest normal"] = report.fmt.smallest_normal
    return _chart("The largest value of each operation", layers, dots, (lowest, highest), limits)


def error_chart(report: Report, layers: Sequence[Layer]) -> Element:
    named = {finding.node for finding in report.findings}

    def dots(layer: Layer) -> Iterable[_Dot]:
        for each in layer.operations:
            if (error := each.total_error) != 0 and not each.holds_mask:
                colour = "bad" if each.node in named else "warn" if error is None else "good"
                yield _Dot(each, math.inf if error is None else error, described(error), colour)

    lowest = 2.0 ** -(report.fmt.precision + 3) if report.fmt else 1e-6
    is_relative = report.metric in ("default", "l2") and report.tolerance > 0
    limits = {"tolerance": report.tolerance} if is_relative else {}
    return _chart("The error of each operation's result", layers, dots, (lowest, 1), limits)


def curve_chart(curve: Sequence[Point], tolerance: float) -> Element:
    """Size runs to the right, and the error upward. None and 0 are at the edges."""
    left, right, top, bottom = 70, _WIDTH - 70, 16, 280
    errors = [x for x in (tolerance, *(point.error for point in curve)) if x] or [1]
    lowest, highest = math.floor(math.log10(min(errors))), math.floor(math.log10(max(errors))) + 1
    least, span = curve[0].size, curve[-1].size - curve[0].size or 1

    def x(size: float) -> float:
        return round(left + (size - least) / span * (right - left), 1)

    def y(error: float | None) -> float:
        power = highest if error is None else math.log10(error) if error else lowest
        return round(bottom - (power - lowest) / (highest - lowest) * (bottom - top), 1)

    label = "The error of each file against its size"
    svg = element("svg", viewBox=f"0 0 {_WIDTH} {bottom + 24}", role="img", aria_label=label)
    for error in (10.0**power for power in range(lowest, highest + 1)):
        svg.append(element("line", x1=left, x2=right, y1=y(error), y2=y(error), class_="grid"))
        svg.append(element("text", f"{error:g}", x=left - 12, y=y(error) + 4, text_anchor="end"))
    for size in (least + span * step // 4 for step in range(5)):
        svg.append(element("text", megabytes(size), x=x(size), y=bottom + 18, text_anchor="middle"))
    at = y(tolerance)
    svg.append(element("line", x1=left, x2=right, y1=at, y2=at, class_="limit"))
    svg.append(element("text", "tolerance", x=right + 6, y=at + 4))
    places = " ".join(f"{x(point.size)},{y(point.error)}" for point in curve)
    svg.append(element("polyline", points=places, fill="none", stroke="gray"))
    for point in curve:
        text, across, up = str(point), x(point.size), y(point.error)
        colour, radius = ("bad", 6) if point.is_chosen else ("good", 4)
        tip = element("title", text)
        svg.append(element("circle", tip, cx=across, cy=up, r=radius, class_=colour))
        if point.is_chosen:
            anchor = "start" if across < _WIDTH / 2 else "end"
            svg.append(element("text", f"chosen: {text}", x=across, y=up - 12, text_anchor=anchor))
    return svg


def _chart(
    label: str,
    layers: Sequence[Layer],
    dots: Callable[[Layer], Iterable[_Dot]],
    span: tuple[float, float],
    limits: dict[str, float],
) -> Element:
    """The scale is logarithmic, and a value beyond it is drawn at its edge."""
    lowest = math.floor(math.log10(min([span[0], *limits.values()])))
    highest = math.floor(math.log10(max([span[1], *limits.values()]))) + 1
    bottom = _TOP + _ROW * len(layers)

    def x(power: float) -> float:
        share = min(max((power - lowest) / (highest - lowest), 0), 1)
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    svg = element("svg", viewBox=f"0 0 {_WIDTH} {bottom + 4}", role="img", aria_label=label)
    for power in range(lowest, highest + 1, 1 + (highest - lowest) // 12):
        at, text = x(power), f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}"
        svg.append(element("line", x1=at, x2=at, y1=_TOP - 4, y2=bottom, class_="grid"))
        svg.append(element("text", text, x=at, y=_TOP - 9, text_anchor="middle"))
    for name, value in limits.items():
        at = x(math.log10(value))
        svg.append(element("line", x1=at, x2=at, y1=_TOP - 4, y2=bottom, class_="limit"))
        svg.append(element("text", name, x=at, y=_TOP - 25, text_anchor="middle"))
    for row, layer in enumerate(layers):
        y = _TOP + _ROW * row + _ROW // 2
        name = (
            layer.name
            if len(layer.name) <= _LONGEST_NAME
            else f"…{layer.name[1 - _LONGEST_NAME :]}"
        )
        svg.append(element("text", name, x=_LEFT - 12, y=y + 4, text_anchor="end"))
        drawn = sorted(dots(layer), key=lambda dot: (dot.colour == "bad", dot.value))
        for dot in drawn:
            tip = element("title", f"{dot.operation.op} at {dot.operation.node}: {dot.detail}")
            at = x(math.log10(dot.value))
            svg.append(element("circle", tip, cx=at, cy=y, r=3.5, class_=dot.colour))
        for dot in drawn[-1:]:
            text, colour = (
                f"{dot.operation.op}: {dot.detail}",
                "fail" if dot.colour == "bad" else "caption",
            )
            svg.append(element("text", text, x=_RIGHT + 12, y=y + 4, class_=colour))
    return svg


def element(tag: str, /, *children: Element | str, **attributes: object) -> Element:
    """Write `class_` for `class`, and `text_anchor` for `text-anchor`."""
    named = {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    parent = Element(tag, named)
    for child in children:
        if not isinstance(child, str):
            parent.append(child)
        elif len(parent):
            parent[-1].tail = (parent[-1].tail or "") + printable(child)
        else:
            parent.text = (parent.text or "") + printable(child)
    return parent
