"""`narrowcast sweep`."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

import narrowcast as nc
from narrowcast.analysis.sweep import SweepReport, label
from narrowcast.cli import options
from narrowcast.cli.samples import WEAK_VERDICT, read_samples
from narrowcast.cli.settings import Judging, Settings, command, listed
from narrowcast.cli.terminal import progress_shown
from narrowcast.support.text import counted, described, printable


@command()
def sweep(
    settings: Settings,
    judging: Judging,
    formats: Annotated[
        str | None,
        typer.Option(metavar="F,F,...", help="A block format means float32 with such operands."),
    ] = None,
    inputs: options.Inputs = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model in each of several formats: the error, the verdict and the weights' size.

    Here --operands, --weights and --accumulate may be lists too, and every combination is tried.
    """
    keywords = judging.keywords(settings)
    model = settings.load()
    lists = {x: listed(getattr(settings, x)) for x in ("operands", "weights", "accumulate")}
    narrowing: dict[str, Any] = settings.narrowing | lists
    with progress_shown() as progress:
        samples = read_samples(inputs, keywords["reference"] or model)
        reports = nc.sweep(
            model, samples, listed(formats), progress=progress, **keywords, **narrowing
        )
    labelled = {label(key): report for key, report in reports.items()}
    notes = [] if inputs else [WEAK_VERDICT]
    if weights := next(iter(reports.values())).unjudged_weights:
        notes += [
            f"the model's {weights} weights were not judged; pass its original with --reference"
        ]
    if as_json:
        rows = {name: report.to_json() for name, report in labelled.items()}
        print(json.dumps({"formats": rows, "notes": notes}, allow_nan=False))
        return
    Console().print(_table(labelled))
    for note in notes:
        print(f"note: {note}")


def _table(reports: dict[str, SweepReport]) -> Table:
    table = Table("format", "verdict", box=None, pad_edge=False)
    for heading in ("error", "tolerance", "weights", "of wide"):
        table.add_column(heading, justify="right")
    for name, report in reports.items():
        table.add_row(
            Text(printable(name)),
            ("PASS" if report.passed else "FAIL")
            + (f", {counted(len(report.risks), 'risk')}" if report.risks else ""),
            described(report.error, report.failure).removeprefix("error "),
            f"{report.tolerance:g}",
            decimal(report.weight_bytes),
            f"{report.weight_bytes / report.wide_weight_bytes:.0%}"
            if report.wide_weight_bytes
            else "",
        )
    return table
