"""Find and read a model: on disk, or on the Hugging Face Hub."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from narrowcast.errors import ArgumentError, FileError, MissingFileError, ModelError


def read_model(source: str | os.PathLike[str]) -> onnx.ModelProto:
    location = os.fspath(source)
    path = _download(location) if location.startswith("hf://") else Path(location)
    try:
        return onnx.load(path, format="protobuf")
    except FileNotFoundError:
        raise MissingFileError(f"cannot read the model {location}: no such file") from None
    except OSError as error:
        raise FileError(f"cannot read the model {location}: {error.strerror}") from None
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(f"{location} is damaged, or is not an ONNX model: {error}") from None


def _download(address: str) -> Path:
    import huggingface_hub  # Slow to import, and only needed here.

    parts = address.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ArgumentError(f"expected hf://owner/repository/path; got {address}")
    owner, repository, file = parts
    try:
        return Path(huggingface_hub.hf_hub_download(f"{owner}/{repository}", file))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise FileError(f"cannot download {address}: {reason}") from None
