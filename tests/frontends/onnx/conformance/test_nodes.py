"""ONNX's node tests, compiled. Each one passes, or is on one of the two lists here."""

import re
from pathlib import Path

import pytest
from node_cases import cases, check

import narrowcast as nc
import narrowcast.frontends.onnx.operators
from narrowcast.frontends.onnx.read.functions import every_node
from narrowcast.frontends.onnx.read.registry import OPERATORS

CANNOT_PASS = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "expects NumPy's random stream",
    r"cast(like)?_FLOAT(16)?_to_INT[24](_expanded)?": (
        "casts a float that is out of range to an integer, which ONNX leaves undefined"
    ),
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts as padding what ceil_mode adds, which ONNX leaves open and onnxruntime does not"
    ),
    r"logsoftmax_small_log_probability_float(16|32|64)_axis_-?\d_expanded(_ver18)?": (
        "its graph rounds 1 + x before the logarithm, and it expects log1p(x)"
    ),
    r"attention_4d_causal_fp16_expanded": "its graph rounds more often than its tolerance allows",
    r"dft_inverse(_opset19)?": "expects the rounding noise of one float32 FFT, where we give 0",
}

REFUSED = {
    r"adagrad.*|adam.*|(nesterov_)?momentum.*": r"ai\.onnx\.preview\.training\.",
    r"ai_onnx_ml_.*": r"ai\.onnx\.ml\.",
    r"image_decoder_.*": "ImageDecoder",
    r"scan_sum": "Scan before opset 9",
    r"tfidfvectorizer_.*": "TfIdfVectorizer",
}
"""What the refusal must name."""


def listed(table, name):
    return next((text for pattern, text in table.items() if re.fullmatch(pattern, name)), None)


PASSING = [name for name in cases() if not listed(CANNOT_PASS | REFUSED, name)]


def operators_in(name):
    return {node.op_type for node in every_node(cases()[name].proto.graph.node)}


def sample():
    """For each operator, its case with the fewest others; and those in bfloat16."""
    used = {name: operators_in(name) for name in PASSING}
    chosen = {}
    for name in sorted(PASSING, key=lambda name: len(used[name])):
        chosen = dict.fromkeys(used[name], name) | chosen
    narrow = {name for name in PASSING if re.search("(?i)bfloat16|bf16", name)}
    return {*chosen.values(), *(name for name in narrow if "expanded" not in name)}


SAMPLE = sample()


def case(name):
    marks = [] if name in SAMPLE else [pytest.mark.thorough]
    if reason := listed(CANNOT_PASS, name):
        marks.append(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [case(name) for name in cases() if not listed(REFUSED, name)])
def test_node(name):
    check(cases()[name], "cpu")


@pytest.mark.parametrize("name", [name for name in cases() if listed(REFUSED, name)])
def test_refused_by_name(name):
    with pytest.raises(nc.Error, match=listed(REFUSED, name)) as refusal:
        check(cases()[name], "reference")
    assert isinstance(refusal.value, NotImplementedError)


def test_the_lists_stay_short():
    assert len(cases()) - len(PASSING) <= 72


def test_every_operator_has_a_test():
    """An operator that ONNX has no case for must be named in a test of our own."""
    sampled = set().union(*map(operators_in, SAMPLE))
    tests = Path(__file__).parents[1]
    text = "".join(
        x.read_text() for name in ("operators", "read") for x in tests.glob(f"{name}/*.py")
    )
    assert not [name for _, name in OPERATORS if name not in sampled and f'"{name}"' not in text]
