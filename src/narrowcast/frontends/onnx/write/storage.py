"""Where the tensors of a written model go: to a temporary file that has no name, piece by piece.

The model then maps that file, as a loaded model maps its weights. So writing holds only one piece
in memory, and a tensor may be larger than a protocol buffer.
"""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from narrowcast.errors import FileError
from narrowcast.frontends.onnx.read.external import ExternalData
from narrowcast.frontends.onnx.read.setting_aside import SMALLEST_SET_ASIDE, mapped, set_aside
from narrowcast.frontends.onnx.read.source_graph import SourceGraph
from narrowcast.frontends.onnx.write.weights import Elements, pieces, tensor_of

Recoding = Callable[[Elements], Elements]
"""Works element by element, so it can be applied to each piece of a tensor."""


class StoredTensor(NamedTuple):
    tensor: TensorProto
    contents: object
    """Equal for tensors of the same type, shape and bits."""


class Storage:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._known: dict[object, TensorProto] = {}

    def store(self, values: Elements, convert: Recoding = np.asarray) -> StoredTensor:
        """A tensor with no name that has `convert(values)`. Equal ones share their bytes."""
        empty = convert(np.empty(0, values.dtype))
        start, digest = self._file.tell(), hashlib.sha256()

        def encoded() -> Iterator[bytes]:
            for piece in pieces(values):
                digest.update(data := tensor_of(convert(piece)).raw_data)
                yield data

        if math.prod(values.shape) * empty.itemsize < SMALLEST_SET_ASIDE:
            tensor = TensorProto(raw_data=b"".join(encoded()))
        else:
            tensor = set_aside(encoded(), self._file)
        tensor.data_type = tensor_of(empty).data_type
        tensor.dims.extend(values.shape)
        contents = (tensor.data_type, values.shape, digest.digest())
        if self._known.setdefault(contents, tensor) is not tensor:
            self._file.truncate(self._file.seek(start))
        return StoredTensor(self._known[contents], contents)

    def source(self, model: ModelProto) -> SourceGraph:
        """A model whose tensors are all from `store`."""
        external = ExternalData(Path())
        external.set_aside = mapped(self._file)
        return SourceGraph(model, external)


@contextmanager
def temporary_storage() -> Iterator[Storage]:
    try:
        with tempfile.TemporaryFile() as file:
            yield Storage(file)
    except OSError as error:
        raise FileError(
            f"cannot keep the model's weights in a temporary file: {error}. "
            "Set TMPDIR to a folder that has room for them"
        ) from None
