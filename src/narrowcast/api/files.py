"""Writing a file so that it is either whole or untouched."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from narrowcast.errors import FileError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has ended without an error."""
    destination = Path(path).resolve()
    if destination.exists() and not destination.is_file():
        raise FileError(f"cannot write {path}: expected a regular file or a new name")
    try:
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".narrowcast") as folder:
            partial = Path(folder, destination.name)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(destination)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None
