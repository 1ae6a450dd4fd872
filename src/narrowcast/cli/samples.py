"""Samples for a model: read from files, or made up."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.api.feeds import conform_feeds
from narrowcast.api.model import Model
from narrowcast.errors import ArgumentError, Error, FileError, MissingFileError
from narrowcast.formats import DType, Format

Sample = dict[str, Any]
WEAK_VERDICT = "the inputs were random, so this verdict is weak; pass real ones with --inputs"


def read_samples(path: Path, model: Model) -> Iterator[Sample]:
    """The samples in a file, checked against the model."""
    if path.suffix.lower() not in _READERS:
        raise ArgumentError(f"expected inputs as a {' or '.join(_READERS)} file; got {path}")
    wanted = {name: x.dtype for name, x in (model.inputs | model.source.optional_inputs).items()}
    try:
        samples = _READERS[path.suffix.lower()](path, wanted)
    except FileNotFoundError:
        raise MissingFileError(f"cannot read the inputs {path}: no such file") from None
    except (OSError, ValueError, EOFError, RuntimeError, MemoryError, *_ZIP_ERRORS) as error:
        raise FileError(f"cannot read the inputs {path}: {error}") from None
    for number, sample in enumerate(samples, start=1):
        try:
            yield conform_feeds(model.source, sample)
        except Error as error:
            where = f"{path}, sample {number}" if len(samples) > 1 else path
            raise type(error)(f"{where}: {error}") from None


def one_sample(path: Path, model: Model) -> Sample:
    first, *others = read_samples(path, model)
    if others:
        raise ArgumentError(f"expected one sample in {path}; got {1 + len(others)}")
    return first


def _read_npz(path: Path, wanted: dict[str, DType]) -> list[Sample]:
    """Arrays that the model does not read are not opened: they may be pickles or text."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return [{name: archive[name] if name in wanted else None for name in archive.files}]


def _read_json(path: Path, wanted: dict[str, DType]) -> list[Sample]:
    content = json.loads(path.read_bytes())
    if content == []:
        raise ValueError("expected at least one sample; got an empty list")
    samples = content if isinstance(content, list) else [content]
    integers = {name for name, dtype in wanted.items() if not isinstance(dtype, Format)}
    for sample in samples:
        if isinstance(sample, dict):
            sample |= {name: _without_points(sample[name]) for name in integers & sample.keys()}
    return samples


def _without_points(value: Any) -> Any:
    """JSON has one kind of number, and some writers spell every one with a point."""
    if isinstance(value, list):
        return list(map(_without_points, value))
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        else value
    )


_READERS = {".npz": _read_npz, ".json": _read_json}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error)


def random_sample(model: Model) -> Sample:
    """Normal floats, and integers of 0 and 1. A free first axis has size 1, and any other 16."""
    generator, sample = np.random.default_rng(0), {}
    named: dict[str, int] = {}
    for name, (dtype, declared) in model.inputs.items():
        if declared is None:
            raise ArgumentError(f"input {name!r} declares no shape, so --inputs is needed")
        shape = []
        for axis, size in enumerate(declared):
            free = 16 if axis else 1
            shape.append(named.setdefault(size, free) if isinstance(size, str) else size or free)
        is_float = isinstance(dtype, Format)
        sample[name] = (
            generator.normal(size=shape) if is_float else generator.integers(2, size=shape)
        )
    return conform_feeds(model.source, sample)
