"""`narrowcast verify`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

import narrowcast as nc
from narrowcast.analysis.page import write_page
from narrowcast.cli import options
from narrowcast.cli.samples import WEAK_VERDICT, random_sample, read_samples
from narrowcast.errors import ArgumentError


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
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the report as a web page.")
    ] = None,
    keep: options.Keep = None,
    operands: options.Operands = None,
    accumulate: options.Accumulate = None,
    saturate: options.Saturate = False,
    math_mode: options.MathMode = "default",
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Run a model in a narrow format and as it is, judge the difference, and find its causes.

    Without --format, the model is narrow already, and is compared with its widened self.
    """
    if fmt is not None:
        nc.finfo(fmt)  # A misspelt name is reported before any download.
    model = options.load_model(source, device, threads)
    if html is not None:
        external = model.source.external
        _check_destination(
            html, [Path(source), *(inputs or ()), *(external.paths if external else ())]
        )
    samples = (sample for path in inputs or () for sample in read_samples(path, model))
    with nc.math_mode(math_mode), _status_line() as progress:
        report = nc.verify(
            model,
            samples if inputs else random_sample(model),
            fmt,
            tolerance=tolerance,
            keep=keep or (),
            operands=operands,
            accumulate=accumulate,
            saturate=saturate,
            progress=progress,
        )
    if not inputs:
        report = replace(report, notes=[WEAK_VERDICT, *report.notes])
    if html is not None:
        write_page(report, html, source)
    print(json.dumps(report.to_json(), allow_nan=False) if as_json else report)
    raise typer.Exit(0 if report.passed else 1)


def _check_destination(page: Path, inputs: list[Path]) -> None:
    if page.exists() and any(path.exists() and page.samefile(path) for path in inputs):
        raise ArgumentError(f"expected a new file for the page; {page} is an input")
    if not page.resolve().parent.is_dir():
        raise ArgumentError(f"expected a folder that exists for the page; got {page.parent}")


@contextmanager
def _status_line() -> Iterator[Callable[[str], None] | None]:
    """One line on a terminal that is rewritten at each step, and nothing in a log."""
    if not sys.stderr.isatty():
        yield None
        return
    with Console(stderr=True).status("compiling") as status:
        yield lambda message: status.update(Text(message))
