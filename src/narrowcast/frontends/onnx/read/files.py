"""Find and read a model: in memory, on disk, or on the Hugging Face Hub."""

import copy
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

import onnx
from google.protobuf.message import DecodeError

from narrowcast.errors import FileError, MissingFileError, ModelError
from narrowcast.formats import Data
from narrowcast.frontends.onnx.read.external import ExternalData
from narrowcast.frontends.onnx.read.hub import HubFile
from narrowcast.frontends.onnx.read.setting_aside import move_aside, read_setting_aside
from narrowcast.frontends.onnx.read.tensors import every_tensor, store_raw, weight_bytes
from narrowcast.frontends.onnx.read.wire import LARGEST_FILE


def copy_model(model: onnx.ModelProto) -> tuple[onnx.ModelProto, ExternalData]:
    """What `read_model` gives for a file, for a model that is in memory."""
    model, external = copy.deepcopy(model), ExternalData(None)
    if weight_bytes(model) > LARGEST_FILE:  # Only bytes can be set aside, and these have to be.
        for tensor in every_tensor(model):
            store_raw(tensor)
    model, external.set_aside = _lightened(model)
    return model, external


def read_model(source: str | os.PathLike[str]) -> tuple[onnx.ModelProto, ExternalData]:
    """The model without its large tensors or its external data, and the place to find those."""
    location = os.fspath(source)
    if location.startswith("hf://"):
        remote = HubFile.at(location)
        path = remote.download()
        external = ExternalData(path.parent, lambda file: remote.beside(path, file).download())
    else:
        path = Path(location)
        external = ExternalData(path.parent, real_folder=Path(os.path.realpath(path)).parent)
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
