"""`narrowcast convert`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import narrowcast as nc
from narrowcast.analysis.report.conversion import diagnosis_text
from narrowcast.analysis.report.report import Report
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.cli import options
from narrowcast.cli.samples import read_samples
from narrowcast.cli.settings import Judging, Settings, command
from narrowcast.cli.terminal import progress_shown, say
from narrowcast.errors import ToleranceError
from narrowcast.frontends.onnx.model import Model
from narrowcast.support.text import printable
from narrowcast.transforms.precision.engines import engine_named


@command(without=("weights",))
def convert(
    settings: Settings,
    judging: Judging,
    inputs: options.Inputs,
    fmt: Annotated[str, typer.Option("--format", metavar="F", help="f16 or bf16.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="The converted model.")
    ],
    engine: options.Engine = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model in f16 or bf16, keeping wide only what the tolerance needs."""
    from narrowcast.frontends.onnx.write.legality import check_writable  # onnx is slow to import.

    # Before any download.
    check_writable(narrowing_of(fmt, **settings.narrowing), engine_named(engine))
    keywords = judging.keywords(settings)
    model, reference = settings.load(), keywords["reference"]
    for path in (output, Path(f"{output.resolve()}.data")):
        judging.check_destination(path, settings, model, reference, inputs)
    diagnoses: list[Report] = []

    def diagnosed(diagnosis: Report) -> None:
        diagnoses.append(diagnosis)
        if not as_json:
            print(diagnosis_text(diagnosis), flush=True)

    try:
        with progress_shown() as progress:
            conversion = nc.convert(
                model,
                read_samples(inputs, reference or model),
                fmt,
                engine=engine,
                progress=progress,
                diagnosed=diagnosed,
                **keywords,
                **settings.narrowing,
            )
    except ToleranceError as error:
        if as_json:
            refusal = {"passed": False, "message": str(error), "output": None}
            print(json.dumps(diagnoses[0].to_json() | refusal, allow_nan=False))
        say(f"nothing written: {error}")
        raise typer.Exit(1) from None
    size = _saved(conversion.model, output)
    if as_json:
        written = {"output": str(output), "size": size}
        print(json.dumps(conversion.to_json() | written, allow_nan=False))
    else:
        print(conversion.repair_text(), printable(f"wrote {output}, {decimal(size)}"), sep="\n")


def _saved(model: Model, output: Path) -> int:
    """Gives the bytes that were written. A file of data that was there before is another's."""
    paths = [output.resolve(), Path(f"{output.resolve()}.data")]
    earlier = {path.stat().st_ino for path in paths[1:] if path.exists()}
    model.save(output)
    return sum(
        x.st_size
        for x in (path.stat() for path in paths if path.exists())
        if x.st_ino not in earlier
    )
