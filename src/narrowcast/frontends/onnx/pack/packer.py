"""What an ONNX file can do with one model's weights, for one engine; and that file."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.api.program import Offer, Program, Weight, program_of
from narrowcast.errors import UnsupportedError
from narrowcast.formats import FLOAT32, Data
from narrowcast.formats.weights import PackedWeight, WeightFormat
from narrowcast.frontends.onnx.feeds import conform_feeds
from narrowcast.frontends.onnx.model import Model
from narrowcast.frontends.onnx.pack.finding import find_weights
from narrowcast.frontends.onnx.pack.patterns import (
    family_of,
    is_offered,
    pattern_for,
    with_scales_for,
)
from narrowcast.frontends.onnx.pack.rewriting import Packing, Rewriter
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph
from narrowcast.frontends.onnx.write.storage import temporary_storage
from narrowcast.transforms.precision.engines import ONNXRUNTIME_CPU, Engine
from narrowcast.transforms.precision.narrowing import Narrowing


class ModelPacker:
    """It is an `api.program.Packer`, which says what each member means."""

    def __init__(self, model: Model, engine: Engine | None, keep: tuple[str, ...]) -> None:
        self._model, self._engine = model, engine or ONNXRUNTIME_CPU
        self._graph = ProtoGraph(model.source)
        allowed = Narrowing(FLOAT32, keep).recipe(model.source.outline).precisions.keys()
        self._found = find_weights(self._graph, allowed)
        self.weights: Sequence[Weight] = [found.weight for found in self._found.values()]
        self.assumptions = _assumptions(self._engine)

    def check(self, fmt: WeightFormat, *, is_family: bool) -> None:
        if is_offered(self._engine, fmt) or (is_family and not fmt.has_zero_points):
            return
        if not self._engine.has_packed_kernels:
            expected = "int4, int4:64, int4:128, int8, int8:channel, e4m3fn or nvfp4"
        else:
            expected = "int4, uint4, int8 or uint8 (e4m3fn and nvfp4 are for the engine tensorrt)"
        raise UnsupportedError(
            f"expected weights in {expected}; got {fmt}, in which {self._engine} has no fast "
            "product. verify can simulate it"
        )

    def matrix(self, weight: Weight) -> Data:
        return self._found[weight.name].readers[0].matrix

    def offers(self, weight: Weight, fmt: WeightFormat, *, is_family: bool) -> list[Offer]:
        found = self._found[weight.name]
        formats = family_of(self._engine, found, fmt) if is_family else [fmt]
        formats = [with_scales_for(found, x) for x in formats]
        patterns = ((x, pattern_for(self._engine, found, x)) for x in formats)
        return [pattern.offer(found, x) for x, pattern in patterns if pattern]

    def parts(self, sample: Any, most: int) -> list[Any]:
        """A batch is a first axis that every input has, and that the model leaves free."""
        source = self._model.source
        feeds = conform_feeds(source, sample)
        declared = [(source.inputs | source.optional_inputs)[name].shape for name in feeds]
        is_free = all(
            shape and len(shape) > 1 and not isinstance(shape[0], int) for shape in declared
        )
        lengths = {x.shape[0] for x in feeds.values()} if is_free else set()
        if len(lengths) != 1 or (length := lengths.pop()) < 2:
            return [sample]
        pieces = (np.array_split(np.asarray(x), min(length, most)) for x in feeds.values())
        return [dict(zip(feeds, part, strict=True)) for part in zip(*pieces, strict=True)]

    def write(self, packed: Mapping[str, PackedWeight]) -> tuple[Program, int]:
        packings: dict[str, Packing] = {}
        for name, each in packed.items():
            pattern = pattern_for(self._engine, self._found[name], each.fmt)
            assert pattern
            packings[name] = self._found[name], each, pattern
        with temporary_storage() as storage:
            source = storage.source(Rewriter(self._graph, packings, storage).model())
        model = Model(source, self._model.device)
        return program_of(model), _saved_size(model)


def _assumptions(engine: Engine) -> str:
    if not engine.has_packed_kernels:
        return "DequantizeLinear is exact; TensorRT itself has never run these patterns"
    if engine.rounds_activations:
        return "MatMulNBits rounds its activations to int8, as it does on a CPU"
    return "MatMulNBits reads its activations as they are, as on a GPU"


def _saved_size(model: Model) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "model.onnx")
        return sum(path.stat().st_size for path in Path(folder).iterdir())
