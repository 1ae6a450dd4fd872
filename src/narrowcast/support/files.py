"""Writing a file so that it is either whole or untouched, and reading one with clear errors."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from narrowcast.errors import Error, FileError, MissingFileError

PathLike = str | os.PathLike[str]


@contextmanager
def staging(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """The file that `path` leads to, and a folder beside it that lasts as long as the block."""
    try:
        destination = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".narrowcast") as folder:
            yield destination, Path(folder)
    except Error:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def preparing(partial: Path, destination: Path) -> Iterator[None]:
    """The block writes `partial`. It is then on the disk, and fit to be renamed `destination`."""
    if destination.exists() and not destination.is_file():
        raise OSError(f"expected {destination.name} to be a regular file or a new name")
    partial.touch()
    # A private file stays private, and a new one gets the usual mode whoever writes it.
    mode = stat.S_IMODE((destination if destination.exists() else partial).stat().st_mode)
    yield
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.chmod(mode)


@contextmanager
def replacing_path(path: PathLike) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` if the block ends without an error."""
    with staging(path) as (destination, folder):
        with preparing(partial := folder / destination.name, destination):
            yield partial
        partial.replace(destination)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """The same, as an open file."""
    with replacing_path(path) as partial, partial.open("wb") as file:
        yield file


@contextmanager
def reading(path: PathLike, *damage: type[Exception]) -> Iterator[BinaryIO]:
    """The open file. A `ValueError` in the block, or one of `damage`, is blamed on its contents."""
    blamed: tuple[type[Exception], ...] = (ValueError, RecursionError, *damage)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
            raise OSError("expected a regular file")
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise MissingFileError(f"cannot read {path}: no such file") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    except blamed as error:
        raise FileError(f"cannot read {path}: {error}") from None
