"""What to do after reading a report."""

import math
from typing import Literal

from narrowcast.analysis.report.report import Report
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32
from narrowcast.transforms.precision.narrowing import Narrowing

Advice = Literal["convert", "convert the reference", "compress", "keep", "compare"]


def advice(
    report: Report, narrowing: Narrowing | None, has_writer: bool, can_compress: bool
) -> Advice | None:
    if any(finding.kind in ("unexplained", "engine") for finding in report.findings):
        return None  # No repair of the model helps, and the finding says what does.
    if any(finding.kind == "reference" for finding in report.findings):
        return "convert the reference" if has_writer else None
    if narrowing and narrowing.weights:
        return "compress" if can_compress else "keep" if report.keep else None
    if report.passed and report.unjudged_weights and not report.risks:
        return "compare"
    is_plain = narrowing is None or (
        narrowing.operands is None
        and narrowing.accumulate in (None, FLOAT32)
        and not narrowing.saturate
    )
    can_convert = has_writer and is_plain and report.fmt in (FLOAT16, BFLOAT16)
    if can_convert and (
        narrowing or not report.passed or any(x.kind != "index" for x in report.risks)
    ):
        return "convert"
    return "keep" if report.keep else None


def short_name(report: Report) -> str:
    return {BFLOAT16: "bf16", FLOAT16: "f16", None: "f16"}.get(report.fmt, str(report.fmt))


def python_step(
    report: Report, narrowing: Narrowing | None, has_writer: bool, can_compress: bool = False
) -> str:
    if report.loss_scale and not report.loss_scale[0] <= 1 <= report.loss_scale[1]:
        exponent = round(sum(map(math.log2, report.loss_scale)) / 2)
        return f"multiply the loss by 2**{exponent}, and divide its gradients by that"
    autocast = ", autocast=True" if narrowing and narrowing.autocast else ""
    engine = f', engine="{report.engine}"' if report.engine else ""
    fmt = "" if narrowing else f'"{report.fmt}", '
    earlier = "[*keep, *report.keep]" if narrowing and narrowing.keep else "report.keep"
    return {
        "convert": f'nc.convert(model, samples, "{short_name(report)}"{autocast}{engine})',
        "convert the reference": f'nc.convert(reference, samples, "{short_name(report)}"{engine})',
        "compress": f"nc.compress(model, samples{engine})",
        "keep": f"nc.verify(..., {fmt}keep={earlier})",
        "compare": "nc.verify(..., reference=original)",
        None: "",
    }[advice(report, narrowing, has_writer, can_compress)]
