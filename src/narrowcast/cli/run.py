"""`narrowcast run`."""

import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import narrowcast as nc
from narrowcast.analysis.report import printable
from narrowcast.api.files import replacing
from narrowcast.cli import options
from narrowcast.cli.samples import one_sample
from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT16, Format


def run(
    source: options.ModelSource,
    inputs: Annotated[Path, typer.Option(metavar="FILE", help="One sample, as .npz or .json.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="The results.")],
    fmt: options.FormatName = None,
    keep: options.Keep = None,
    operands: options.Operands = None,
    accumulate: options.Accumulate = None,
    saturate: options.Saturate = False,
    math_mode: options.MathMode = "default",
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Run a model, in a narrow format or as it is, and save its outputs."""
    for path in (inputs, Path(source)):
        if output.exists() and path.exists() and output.samefile(path):
            raise ArgumentError(f"expected a new file for the outputs; {output} is an input")
    model = options.load_model(source, device, threads)
    model = options.in_format(model, fmt, keep, accumulate, saturate, operands)
    with nc.math_mode(math_mode):
        results = model(one_sample(inputs, model))
    # np.savez takes names as keywords, so it cannot save an output called "file".
    with replacing(output) as file, zipfile.ZipFile(file, "w") as archive:
        for name, result in results.items():
            numpy_lacks_it = isinstance(result.dtype, Format) and result.dtype != FLOAT16
            values = result.astype(result.dtype.wide) if numpy_lacks_it else result
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(values))
    for name, result in results.items():
        print(printable(f"{name}: {result.dtype}{list(result.shape)}"))
