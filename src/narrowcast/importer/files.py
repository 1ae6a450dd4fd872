"""Find and read a model: in memory, on disk, or on the Hugging Face Hub."""

import copy
import os
import posixpath
from contextlib import suppress
from pathlib import Path
from typing import IO

import onnx
from google.protobuf.message import DecodeError

from narrowcast.errors import ArgumentError, FileError, MissingFileError, ModelError
from narrowcast.formats import Data
from narrowcast.importer.external import ExternalData
from narrowcast.importer.setting_aside import move_aside, read_setting_aside
from narrowcast.importer.tensors import every_tensor


def copy_model(model: onnx.ModelProto) -> tuple[onnx.ModelProto, ExternalData]:
    """What `read_model` gives for a file, for a model that is in memory."""
    external = ExternalData(None)
    model, external.set_aside = _lightened(copy.deepcopy(model))
    return model, external


def read_model(source: str | os.PathLike[str]) -> tuple[onnx.ModelProto, ExternalData]:
    """The model without its large tensors or its external data, and the place to find those."""
    location = os.fspath(source)
    if location.startswith("hf://"):
        path, folder = _download(location), posixpath.dirname(location)
        external = ExternalData(path.parent, lambda file: _download(f"{folder}/{file}", path))
    else:
        path = Path(location)
        external = ExternalData(path.parent)
    try:
        with path.open("rb") as file:
            model, external.set_aside = _read(file)
        return model, external
    except FileNotFoundError:
        raise MissingFileError(f"cannot read the model {location}: no such file") from None
    except OSError as error:
        raise FileError(f"cannot read the model {location}: {error.strerror}") from None
    except (DecodeError, ValueError, RecursionError) as error:
        raise ModelError(f"{location} is damaged, or is not an ONNX model: {error}") from None


def _read(file: IO[bytes]) -> tuple[onnx.ModelProto, Data | None]:
    """From a pipe, or with no room for a temporary file, the weights have to stay in memory."""
    if file.seekable():
        with suppress(OSError):
            return read_setting_aside(file, os.fstat(file.fileno()).st_size)
        file.seek(0)
    return _lightened(onnx.ModelProto.FromString(file.read()))


def _lightened(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Data | None]:
    aside = move_aside(every_tensor(model))
    return copy.deepcopy(model), aside  # A message holds on to the memory of a cleared field.


def _download(address: str, beside: Path | None = None) -> Path:
    """`beside` is a file that was downloaded before, and whose revision this one must have."""
    import huggingface_hub  # Slow to import, and only needed here.

    parts = posixpath.normpath(address.removeprefix("hf://")).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ArgumentError(f"expected hf://owner/repository/path; got {address}")
    owner, repository, file = parts
    folders = beside.parents if beside else ()
    revision = next((each.name for each in folders if each.parent.name == "snapshots"), None)
    try:
        name = f"{owner}/{repository}"
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise FileError(f"cannot download {address}: {reason}") from None
