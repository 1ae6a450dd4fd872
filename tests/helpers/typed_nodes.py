"""Models of one node in any domain, with onnx's evaluator for types that onnxruntime lacks."""

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from single_nodes import Call


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class TypedCall(Call):
    """`op` may start with its domain. The arrays at the positions `fixed` are initialisers."""

    def __init__(self, op, *inputs, opset=21, fixed=(), **attributes):
        domain, _, op = op.rpartition(".")
        super().__init__(op, opset, *inputs, domain=domain, **attributes)
        if domain:
            self.proto.opset_import.append(helper.make_opsetid(domain, 1))
        for name in self.feeds.keys() & {f"x{at}" for at in fixed}:
            self.proto.graph.initializer.append(numpy_helper.from_array(self.feeds.pop(name), name))

    def with_constants(self):
        """onnxruntime only packs an initialiser that no feed can replace."""
        inputs = [x for x in self.proto.graph.input if x.name in self.feeds]
        del self.proto.graph.input[:]
        self.proto.graph.input.extend(inputs)
        return self

    def evaluated(self):
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(self.proto).run(None, self.feeds)
