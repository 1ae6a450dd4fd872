"""`save` and `load`. Only a call of one of them imports safetensors."""

import os
from collections.abc import Mapping
from typing import Any

from narrowcast.errors import OperandTypeError
from narrowcast.support.files import PathLike


def save(path: PathLike, arrays: Mapping[str, Any]) -> None:
    """Write arrays and `BlockArray`s, by name, to a safetensors file.

    The file appears whole or not at all. A type that safetensors has is stored as that type, so
    that PyTorch and JAX read it; any other as integers, which the file's metadata explains.
    """
    from narrowcast.api.interop.checkpoints import write_arrays

    write_arrays(_checked(path), arrays)


def load(path: PathLike) -> dict[str, Any]:
    """The arrays in a safetensors file, each in the format that it had. None refers to the file."""
    from narrowcast.api.interop.checkpoints import open_arrays

    with open_arrays(_checked(path)) as readers:
        return {name: read() for name, read in readers.items()}


def _checked(path: PathLike) -> PathLike:
    if not isinstance(path, str | os.PathLike):
        raise OperandTypeError(f"expected a path first; got {type(path).__name__}")
    return path
