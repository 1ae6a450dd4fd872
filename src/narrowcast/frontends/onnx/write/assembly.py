"""Put the written graph into a model, with the original's metadata and the versions it needs."""

from collections.abc import Mapping

from onnx import ModelProto

from narrowcast.frontends.onnx.write.builder import Initializers
from narrowcast.frontends.onnx.write.emission import GraphWriter
from narrowcast.frontends.onnx.write.plan import Plan
from narrowcast.frontends.onnx.write.protos import copy_fields, set_versions
from narrowcast.frontends.onnx.write.shapes import inferred_types
from narrowcast.frontends.onnx.write.storage import Storage
from narrowcast.frontends.onnx.write.values import ValueWriter


def assemble(plan: Plan, scales: Mapping[str, float], storage: Storage) -> ModelProto:
    program, model = plan.program, ModelProto()
    original, names = program.source.bare, program.names()
    # Training information describes the original's weights.
    copy_fields(original, model, but=("graph", "training_info"))
    is_raised = any(x.node.opset < plan.opset for x in program.operations if not x.domain)
    untyped = {x.name for x in original.graph.output if not x.type.tensor_type.HasField("shape")}
    inferred = inferred_types(program) if is_raised or untyped else {}
    ranks = {name: len(x.tensor_type.shape.dim) for name, x in inferred.items()}
    values = ValueWriter(plan, names, Initializers(model.graph, storage), scales)
    GraphWriter(plan, names, values, ranks).write(program.main, model.graph)
    for output in model.graph.output:
        if output.name in untyped & inferred.keys():
            output.type.CopyFrom(inferred[output.name])
    set_versions(model, plan.opset)
    return model
