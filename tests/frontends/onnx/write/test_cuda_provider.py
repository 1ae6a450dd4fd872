"""Written files in onnxruntime's real CUDA provider, which loads them here without a card."""

import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cuda_provider
import onnx
import pytest
from exports import exported
from fused_layers import LAYERS, between_products, splits
from huggingface_hub import hf_hub_download
from node_cases import cases
from paths import ROOT
from written_models import file_of, narrowing_for, operators, write, writer_for

import narrowcast as nc
from narrowcast.api.program import program_of
from narrowcast.formats import as_format
from narrowcast.frontends.onnx.write.engines import TABLE, Engines, row_of
from narrowcast.transforms.precision.engines import engine_named
from narrowcast.transforms.precision.narrowing import Narrowing

pytestmark = pytest.mark.slow
both_formats = pytest.mark.parametrize("fmt", ["f16", "bf16"])
CUDA = "onnxruntime-cuda"
FUSED = {
    *("LayerNormalization", "SimplifiedLayerNormalization", "FusedMatMul"),
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "SwiGLU", "Split"),
}
KERNELS = {
    "layer norm": "LayerNormalization",
    "RMS norm": "SimplifiedLayerNormalization",
    "inverse root": "SimplifiedLayerNormalization",
    "scaled product": "FusedMatMul",
}


def loaded(models, optimise=True):
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for number, model in enumerate(models):
            paths.append(Path(folder, f"{number}.onnx"))
            model.save(paths[-1])
        return cuda_provider.load(paths, optimise)


def fusions(result):
    assert result.error is None
    return Counter({op: count for op, count in result.operators.items() if op in FUSED})


def path_of(name):
    if name == "minilm":
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return exported(*name.split("."))


def test_the_table_is_what_the_script_makes():
    code = "import engine_table as x; print(x.table(x.present_tensorrt_column()), end='')"
    options = {"cwd": ROOT / "scripts", "env": cuda_provider.environment(), "text": True}
    assert subprocess.check_output([sys.executable, "-c", code], **options) == TABLE.read_text()


@both_formats
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("minilm", {"LayerNormalization": 13, "BiasGelu": 6, "FusedMatMul": 6}),
        ("resnet-50.torchscript", {}),
        ("resnet-50.dynamo", {}),
        ("t5-small.torchscript", {"SimplifiedLayerNormalization": 13}),
        ("t5-small.dynamo", {}),
        ("flan-t5-small.torchscript", {"SimplifiedLayerNormalization": 17, "FastGelu": 8}),
        ("distilgpt2.torchscript", {"FastGelu": 6, "FusedMatMul": 6}),
        ("smollm2.torchscript", {"SimplifiedLayerNormalization": 61, "QuickGelu": 30}),
        ("smollm2.dynamo", {"SwiGLU": 30, "Split": 60, "FusedMatMul": 30}),
    ],
)
def test_a_real_model_loads_and_loses_no_fusion(name, expected, fmt):
    """With nothing kept, with a half of its units kept, and with a fifth of its nodes kept."""
    model, generator = nc.onnx.load(path := path_of(name)), random.Random(0)
    whole = frozenset().union(
        *(unit for unit in writer_for(model, "f16").units if generator.random() < 0.5)
    )
    scattered = {x.source.id for x in model.source.body.nodes if generator.random() < 0.2}
    narrowings = (narrowing_for(model, fmt, kept_ids=x) for x in (set(), whole, scattered))
    (original,) = cuda_provider.load([path])
    plain, by_unit, by_node = loaded(write(model, narrowing) for narrowing in narrowings)
    print(f"\n{name} in {fmt}: {dict(fusions(plain))}; originally {dict(fusions(original))}")
    assert fusions(plain) >= fusions(original) >= Counter(expected)
    # A gated unit's last product is in no unit, so keeping the gate alone splits that fusion.
    assert (fusions(original) - fusions(by_unit)).keys() <= {"SwiGLU"}
    assert by_node.error is None
    products = ("MatMul", "Gemm", "Conv")
    assert [plain.on_card[op] for op in products] == [original.on_card[op] for op in products]


@both_formats
def test_minilm_as_convert_repairs_it_loses_no_fusion(fmt):
    model = nc.onnx.load(path_of("minilm"))
    sentences = json.loads((ROOT / "examples" / "sentences.json").read_text())
    conversion = nc.convert(model, sentences, fmt)
    original, converted = loaded([model, conversion.model])
    print(f"\n{fmt}: {len(conversion.kept)} nodes wide; {dict(fusions(converted))}")
    assert fusions(converted) == fusions(original)


