"""Models that people use, written whole."""

import json
import random
import time
from collections import Counter

import numpy as np
import onnx
import pytest
from exports import exported
from onnx_models import MINILM, onnxruntime_session, relative_error
from other_tools import to_float16, with_packed_weights
from paths import ROOT
from written_models import (
    assert_same_bits,
    changed,
    file_of,
    narrowing_for,
    normal,
    operators,
    opset,
    writer_for,
)

import narrowcast as nc
from narrowcast.formats import as_format
from narrowcast.frontends.onnx.write.writer import widened

pytestmark = pytest.mark.slow

SENTENCES = json.loads((ROOT / "examples" / "sentences.json").read_text())
INPUTS = {name: np.array(rows)[1:3] for name, rows in SENTENCES.items()}
INPUTS["pixel_values"] = normal(1, 3, 224, 224)


def check(model, fmt, kept_share=0.0):
    """The written file, and the feeds on which it gave the bits of `narrow`."""
    generator = random.Random(0)
    kept = {x.source.id for x in model.source.body.nodes if generator.random() < kept_share}
    start = time.perf_counter()
    narrowing = narrowing_for(model, fmt, kept_ids=kept)
    written = file_of(model, narrowing)
    print(f"\n{fmt}: {time.perf_counter() - start:.1f} s, opset {opset(written)}")
    onnx.checker.check_model(written, full_check=True)
    original = model.source.whole_proto().graph
    assert (written.graph.input, written.graph.output) == (original.input, original.output)
    feeds = {name: INPUTS[name] for name in model.inputs}
    assert_same_bits(nc.onnx.load(written)(feeds), model.narrowed(narrowing)(feeds))
    return written, feeds


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
@pytest.mark.parametrize("kept_share", [0, 0.2])
def test_minilm(fmt, kept_share):
    model = nc.onnx.load(MINILM)
    written, feeds = check(model, fmt, kept_share)
    assert opset(written) == {"f16": 11, "bf16": 15}[fmt]  # Where Pow takes a bf16 exponent.
    assert "Flatten" not in operators(written)
    assert Counter(map(len, writer_for(model, "f16").units)) == {
        9: 13,
        6: 6,
        5: 6,
    }  # Norms, GELUs and attention.
    names = [{node.name for node in x.graph.node} for x in (written, model.source.whole_proto())]
    assert names[0] >= names[1]
    if not kept_share:
        assert written.ByteSize() < 0.51 * model.source.whole_proto().ByteSize()
    if fmt == "f16":
        theirs = onnxruntime_session(written).run(None, feeds)[0]
        assert relative_error(theirs, model(feeds)[model.outputs[0]]) < 0.01


@pytest.mark.parametrize(
    "converters",
    [
        [to_float16()],
        [to_float16(keep_io_types=True)],
        [with_packed_weights(block_size=32), to_float16(keep_io_types=True)],
    ],
    ids=["f16", "f16 inside", "q4f16"],
)
def test_a_half_minilm_is_widened_and_written_as_small_again(converters, tmp_path):
    nc.onnx.load(MINILM).save(path := tmp_path / "model.onnx")
    for convert in converters:
        convert(path, path, None)
    model = nc.onnx.load(path)
    path.unlink()
    wide, original = widened(model), model.source.whole_proto()
    written, feeds = check(wide, "f16")
    assert (written.graph.input, written.graph.output) == (
        original.graph.input,
        original.graph.output,
    )
    assert written.ByteSize() < 1.002 * original.ByteSize()
    theirs = onnxruntime_session(written).run(None, feeds)[0]
    assert relative_error(theirs, wide(feeds)[model.outputs[0]]) < 0.01


def test_minilm_with_operands_in_8_bits():
    model = nc.onnx.load(MINILM)
    feeds, output = {name: INPUTS[name] for name in model.inputs}, model.outputs[0]
    written = file_of(model, narrowing_for(model, "f16", operands="e4m3fn", peaks=feeds))
    onnx.checker.check_model(written, full_check=True)
    wide = model(feeds)[output]
    simulated = relative_error(nc.narrow(model, "f16", operands="e4m3fn")(feeds)[output], wide)
    ours = relative_error(nc.onnx.load(written)(feeds)[output], wide)
    theirs = relative_error(onnxruntime_session(written).run(None, feeds)[0], wide)
    share = written.ByteSize() / model.source.whole_proto().ByteSize()
    print(f"\nfp8: {simulated:.3f} by narrow, {ours:.3f} written, {theirs:.3f} in onnxruntime")
    assert max(ours, theirs) < 1.25 * simulated
    assert share < 0.4


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["t5-small", "flan-t5-small", "distilgpt2", "resnet-50"])
def test_an_export_from_pytorch(name, exporter, fmt):
    path = exported(name, exporter)
    written, feeds = check(model := nc.onnx.load(path), fmt)
    # A norm that an engine lacks in bf16 is wide, and need not keep the embeddings so.
    lookups = set().union(*writer_for(model, fmt).tables.values())
    smallest = file_of(model, changed(narrowing_for(model, fmt), lookups, weights=as_format(fmt)))
    share = smallest.ByteSize() / sum(x.stat().st_size for x in path.parent.glob(f"{path.name}*"))
    print(f"{path.stem}: {share:.1%} of its size")
    assert share < 0.55
    if fmt == "f16":
        onnxruntime_session(written).run(None, feeds)
