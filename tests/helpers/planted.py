"""Faults to plant in the file that an engine runs, while narrowcast is given the sound one.

Each takes a model's proto, and gives a changed copy and the name of the first value that it spoils.
"""

import copy

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx_models import node

NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")


def _tensors(model):
    constants = {x.output[0]: x.attribute[0].t for x in model.graph.node if x.op_type == "Constant"}
    return constants | {x.name: x for x in model.graph.initializer}


def _with_operand(model, reader, at, values):
    name = f"{reader.output[0]}/planted"
    model.graph.initializer.append(numpy_helper.from_array(values, name))
    reader.input[at] = name


def norms(model):
    """The nodes that hold an epsilon: a norm, or the sum under a written-out one's root."""
    rooted = {x.input[0] for x in model.graph.node if x.op_type == "Sqrt"}
    is_sum = lambda x: x.op_type == "Add" and x.output[0] in rooted  # noqa: E731
    return [x for x in model.graph.node if x.op_type in NORMS or is_sum(x)]


def wrong_epsilon(model, epsilon, which=slice(None)):
    model = copy.deepcopy(model)
    tensors, chosen = _tensors(model), norms(model)[which]
    for each in chosen:
        if each.op_type in NORMS:
            kept = [x for x in each.attribute if x.name != "epsilon"]
            del each.attribute[:]
            each.attribute.extend([*kept, helper.make_attribute("epsilon", epsilon)])
        else:
            old = numpy_helper.to_array(tensors[each.input[1]])
            _with_operand(model, each, 1, np.full_like(old, epsilon))
    return model, chosen[0].output[0]


def biases(model):
    """Each node that adds a product's bias, with the position of that."""
    tensors = _tensors(model)
    products = {x.output[0] for x in model.graph.node if x.op_type in ("MatMul", "MatMulNBits")}
    for each in model.graph.node:
        is_sum = each.op_type == "Add" and not products.isdisjoint(each.input)
        places = (0, 1) if is_sum else (2,) if each.op_type in ("Gemm", "Conv") else ()
        for at in places:
            name = each.input[at] if at < len(each.input) else None
            if name in tensors and len(tensors[name].dims) == 1:
                yield each, at


def dropped_bias(model, number, share=1.0):
    """`share` of one bias is lost."""
    model = copy.deepcopy(model)
    reader, at = list(biases(model))[number]
    old = numpy_helper.to_array(_tensors(model)[reader.input[at]])
    _with_operand(model, reader, at, (old * (1 - share)).astype(old.dtype))
    return model, reader.output[0]


def products(model):
    """The products by a stored matrix, in its own layout."""
    tensors = _tensors(model)
    return [
        x
        for x in model.graph.node
        if x.op_type in ("MatMul", "Gemm")
        and x.input[1] in tensors
        and tensors[x.input[1]].dims[0] % 16 == 0
        and not any(y.name.startswith("trans") and y.i for y in x.attribute)
    ]


def f16_accumulator(model, which=slice(None)):
    """The running total is rounded to f16 after every 16 terms, as in a card's matrix unit."""
    model = copy.deepcopy(model)
    tensors, chosen, nodes = _tensors(model), products(model)[which], []
    first = chosen[0].output[0]
    for each in model.graph.node:
        is_chosen = any(each is x or each == x for x in chosen)
        nodes += _in_runs(model, each, tensors[each.input[1]]) if is_chosen else [each]
    nodes = copy.deepcopy(nodes)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model, first


def _in_runs(model, product, weight):
    (x, _, *bias), (y,), (depth, width) = product.input, product.output, weight.dims
    runs = numpy_helper.to_array(weight).astype(np.float32).reshape(-1, 16, width)
    constants = {"runs": runs, "cut": [-1, depth // 16, 16], "null": np.zeros((depth, width), "f4")}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), f"{y}/{name}")
        for name, value in constants.items()
    )
    steps = [
        node("MatMul", "rows run", "terms"),
        node("Add", "total terms", "sum"),
        node("Cast", "sum", "half", to=TensorProto.FLOAT16),
        node("Cast", "half", "next", to=TensorProto.FLOAT),
    ]
    typed = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])
        for name in ("total", "rows", "run", "next")
    ]
    body = helper.make_graph(steps, "run", typed[:3], typed[3:])
    scan = {"body": body, "num_scan_inputs": 2, "scan_input_axes": [1, 0]}

    def step(op, inputs, output, **attributes):
        inputs = [each if each in product.input else f"{y}/{each}" for each in inputs]
        return helper.make_node(op, inputs, [f"{y}/{output}" if output else y], **attributes)

    return [
        step("Cast", [x], "wide", to=TensorProto.FLOAT),
        step("MatMul", ["wide", "null"], "zeros"),
        step("Shape", ["zeros"], "shape"),
        step("Flatten", ["zeros"], "start", axis=-1),
        step("Reshape", ["wide", "cut"], "rows"),
        step("Scan", ["start", "rows", "runs"], "total", **scan),
        step("Reshape", ["total", "shape"], "shaped"),
        step("Cast", ["shaped"], "product", to=weight.data_type),
        step("Add" if bias else "Identity", ["product", *bias], None),
    ]


def exposing(model, names):
    """The model with inner values among its outputs."""
    model, known = copy.deepcopy(model), {x.name for x in model.graph.output}
    model.graph.output.extend(
        helper.make_empty_tensor_value_info(x) for x in names if x not in known
    )
    return model


def in_onnxruntime(model):
    """A function from a sample to all the outputs, by name."""
    import tools

    onnxruntime = tools.module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [x.name for x in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, dict(feeds)), strict=True))
