"""`narrowcast run`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import narrowcast as nc
from narrowcast.cli import options
from narrowcast.cli.destinations import check_destination
from narrowcast.cli.samples import one_sample
from narrowcast.cli.settings import Settings, command
from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT16, wide
from narrowcast.support.files import replacing
from narrowcast.support.text import printable


@command()
def run(
    settings: Settings,
    inputs: options.Inputs,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .npz or .safetensors file.")
    ],
    fmt: options.FormatName = None,
) -> None:
    """Run a model on one sample, in a narrow format or as it is, and save its outputs."""
    model = settings.in_format(settings.load(), fmt)
    check_destination(output, settings.source, model, inputs)
    save = {".npz": _save_npz, ".safetensors": nc.save}.get(output.suffix.lower())
    if save is None:
        raise ArgumentError(f"expected an output that ends in .npz or .safetensors; got {output}")
    results = model(one_sample(inputs, model))
    save(output, results)
    for name, result in results.items():
        print(printable(f"{name}: {result.dtype}{list(result.shape)}"))


def _save_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """np.savez takes names as keywords, so it cannot save an output called "file"."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            held = array.dtype if array.dtype == FLOAT16 else wide(array.dtype)  # NumPy has these.
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(nc.asarray(array, held, device="cpu")))
