"""Write an ONNX model: as one file, or with its large tensors in a second one beside it.

Weights go from where they lie to the file a piece at a time, and never through a protocol buffer.
Invariant: at every moment, the path holds the old model or the new one, with its own weights.
"""

import copy
import io
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto

from narrowcast.formats import Data
from narrowcast.frontends.onnx.read.external import ExternalData, is_external
from narrowcast.frontends.onnx.read.tensors import byte_count, every_tensor, weight_bytes
from narrowcast.frontends.onnx.read.wire import LARGEST_FILE, fields
from narrowcast.support.files import PathLike, preparing, replacing, staging
from narrowcast.support.memory import release_pages

SMALLEST_EXTERNAL = 1024
"""Shape inference in other tools reads small tensors, and only from the model's own file."""

ALIGNMENT = 64
_WRITTEN_AT_A_TIME = 2**25
_STAND_IN = secrets.token_bytes(16)
"""With a number after it, this holds the place of a tensor's bytes. No model has it by chance."""


def save_model(proto: ModelProto, external: ExternalData | None, path: PathLike) -> None:
    """`external` has the tensors that `proto` lacks."""
    model, external = copy.deepcopy(proto), external or ExternalData(None)
    if any(map(is_external, every_tensor(model))) or weight_bytes(model) > LARGEST_FILE:
        _save_as_two(model, external, path)
        return
    contents: dict[bytes, Data] = {}
    for tensor in every_tensor(model):
        if (data := external.take_back(tensor)) is not None:
            tensor.raw_data = _STAND_IN + len(contents).to_bytes(8)
            contents[tensor.raw_data] = data
    with replacing(path) as file:
        _write(file, _filled_in(model.SerializeToString(), ModelProto.DESCRIPTOR, contents))


def _filled_in(message: bytes, descriptor: Any, contents: Mapping[bytes, Data]) -> list[Data]:
    """The parts of a message, with `contents` in place of their stand-ins."""
    file, parts = io.BytesIO(message), []
    for field in fields(file, len(message), descriptor):
        value = file.read(field.length)
        if field.holder and _STAND_IN in value:
            inner = _filled_in(value, field.holder, contents)
        else:
            inner = [contents[value] if field.is_raw_data and value in contents else _data(value)]
        parts += [_data(field.header(sum(map(len, inner)))), *inner]
    return parts


def _save_as_two(model: ModelProto, external: ExternalData, path: PathLike) -> None:
    """No system replaces two files at once, and the old graph may read the new data's name.

    So the new model first takes over with its data under a spare name, and then gets the usual one.
    """
    with staging(path) as (destination, folder):
        spare = destination.with_name(f"{destination.name}.{secrets.token_hex(4)}.data")
        usual = destination.with_name(f"{destination.name}.data")
        if _is_hidden(usual, Path(path).parent):
            usual = destination.with_name(f"{destination.name}.{secrets.token_hex(4)}.data")
        data, twin, interim, graph = (folder / x for x in ("data", "twin", "interim", "graph"))
        with preparing(data, usual), data.open("wb") as file:
            moved = [x for x in every_tensor(model) if _move(x, external, file)]

        def write_graph(partial: Path, data_path: Path) -> None:
            for tensor in moved:
                tensor.external_data[0].value = data_path.name
            with preparing(partial, destination):
                partial.write_bytes(model.SerializeToString())

        write_graph(graph, usual)
        renames = [(data, usual), (graph, destination)]
        if destination.exists():
            write_graph(interim, spare)
            _duplicate(data, twin, usual)
            renames = [(twin, spare), (interim, destination), *renames]
        try:
            for old, new in renames:
                old.replace(new)
        finally:  # What is left in the folder says how far it got, and so which data is unread.
            if interim.exists() or not graph.exists():
                spare.unlink(missing_ok=True)
            if graph.exists() and not data.exists():
                usual.unlink()


def _is_hidden(data: Path, folder: Path) -> bool:
    """Whether a model read through a link in `folder` would find another file of that name."""
    seen = folder / data.name
    return not folder.samefile(data.parent) and os.path.lexists(seen) and seen.resolve() != data


def _duplicate(file: Path, twin: Path, like: Path) -> None:
    try:
        twin.hardlink_to(file)
    except OSError:  # Some file systems have no hard links.
        with preparing(twin, like):
            shutil.copyfile(file, twin)


def _move(tensor: TensorProto, external: ExternalData, file: BinaryIO) -> bool:
    """Append a large tensor's bytes to `file`, and make it refer to them, in all but the name."""
    if is_external(tensor):
        contents = external.contents(tensor, byte_count(tensor))
    elif (aside := external.take_back(tensor)) is not None:
        contents = aside
    elif len(contents := _data(tensor.raw_data)) < SMALLEST_EXTERNAL:
        return False
    file.write(bytes(-file.tell() % ALIGNMENT))
    place = {"location": "", "offset": file.tell(), "length": len(contents)}
    _write(file, [contents])
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return True


def _write(file: BinaryIO, parts: Iterable[Data]) -> None:
    for part in parts:
        for start in range(0, len(part), _WRITTEN_AT_A_TIME):
            file.write(part[start : start + _WRITTEN_AT_A_TIME].data)
            release_pages(part)


def _data(contents: bytes) -> Data:
    return np.frombuffer(contents, np.uint8)
