"""`narrowcast convert`."""

import json
import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.analysis.conversion import diagnosis_text
from narrowcast.analysis.convert import convert_narrowing, writable_narrowing
from narrowcast.analysis.report import Report, printable
from narrowcast.cli import options
from narrowcast.cli.samples import read_samples
from narrowcast.errors import ArgumentError, FileError, ToleranceError


def convert(
    source: options.ModelSource,
    inputs: Annotated[
        list[Path], typer.Option(metavar="FILE", help="Samples, as .npz or .json. Repeatable.")
    ],
    fmt: Annotated[str, typer.Option("--format", metavar="F", help="f16 or bf16.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="The converted model.")
    ],
    tolerance: Annotated[
        float | None, typer.Option(metavar="T", help="The largest error that passes.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    keep: options.Keep = None,
    operands: options.Operands = None,
    accumulate: options.Accumulate = None,
    saturate: options.Saturate = False,
    math_mode: options.MathMode = "default",
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Write a model in f16 or bf16, keeping wide only what the tolerance needs."""
    narrowing = writable_narrowing(fmt, keep or (), operands, accumulate, saturate)
    _check_destination(output, [Path(source), *inputs])
    model = options.load_model(source, device, threads)
    _check_destination(output, model.source.external.paths if model.source.external else [])
    samples = chain.from_iterable([read_samples(path, model) for path in inputs])
    diagnoses: list[Report] = []

    def diagnosed(diagnosis: Report) -> None:
        diagnoses.append(diagnosis)
        if not as_json:
            print(diagnosis_text(diagnosis), flush=True)

    try:
        with nc.math_mode(math_mode):
            conversion = convert_narrowing(
                model,
                samples,
                narrowing,
                tolerance=tolerance,
                progress=options.progress,
                diagnosed=diagnosed,
            )
    except ToleranceError as error:
        if as_json:
            refusal = {"passed": False, "message": str(error), "output": None}
            print(json.dumps(diagnoses[0].to_json() | refusal, allow_nan=False))
        print(printable(f"nothing written: {error}"), file=sys.stderr)
        raise typer.Exit(1) from None
    del model  # Serialising takes two more copies of the new weights; the old ones make room.
    options.progress(f"writing {output}")
    conversion.model.save(output)
    if as_json:
        print(json.dumps(conversion.to_json() | {"output": str(output)}, allow_nan=False))
    else:
        print(conversion.repair_text(), printable(f"wrote {output}"), sep="\n")


def _check_destination(output: Path, read: Sequence[Path]) -> None:
    """Fail now rather than after the search. Large tensors may go to a second file."""
    try:
        destination = output.resolve()
        if destination.is_dir() or not destination.parent.is_dir():
            raise ArgumentError(f"expected a file in an existing folder to write; got {output}")
        for written in (destination, Path(f"{destination}.data")):
            if written.exists() and any(path.exists() and written.samefile(path) for path in read):
                raise ArgumentError(f"expected a new file for the model; {written} is an input")
    except OSError as error:
        raise FileError(f"cannot write {output}: {error.strerror}") from None
