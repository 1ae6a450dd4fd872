"""Write a narrowed model, and check what must hold for every file that is written."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_models import onnxruntime_session

import narrowcast as nc
from narrowcast.analysis.run.runner import Run, Subject
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.formats import as_format
from narrowcast.frontends.onnx.write.legality import Legality
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph
from narrowcast.frontends.onnx.write.units import find_units
from narrowcast.frontends.onnx.write.writer import ModelWriter
from narrowcast.transforms.precision.engines import engine_named
from narrowcast.transforms.precision.narrowing import Narrowing

GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.standard_normal(shape, np.float32)


def subgraph(nodes, inputs, outputs, constants=()):
    def declared(types):
        return [helper.make_tensor_value_info(name, *each) for name, each in types.items()]

    tensors = [numpy_helper.from_array(x, name) for name, x in dict(constants).items()]
    return helper.make_graph(nodes, "inner", declared(inputs), declared(outputs), tensors)


def writer_for(model, fmt, engine=None):
    return ModelWriter(model, Narrowing(as_format(fmt)), engine_named(engine))


def rescalings(model, sample):
    writer = writer_for(model, "f16")
    return writer.scales(x for x, _ in Run(Subject(writer.program, None), sample).stepper.graphs)


def unwritable(model, fmt, engine=None):
    graph = ProtoGraph(model.source)
    return Legality(graph, fmt, engine_named(engine)).unwritable(find_units(graph))


def narrowing_for(model, fmt, keep=(), kept_ids=(), operands=None, engine=None, peaks=None):
    """With what the writer asks for. `peaks` is one for all the operands, or a sample."""
    narrowing = narrowing_of(fmt, keep, None, False, operands)
    writer = ModelWriter(model, narrowing, engine_named(engine))
    if isinstance(peaks, dict):
        peaks = {name: np.abs(np.asarray(x)).max() for name, x in writer.probe(peaks).items()}
    elif peaks is not None:
        peaks = dict.fromkeys(writer.probe.keywords["outputs"], peaks)
    kept = dict.fromkeys([*writer.unwritable, *kept_ids])
    return narrowing.overridden(writer.precisions(peaks or {}) | kept)


def write(model, narrowing, engine=None):
    return ModelWriter(model, narrowing, engine_named(engine)).write({}).original


def file_of(model, narrowing, engine=None):
    return write(model, narrowing, engine).source.whole_proto()


def changed(narrowing, ids, **changes):
    return narrowing.overridden(dict.fromkeys(ids, replace(narrowing.precision, **changes)))


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        one, other = np.asarray(actual[name]), np.asarray(expected[name])
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        is_nan = (one != one) & (other != other)
        assert one[~is_nan].tobytes() == other[~is_nan].tobytes(), (name, one, other)


def checked(source, feeds, fmt="f16", *, device="reference", in_onnxruntime=True, **options):
    """The written file, once it is known to be valid and to give the bits of `narrow`."""
    model = nc.onnx.load(source, device=device)
    narrowing = narrowing_for(model, fmt, **options)
    written = file_of(model, narrowing, engine=options.get("engine"))
    onnx.checker.check_model(written, full_check=True)
    loaded = nc.onnx.load(written, device=device)
    assert loaded.inputs == model.inputs
    assert_same_bits(loaded(feeds), model.narrowed(narrowing)(feeds))
    casts = Counter(
        (x.input[0], x.attribute[0].i) for x in added_casts(written, model.source.whole_proto())
    )
    assert max(casts.values(), default=1) == 1
    if fmt == "f16" and in_onnxruntime:
        onnxruntime_session(written).run(None, feeds)
    return written


def added_casts(written, original):
    names = {node.name for node in original.graph.node}
    return [x for x in written.graph.node if x.op_type == "Cast" and x.name not in names]


def operators(proto):
    return [node.op_type for node in proto.graph.node if node.op_type != "Constant"]


def weights(proto):
    return {each.name: onnx.numpy_helper.to_array(each) for each in proto.graph.initializer}


def weight_types(proto):
    return {name: values.dtype.name for name, values in weights(proto).items()}


def opset(proto):
    return next(each.version for each in proto.opset_import if not each.domain)
