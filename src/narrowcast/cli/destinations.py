"""Refuse a file to write before the work rather than after it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from narrowcast.cli.input_folders import files_under
from narrowcast.errors import ArgumentError, FileError
from narrowcast.frontends.onnx.model import Model


def check_destination(
    output: Path, source: str, model: Model, inputs: Iterable[Path] | None
) -> None:
    """It must be a file in a folder that exists, and none that the command reads."""
    try:
        if output.is_dir() or not output.resolve().parent.is_dir():
            raise ArgumentError(f"expected a file in an existing folder to write; got {output}")
        read = _files_read(source, model, inputs or ())
        if output.exists() and any(path.exists() and output.samefile(path) for path in read):
            raise ArgumentError(f"expected a new file to write; {output} is an input")
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {output}: {error.strerror}") from None


def _files_read(source: str, model: Model, inputs: Iterable[Path]) -> Iterator[Path]:
    yield Path(source)
    yield from model.source.external.paths if model.source.external else ()
    for path in inputs:
        for files in files_under(path) if path.is_dir() else [[path]]:
            yield from files
