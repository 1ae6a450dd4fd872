"""ONNX's standard backend interface, which its conformance tests and other tools drive."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from narrowcast.backends.registry import HOST_DEVICES, check_device, open_device
from narrowcast.errors import ArgumentError, Error
from narrowcast.frontends.onnx.model import Model
from narrowcast.frontends.onnx.read.files import copy_model
from narrowcast.frontends.onnx.read.source_graph import SourceGraph


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", model.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """From inputs in order or by name, to NumPy arrays, which can be read in both ways."""
        results = self.model(_feeds(list(self.model.inputs), inputs))
        return self._outputs(*(np.asarray(results[name]) for name in self.model.outputs))


class Backend(base.Backend):
    """narrowcast as an ONNX backend. A device is one of narrowcast's, in any letter case."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            name = check_device(_device(device))
            return name in HOST_DEVICES or bool(open_device(name))
        except Error:
            return False

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        return PreparedModel(Model(SourceGraph(*copy_model(model)), check_device(_device(device))))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the newest opset unless `opset_version` is given."""
        feeds = _feeds([name for name in node.input if name], inputs)
        helper, declared = onnx.helper, []
        for name, value in feeds.items():
            code = helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype)
            declared.append(helper.make_tensor_value_info(name, code, None))
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = 1 if node.domain else onnx.defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        graph = helper.make_graph([node], "node", declared, outputs)
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(feeds)


def _device(name: str) -> str:
    return name.lower().removesuffix(":0")


def _feeds(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise ArgumentError(f"expected the inputs {list(names)}; got {len(values)} arrays")
    return dict(zip(names, values, strict=True))