@both_formats
@pytest.mark.parametrize("operands", ["e4m3fn", "e5m2"])
@pytest.mark.parametrize("name", ["minilm", "resnet-50.torchscript"])
def test_operands_in_8_bits_load(name, fmt, operands):
    model = nc.onnx.load(path_of(name))
    narrowing = narrowing_for(model, fmt, operands=operands, peaks=20.0)
    (result,) = loaded([write(model, narrowing)])
    assert result.error is None
    assert (
        result.on_card["QuantizeLinear"]
        == operators(file_of(model, narrowing)).count("QuantizeLinear")
        > 0
    )


@both_formats
@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_is_fused_when_whole_and_loads_however_it_is_split(layer, opset, fmt):
    proto = between_products(layer, opset)
    model, (unit,) = nc.onnx.load(proto), writer_for(nc.onnx.load(proto), "f16").units
    narrowings = [narrowing_for(model, fmt, kept_ids=x) for x in (set(), unit, *splits(proto))]
    if "reciprocal" not in layer:  # A user may narrow what is kept only for the sake of fusion.
        narrowings += [
            Narrowing(as_format(fmt)).overridden(dict.fromkeys(x)) for x in splits(proto)
        ]
    original, narrow, wide, *others = loaded([model, *(write(model, x) for x in narrowings)])
    assert fusions(narrow) == fusions(wide) == fusions(original)
    assert {result.error for result in others} == {None}


@pytest.mark.parametrize("layer", ["GELU", "GELU by tanh", "RMS norm with casts"])
def test_what_the_table_keeps_out_of_bf16_for_fusion_is_not_fused_in_it(layer):
    model = nc.onnx.load(between_products(layer))
    original, narrow = loaded([model, write(model, Narrowing(as_format("bf16")))])
    assert fusions(original) - fusions(narrow)


def single_nodes():
    """ONNX's own tests of float32 nodes: as they are, and at opset 17 if they are valid there."""
    for case in cases().values():
        proto = case.proto
        if len(proto.graph.node) > 1 or not any(x.dtype == "float32" for x in case.inputs):
            continue
        for opset in {proto.opset_import[0].version, 17}:
            proto.opset_import[0].version = opset
            try:
                onnx.checker.check_model(proto, full_check=True)
                yield f"{case.name} at {opset}", nc.onnx.load(proto)
            except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, nc.Error):
                continue


@both_formats
def test_every_operator_loads_and_every_row_is_true(fmt, monkeypatch):
    """A row has the format if the node loads in it, and stays on the card if it was there."""
    models = dict(single_nodes())
    originals = dict(zip(models, loaded(models.values(), optimise=False), strict=True))
    models = {name: model for name, model in models.items() if not originals[name].error}
    written = loaded(write(x, narrowing_for(x, fmt)) for x in models.values())
    assert {name: x.error for name, x in zip(models, written, strict=True) if x.error} == {}

    with monkeypatch.context() as patch:
        patch.setattr(Engines, "lacking", lambda *_: [])
        forced = {name: write(x, narrowing_for(x, fmt)) for name, x in models.items()}
    engines, rows, wrong = Engines(as_format(fmt), engine_named(CUDA)), {}, {}
    for name, result in zip(forced, loaded(forced.values(), optimise=False), strict=True):
        file, (original,) = forced[name].source.bare, models[name].source.bare.graph.node
        op, row, opset = original.op_type, row_of(original), file.opset_import[0].version
        is_narrow = any(x.op_type == "Cast" for x in file.graph.node) and "Cast" not in op
        # A function that is expanded has no kernel, and a scatter's sums fail only when they run.
        is_expanded = not originals[name].operators[op] or not (
            result.error or result.operators[op]
        )
        if not is_narrow or is_expanded or "reduction=" in row:
            continue
        has_left = originals[name].on_card[op] > result.on_card[op]
        rows[row] = not engines.lacking(row, as_format(fmt), opset)
        if rows[row] == bool(result.error or has_left):
            wrong[name] = result.error or f"taken: {rows[row]}, left the card: {has_left}"
    print(f"\n{len(models)} files; {len(rows)} operators in {fmt}, {sum(rows.values())} taken")
    assert wrong == {}
    assert len(rows) >= 68


@both_formats
def test_a_verdict_assumes_no_fusion_that_the_provider_lacks(fmt):
    """For each written-out layer: whole, and with any one node wide."""
    models = [
        write(model, narrowing_for(model, fmt, kept_ids=kept, engine=CUDA), CUDA)
        for proto in map(between_products, LAYERS)
        for model in [nc.onnx.load(proto)]
        for kept in [(), *([x] for x in range(len(proto.graph.node)))]
    ]
    assumed = Counter()
    for model, result in zip(models, loaded(models), strict=True):
        grouping = program_of(model).grouping(engine_named(CUDA), None)
        ours = Counter(KERNELS[x.kind] for x in grouping.fused(grouping.own))
        assert ours <= fusions(result)
        assumed += ours
    assert assumed.keys() == set(KERNELS.values())
