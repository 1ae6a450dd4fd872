"""Find and read a model: on disk, or on the Hugging Face Hub."""

import os
import posixpath
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from narrowcast.errors import ArgumentError, FileError, MissingFileError, ModelError
from narrowcast.importer.external import ExternalData


def read_model(source: str | os.PathLike[str]) -> tuple[onnx.ModelProto, ExternalData]:
    """The model without its external data, and the place to find that."""
    location = os.fspath(source)
    if location.startswith("hf://"):
        path, folder = _download(location), posixpath.dirname(location)
        external = ExternalData(path.parent, lambda file: _download(f"{folder}/{file}", path))
    else:
        path = Path(location)
        external = ExternalData(path.parent)
    try:
        return onnx.load(path, format="protobuf", load_external_data=False), external
    except FileNotFoundError:
        raise MissingFileError(f"cannot read the model {location}: no such file") from None
    except OSError as error:
        raise FileError(f"cannot read the model {location}: {error.strerror}") from None
    except (DecodeError, ValueError) as error:
        raise ModelError(f"{location} is damaged, or is not an ONNX model: {error}") from None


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
