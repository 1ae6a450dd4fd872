"""`narrowcast compress`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.analysis.compress import bytes_in, wanted_formats
from narrowcast.analysis.report.page import write_page
from narrowcast.cli import options
from narrowcast.cli.samples import read_samples
from narrowcast.cli.settings import Judging, Settings, command, listed
from narrowcast.cli.terminal import progress_shown, say
from narrowcast.errors import ArgumentError, ToleranceError
from narrowcast.support.text import megabytes, printable


@command(without=("weights", "operands", "accumulate", "saturate"))
def compress(
    settings: Settings,
    judging: Judging,
    inputs: options.Inputs,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="The compressed model.")
    ],
    size: Annotated[
        str | None, typer.Option(metavar="BYTES", help="The largest file, such as 100MB.")
    ] = None,
    weights: Annotated[
        str, typer.Option(metavar="F,F,...", help="The formats to choose among, for each weight.")
    ] = "int4,int8",
    fmt: Annotated[
        str | None, typer.Option("--format", metavar="F", help="f16 or bf16, for the activations.")
    ] = None,
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="onnxruntime-cpu, which is the default; -cuda; or tensorrt."
        ),
    ] = None,
    as_json: options.AsJson = False,
    html: options.Page = None,
) -> None:
    """Write the smallest model within a tolerance, or the best within a size."""
    limit, formats = bytes_in(size), listed(weights)
    wanted_formats(formats)  # A misspelt name is reported before any download.
    keywords = judging.keywords(settings)
    model, reference = settings.load(), keywords["reference"]
    written = [output, Path(f"{output.resolve()}.data")]
    if html and html.resolve() in map(Path.resolve, written):
        raise ArgumentError(f"expected a file of its own for the page; got the model's, {html}")
    for path in filter(None, [*written, html]):
        judging.check_destination(path, settings, model, reference, inputs)
    try:
        with progress_shown() as progress:
            compression = nc.compress(
                model,
                read_samples(inputs, reference or model),
                size=limit,
                weights=formats,
                fmt=fmt,
                engine=engine,
                keep=settings.keep or (),
                progress=progress,
                **keywords,
            )
    except ToleranceError as error:
        if as_json:
            print(json.dumps({"passed": False, "message": str(error), "output": None}))
        say(f"nothing written: {error}")
        raise typer.Exit(1) from None
    compression.model.save(output)
    if html:
        write_page(compression, html, settings.source)
    if as_json:
        print(json.dumps(compression.to_json() | {"output": str(output)}, allow_nan=False))
    else:
        print(compression, printable(f"wrote {output}, {megabytes(compression.size)}"), sep="\n")
