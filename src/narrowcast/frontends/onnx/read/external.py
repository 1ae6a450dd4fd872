"""Tensors that a model keeps in other files, which are mapped into memory rather than read.

The model names those files, and may come from anyone, so nothing outside its folder is opened.
"""

import errno
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
from onnx import TensorProto

from narrowcast.errors import FileError, MissingFileError, ModelError
from narrowcast.formats import Data
from narrowcast.frontends.onnx.read.hub import blob_stores
from narrowcast.frontends.onnx.read.setting_aside import place_aside


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


class ExternalData:
    def __init__(
        self,
        folder: Path | None,
        download: Callable[[str], object] | None = None,
        real_folder: Path | None = None,
    ) -> None:
        """`download` fetches a file into `folder`, given its path from there.

        A model that came from memory has no folder. One whose file is a link has a second.
        """
        self._folders = [each.absolute() for each in (folder, real_folder) if each]
        self._download = download
        self._files: dict[str, Data] = {}
        self.paths: list[Path] = []
        """The files that have been mapped, with links resolved."""
        self.set_aside: Data | None = None
        """The large tensors of the model's own file. See `setting_aside`."""

    def __getstate__(self) -> dict[str, object]:
        """A copy holds the contents of the files that have been mapped."""
        return vars(self) | {"_download": None}

    def contents_aside(self, tensor: TensorProto) -> Data | None:
        """The bytes that a tensor had in the model's own file, if they were set aside."""
        if self.set_aside is None or not (place := place_aside(tensor)):
            return None
        return self.set_aside[place]

    def take_back(self, tensor: TensorProto) -> Data | None:
        """The same, and the tensor forgets where they were."""
        if (contents := self.contents_aside(tensor)) is not None:
            del tensor.external_data[-1]
        return contents

    def contents(self, tensor: TensorProto, size: int) -> Data:
        """The `size` bytes of a tensor."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        if location not in self._files:
            self._files[location] = self._map(location, tensor.name)
        file = self._files[location]
        try:
            offset, length = int(fields.get("offset") or 0), int(fields.get("length") or size)
        except ValueError:
            raise ModelError(f"tensor {tensor.name!r} has no valid place: {fields}") from None
        if length != size or not 0 <= offset <= file.size - size:
            raise ModelError(
                f"tensor {tensor.name!r}: expected {size} bytes; got {length} from offset "
                f"{offset} of {location}, which has {file.size}"
            )
        return file[offset : offset + size]

    def _map(self, location: str, name: str) -> Data:
        if not self._folders:
            raise ModelError(f"tensor {name!r} has external data; load the model by its path")
        refusal = FileError(
            f"tensor {name!r}: expected its data to be in the model's folder; got {location!r}"
        )
        if not _is_plain(location):
            raise refusal
        if self._download:
            self._download(location)
        places = [folder / location for folder in self._folders]
        path = Path(os.path.realpath(next(filter(os.path.lexists, places), places[0])))
        folders = [folder.resolve() for folder in self._folders]
        if not any(map(path.is_relative_to, (*folders, *blob_stores(folders[0])))):
            raise refusal
        self.paths.append(path)
        try:
            size = path.stat().st_size
            if not path.is_file():  # Opening a pipe would wait for ever.
                raise OSError(errno.EINVAL, "it is not a regular file")
            return np.asarray(np.memmap(path, np.uint8, "r")) if size else np.empty(0, np.uint8)
        except FileNotFoundError:
            raise MissingFileError(f"cannot read the model's data {path}: no such file") from None
        except OSError as error:
            raise FileError(f"cannot read the model's data {path}: {error.strerror}") from None


def _is_plain(location: str) -> bool:
    """Whether a path is relative and only goes down, on whichever system it is read."""
    if not (isinstance(location, str) and location and location.isprintable()):
        return False
    readings = (PurePosixPath(location), PureWindowsPath(location))
    return not any(path.anchor or ".." in path.parts for path in readings)
