"""Whole decoders in their published forms: generating, narrowing, judging and converting."""

import numpy as np
import onnx
import pytest
import tools
from compilations import counted
from decoders import CACHE, GROUPS, SIZE, first_feeds, next_feeds, small_decoder
from exports import exported
from onnx import helper
from onnx_models import graph_of, node, onnxruntime_session, relative_error
from written_models import assert_same_bits, file_of, narrowing_for, operators

import narrowcast as nc

PROMPT = [[3, 17, 8, 30, 1]]


def in_onnxruntime(proto):
    session = onnxruntime_session(proto)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def generated(model, tokens, prompt=PROMPT):
    """The logits of a prompt, and of each of these tokens in turn."""
    steps = [model(first_feeds(prompt))]
    for token in tokens:
        steps.append(model(next_feeds([token] * len(prompt), steps[-1])))
    return np.concatenate([np.asarray(step["logits"]) for step in steps], 1)


@pytest.mark.parametrize("four_bits", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_generates_like_onnxruntime(four_bits):
    proto, tokens = small_decoder(four_bits), [5, 9, 2]
    ours, expected = (generated(x, tokens) for x in (nc.onnx.load(proto), in_onnxruntime(proto)))
    assert relative_error(ours, expected) < 1e-5


@pytest.mark.parametrize(
    ("batch", "fmt"), [(1, None), pytest.param(2, "bf16", marks=pytest.mark.thorough)]
)
def test_a_new_length_compiles_nothing_and_changes_no_bit(batch, fmt):
    proto = small_decoder(four_bits=True)
    model, fresh = (nc.narrow(x, fmt) if fmt else x for x in map(nc.onnx.load, [proto] * 2))
    outputs = in_onnxruntime(proto)(first_feeds([list(range(34))] * batch))
    for token in range(3):
        outputs = model(next_feeds([token] * batch, outputs))
    with counted() as compiled:
        for token in range(20):
            outputs = model(feeds := next_feeds([token] * batch, outputs))
    assert not compiled
    assert_same_bits(outputs, fresh({name: np.array(x) for name, x in feeds.items()}))


@pytest.mark.thorough
def test_a_buffer_of_fixed_size_gives_what_a_growing_cache_does():
    model, tokens = nc.onnx.load(small_decoder(four_bits=True)), list(range(12))
    prompt, unused = [list(range(34))], np.full((1, GROUPS, 2048, SIZE), np.nan, np.float32)
    outputs = model(first_feeds(prompt) | {f"past_key_values.{name}": unused for name in CACHE})
    logits = [outputs["logits"]]
    with counted() as compiled:
        for token in tokens:
            mask = np.ones((1, 35 + token), np.int64)
            outputs = model(next_feeds([token], outputs) | {"attention_mask": mask})
            logits.append(outputs["logits"])
    assert len(compiled) <= 2 and outputs["present.0.key"].shape == unused.shape
    np.testing.assert_array_equal(np.concatenate(logits, 1), generated(model, tokens, prompt))


def test_a_cache_gives_what_the_whole_text_does():
    model = nc.onnx.load(small_decoder(), device="reference")
    whole = generated(model, [], [[*PROMPT[0], 5, 9]])
    assert relative_error(generated(model, [5, 9]), whole) < 1e-5


@pytest.mark.thorough
def test_a_merged_decoder_takes_the_branch_that_it_is_told_to():
    """As in Optimum's, the weights are outside the branches, and the first ignores its past."""
    proto = small_decoder(four_bits=True)
    graph, names = proto.graph, [output.name for output in proto.graph.output]
    made = {name for step in graph.node for name in step.output if name}

    def branch(suffix, ignores_past):
        steps = [helper.make_node(x.op_type, [], [], domain=x.domain) for x in graph.node]
        for new, old in zip(steps, graph.node, strict=True):
            inputs = ("" if ignores_past and "past" in name else name for name in old.input)
            new.input.extend(name + suffix * (name in made) for name in inputs)
            new.output.extend(name + suffix * (name in made) for name in old.output)
            new.attribute.extend(old.attribute)
        return graph_of(steps, {}, [name + suffix for name in names])

    branches = {"then_branch": branch("+", False), "else_branch": branch("-", True)}
    del graph.node[:], graph.value_info[:]
    graph.node.append(node("If", "use_cache_branch", " ".join(names), **branches))
    graph.input.append(
        helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    )

    def told(model):
        def call(feeds):
            has_past = feeds["input_ids"].shape != feeds["attention_mask"].shape
            return model(feeds | {"use_cache_branch": np.array([has_past])})

        return call

    models = nc.onnx.load(proto), in_onnxruntime(small_decoder(four_bits=True))
    assert relative_error(generated(told(models[0]), [5, 9]), generated(models[1], [5, 9])) < 1e-5


@pytest.mark.parametrize(
    ("four_bits", "fmt"), [(True, "f16"), pytest.param(False, "bf16", marks=pytest.mark.thorough)]
)
def test_a_written_file_has_the_bits_of_narrow(four_bits, fmt):
    proto = small_decoder(four_bits)
    feeds = next_feeds([5], in_onnxruntime(proto)(first_feeds(PROMPT)))
    model = nc.onnx.load(proto, device="reference")
    narrowing = narrowing_for(model, fmt, engine="onnxruntime-cuda")
    written = file_of(model, narrowing, "onnxruntime-cuda")
    loaded = nc.onnx.load(written, device="reference")
    assert_same_bits(loaded(feeds), model.narrowed(narrowing)(feeds))
    assert operators(written).count("GroupQueryAttention") == 2
    narrow = {x.name for x in written.graph.initializer if x.data_type != onnx.TensorProto.FLOAT}
    attention = next(x for x in written.graph.node if x.op_type == "GroupQueryAttention")
    assert attention.input[7] in narrow


@pytest.mark.thorough
def test_verify_and_convert():
    model = nc.onnx.load(small_decoder(four_bits=True))
    samples = [first_feeds(PROMPT), next_feeds([5], model(first_feeds(PROMPT)))]
    assert nc.verify(model, samples, "f16", metric="kl").passed
    assert not nc.verify(model, samples[:1], "e5m2", metric="kl").passed
    converted = nc.convert(model, samples, "f16", metric="kl").model.source.whole_proto()
    assert relative_error(generated(in_onnxruntime(converted), [5]), generated(model, [5])) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("form", "tolerance"), [("fused", 1e-4), ("int4", 0.05)])
def test_smollm2_like_onnxruntime_and_pytorchs_export(form, tolerance):
    """Rounding to int8 magnifies the last bit of a sum, so two right runs differ by about 1%."""
    onnxruntime = tools.module("onnxruntime")
    path = exported("smollm2", form)
    model, tokens = nc.onnx.load(path), np.array([[504, 3575, 282, 4649, 314]])
    cache = {x: np.zeros((1, 3, 0, 64), np.float32) for x in model.inputs if "past" in x}
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)} | cache
    if form == "fused":  # PyTorch's own graph checks the script that wrote this one, too.
        path, extra = exported("smollm2", "dynamo"), {"position_ids": np.arange(5)[None]}
    else:
        extra = {}
    (expected,) = onnxruntime.InferenceSession(path).run(["logits"], feeds | extra)
    assert relative_error(model(feeds)["logits"], expected) < tolerance
