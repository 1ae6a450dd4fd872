"""`narrowcast verify`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli import options
from narrowcast.cli.samples import random_sample, read_samples
from narrowcast.errors import ArgumentError

_WEAK_VERDICT = "the inputs were random, so this verdict is weak; pass real ones with --inputs"


def verify(
    source: options.ModelSource,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Samples, as .npz or .json. Repeatable."),
    ] = None,
    fmt: options.FormatName = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="T", help="The largest error that passes.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    keep: options.Keep = None,
    accumulate: options.Accumulate = None,
    saturate: options.Saturate = False,
    math_mode: options.MathMode = "default",
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Run a model in a narrow format and as it is, and judge the difference."""
    if fmt is None:
        raise ArgumentError("expected the format to verify in, such as --format bf16; got none")
    nc.finfo(fmt)  # A misspelt name is reported before any download.
    model = options.load_model(source, device, threads)
    samples = (sample for path in inputs or () for sample in read_samples(path, model))
    options.progress("compiling and running")
    with nc.math_mode(math_mode):
        report = nc.verify(
            model,
            samples if inputs else random_sample(model),
            fmt,
            tolerance=tolerance,
            keep=keep or (),
            accumulate=accumulate,
            saturate=saturate,
        )
    if not inputs:
        report = replace(report, notes=[_WEAK_VERDICT, *report.notes])
    print(json.dumps(report.to_json(), allow_nan=False) if as_json else report)
    raise typer.Exit(0 if report.passed else 1)
