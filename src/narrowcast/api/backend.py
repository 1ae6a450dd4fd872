"""ONNX's standard backend interface, which its conformance tests and other tools drive."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from narrowcast.api.model import Model
from narrowcast.errors import UnsupportedError
from narrowcast.importer.source_graph import SourceGraph


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Mapping[str, Any] | Sequence[Any], **kwargs: Any) -> tuple[Any, ...]:
        model = self.model
        feeds = (
            inputs if isinstance(inputs, Mapping) else dict(zip(model.inputs, inputs, strict=True))
        )
        try:
            results = model(feeds)
        except UnsupportedError as error:
            if "depends on the values" not in str(error):
                raise
            proto = onnx.ModelProto()
            proto.CopyFrom(model.source.proto)
            proto.graph.initializer.extend(
                onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in feeds.items()
            )
            results = Model(SourceGraph(proto), model.device)({})
        return tuple(np.asarray(results[name]) for name in model.outputs)


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        return PreparedModel(Model(SourceGraph(model), device.lower()))
