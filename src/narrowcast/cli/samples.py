"""Samples for a model: read from files, or made up."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.cli.input_folders import Finder
from narrowcast.cli.terminal import say
from narrowcast.errors import ArgumentError, Error
from narrowcast.formats import FLOAT64, DType, Format
from narrowcast.frontends.onnx.feeds import conform_feeds
from narrowcast.frontends.onnx.model import Model
from narrowcast.ir.primitives import check_shape
from narrowcast.support.limits import require_numbers

Sample = dict[str, Any]
WEAK_VERDICT = "the inputs were random, so this verdict is weak; pass real ones with --inputs"


def read_samples(paths: Sequence[Path] | None, model: Model) -> Iterator[Sample]:
    """The samples in files and folders, checked against the model. With none, a random one."""
    if not paths:
        yield random_sample(model)
        return
    declared = model.source.inputs | model.source.optional_inputs
    types = {name: each.dtype for name, each in declared.items()}
    finder = Finder("input", types, list(model.source.inputs), _note)
    for where, feeds in finder.samples(paths):
        try:
            yield conform_feeds(model.source, feeds)
        except Error as error:
            raise type(error)(f"{where}: {error}") from None


def read_observed(paths: Sequence[Path], model: Model) -> Iterator[Sample]:
    """An engine's outputs and inner values, for each sample. Its inputs may lie beside them."""
    inner = (
        x for node in model.source.body.nodes for x in node.outputs if isinstance(x, str) and x
    )
    types: dict[str, DType] = dict.fromkeys([*model.outputs, *inner], FLOAT64)
    for where, values in Finder("output", types, model.outputs, _note).samples(paths):
        if unknown := [x for x in values if x not in types and x not in model.source.input_names]:
            raise ArgumentError(
                f"{where}: expected values of the model, such as {model.outputs[:4]}; "
                f"got {unknown[:4]}"
            )
        yield {name: x for name, x in values.items() if name in types}


def _note(text: str) -> None:
    say(f"note: {text}")


def one_sample(paths: Sequence[Path] | None, model: Model) -> Sample:
    first, *others = itertools.islice(read_samples(paths, model), 2)
    if others:
        raise ArgumentError(f"expected one sample in {', '.join(map(str, paths or ()))}; got more")
    return first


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
            size = named.setdefault(size, free) if isinstance(size, str) else size
            shape.append(free if size is None else size)
        try:
            check_shape(tuple(shape))
            require_numbers(math.prod(shape), f"random values of shape {tuple(shape)}")
        except Error as error:
            raise type(error)(f"input {name!r}: {error}") from None
        is_float = isinstance(dtype, Format)
        sample[name] = (
            generator.normal(size=shape) if is_float else generator.integers(2, size=shape)
        )
    return conform_feeds(model.source, sample)
