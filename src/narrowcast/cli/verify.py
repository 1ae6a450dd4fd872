"""`narrowcast verify`."""

import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import typer

import narrowcast as nc
from narrowcast.analysis.report.advice import Advice, advice, short_name
from narrowcast.analysis.report.page import write_page
from narrowcast.analysis.report.report import Report
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.cli import options
from narrowcast.cli.samples import WEAK_VERDICT, read_observed, read_samples
from narrowcast.cli.settings import Judging, Settings, command
from narrowcast.cli.terminal import progress_shown
from narrowcast.errors import ArgumentError
from narrowcast.formats import BFLOAT16, FLOAT16
from narrowcast.transforms.precision.engines import engine_named

_ONLY_SIMULATED = ("weights", "operands", "accumulate", "saturate")


@command()
def verify(
    settings: Settings,
    judging: Judging,
    inputs: options.Inputs = None,
    fmt: options.FormatName = None,
    engine: options.Engine = None,
    observed: options.ObservedPaths = None,
    as_json: options.AsJson = False,
    html: options.Page = None,
) -> None:
    """Run a model in a narrow format and in float32, judge the difference, and find its causes.

    Without --format or --weights, the model is judged as it is: against --reference, or its
    widened self. The exit status is 1 for a failure, and for --observed values that are not
    explained or that miss the tolerance.
    """
    is_as_it_is = fmt is None and settings.weights is None
    narrowing = None if is_as_it_is else narrowing_of(fmt, **settings.narrowing)
    if observed and not inputs:
        raise ArgumentError("expected --inputs, for which those of --observed are the outputs")
    engine_named(engine)  # A misspelt name is reported before any download.
    keywords = judging.keywords(settings)
    keywords["engine"] = engine
    model, reference = settings.load(), keywords["reference"]
    if html is not None:
        judging.check_destination(
            html, settings, model, reference, [*(inputs or ()), *(observed or ())]
        )
    with progress_shown(in_one_line=True) as progress:
        samples = read_samples(inputs, reference or model)
        keywords["observed"] = read_observed(observed, model) if observed else None
        report = nc.verify(model, samples, fmt, progress=progress, **keywords, **settings.narrowing)
    given: dict[str, Any] = {"inputs": inputs or ["SAMPLES"]}
    given["format"] = short_name(report) if is_as_it_is else fmt
    given |= asdict(replace(judging, scheduler=None)) | {"engine": engine} | settings.narrowing
    words = _next_command(advice(report, narrowing, True, True), report, settings.source, given)
    notes = report.notes if inputs else [WEAK_VERDICT, *report.notes]
    report = replace(report, notes=notes, next_step=shlex.join(words))
    if html is not None:
        write_page(report, html, settings.source)
    print(json.dumps(report.to_json(), allow_nan=False) if as_json else report)
    raise typer.Exit(0 if report.passed and not report.is_contradicted else 1)


def _next_command(
    step: Advice | None, report: Report, source: str, given: dict[str, Any]
) -> list[str]:
    """This command again, with what the step changes. `given` has its options."""
    if step is None:
        return []
    verb = "verify"
    if step == "compare":
        given["reference"] = "ORIGINAL.onnx"
    elif step == "compress":
        given = {name: x for name, x in given.items() if name not in _ONLY_SIMULATED}
        given["format"] = short_name(report) if report.fmt in (FLOAT16, BFLOAT16) else None
        verb, given["output"] = "compress", f"{Path(source).stem}.small.onnx"
    elif step == "keep":
        given["keep"] = [*given["keep"], *report.keep]
    else:
        if step == "convert the reference":
            source, given["reference"] = given["reference"], None
        given["format"] = "bf16" if report.fmt == BFLOAT16 else "f16"
        verb, given["output"] = "convert", f"{Path(source).stem}.{given['format']}.onnx"
    words = ["narrowcast", verb, source]
    for name, values in given.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words
