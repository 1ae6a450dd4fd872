"""`narrowcast sweep`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

import narrowcast as nc
from narrowcast.analysis.report import printable
from narrowcast.analysis.sweep import SweepReport, label
from narrowcast.cli import options
from narrowcast.cli.samples import WEAK_VERDICT, random_sample, read_samples


def sweep(
    source: options.ModelSource,
    formats: Annotated[
        str,
        typer.Option(metavar="F,F,...", help="A block format means float32 with such operands."),
    ],
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Samples, as .npz or .json. Repeatable."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="T", help="By default, each format's own.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    keep: options.Keep = None,
    operands: Annotated[
        str, typer.Option(metavar="F,F,...", help="8-bit or block formats for products' operands.")
    ] = "",
    accumulate: options.Accumulate = None,
    saturate: options.Saturate = False,
    math_mode: options.MathMode = "default",
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Run a model in each of several formats: the error, the verdict and the weights' size."""
    model = options.load_model(source, device, threads)
    samples = (sample for path in inputs or () for sample in read_samples(path, model))
    with nc.math_mode(math_mode):
        reports = nc.sweep(
            model,
            samples if inputs else random_sample(model),
            _names(formats),
            tolerance=tolerance,
            keep=keep or (),
            operands=_names(operands),
            accumulate=accumulate,
            saturate=saturate,
            progress=options.progress,
        )
    labelled, notes = (
        {label(key): x for key, x in reports.items()},
        [] if inputs else [WEAK_VERDICT],
    )
    if as_json:
        rows = {name: report.to_json() for name, report in labelled.items()}
        print(json.dumps({"formats": rows, "notes": notes}, allow_nan=False))
        return
    Console().print(_table(labelled))
    for note in notes:
        print(f"note: {note}")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _table(reports: dict[str, SweepReport]) -> Table:
    table = Table("format", "verdict", box=None, pad_edge=False)
    for heading in ("error", "tolerance", "weights", "of wide"):
        table.add_column(heading, justify="right")
    for name, report in reports.items():
        table.add_row(
            Text(printable(name)),
            "PASS" if report.passed else "FAIL",
            "Inf or NaN" if report.error is None else f"{report.error:.3g}",
            f"{report.tolerance:g}",
            decimal(report.weight_bytes),
            f"{report.weight_bytes / report.wide_weight_bytes:.0%}"
            if report.wide_weight_bytes
            else "",
        )
    return table
