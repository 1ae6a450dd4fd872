"""`verify` on models that people use. The exports are kept in build/models."""

import huggingface_hub
import numpy as np
import pytest
import tools
from exports import exported
from onnx_models import MINILM
from real_samples import SENTENCES, UNSEEN, photo, prompt, prose, tokens

import narrowcast as nc

pytestmark = pytest.mark.slow

EXPORTERS = ("torchscript", "dynamo")
MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "repository",
    [pytest.param("google-t5/t5-small", marks=pytest.mark.headline), "google/flan-t5-small"],
)
def test_t5_fails_in_float16_at_a_square(repository, exporter):
    model = nc.onnx.load(exported(repository.split("/")[1], exporter))
    feeds = tokens(repository, SENTENCES)
    report = nc.verify(model, feeds, "f16")
    assert (report.passed, report.risks) == (False, [])
    assert (report.findings[0].op, report.findings[0].kind) == ("Pow", "overflow")
    assert all(each.value < 1e20 for each in report.findings), "a mask is blamed"
    # flan-t5's attention scores reach 21, where float16 is too coarse for one token in a batch.
    others = [each for each in report.findings if each.kind != "overflow"]
    assert all("flan" in repository and (x.kind, x.op) == ("precision", "Add") for x in others)
    assert nc.verify(model, feeds, "f16", keep=report.keep).passed


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_distilgpt2_passes_in_float16(exporter):
    model = nc.onnx.load(exported("distilgpt2", exporter))
    report = nc.verify(model, tokens("distilbert/distilgpt2", SENTENCES), "f16")
    assert (report.passed, report.findings, report.risks) == (True, [], [])
    assert report.agreement["output"].top1 > 0.95


def test_distilgpt2_fails_with_e5m2_operands_although_its_logits_are_near():
    model = nc.onnx.load(exported("distilgpt2", "dynamo"))
    feeds = tokens("distilbert/distilgpt2", SENTENCES)
    default, l2 = (
        nc.sweep(model, feeds, "f16", operands="e5m2", metric=x)["f16"] for x in (None, "l2")
    )
    assert (default.passed, l2.passed) == (False, True)
    assert default.figures["mean KL"] > 0.3


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
def test_minilm_passes(fmt):
    samples = [tokens(MINILM_REPOSITORY, texts) for texts in (SENTENCES, UNSEEN, ["Yes."])]
    report = nc.verify(nc.onnx.load(MINILM), samples, fmt)
    assert (report.passed, report.findings, report.risks) == (True, [], [])
    assert any("clamped" in note for note in report.notes)


def test_resnet_passes_in_float16():
    samples = [photo(name, 224) for name in ("astronaut", "colorwheel")]
    samples = [{name: x[..., :224, :224] for name, x in each.items()} for each in samples]
    assert nc.verify(nc.onnx.load(exported("resnet-50", "torchscript")), samples, "f16").passed


def test_minilm_with_four_bits_is_judged_against_its_original(tmp_path):
    quantizer = tools.module("onnxruntime.quantization.matmul_nbits_quantizer")
    path = huggingface_hub.hf_hub_download(MINILM_REPOSITORY, "onnx/model.onnx")
    job = quantizer.MatMulNBitsQuantizer(tools.module("onnx").load(path), block_size=32)
    job.process()
    small, feeds = nc.onnx.load(job.model.model), tokens(MINILM_REPOSITORY, SENTENCES)
    alone = nc.verify(small, feeds, "f16")
    assert str(alone).splitlines()[0].endswith("its quantised weights were not judged")
    report = nc.verify(small, feeds, reference=nc.onnx.load(path))
    assert (report.passed, report.findings[0].kind) == (False, "reference")
    assert 0.9 < report.figures["worst cosine"] < 0.99


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_smollm2_fails_in_bfloat16_at_the_product_of_its_angles(exporter):
    model, feeds = nc.onnx.load(exported("smollm2", exporter)), prompt(prose(331))
    report = nc.verify(model, feeds, "bf16")
    (finding,) = report.findings
    assert (finding.op, finding.layer, list(report.outputs)) == (
        "Mul",
        "model/model/rotary_emb",
        ["logits"],
    )
    repaired = nc.verify(model, feeds, "bf16", keep=finding.keep)
    assert (repaired.passed, repaired.risks) == (True, [])


def test_detr_passes_in_float16_by_its_boxes():
    model = nc.onnx.load(exported("detr", "torchscript"))
    samples = [photo(name, 512) for name in ("astronaut", "coffee", "chelsea")]
    report = nc.verify(model, samples, "f16", metric="boxes")
    print(report)
    assert report.passed
    assert report.figures["detections"] >= 4


def test_a_reranker_ties_and_reorders_its_scores_in_bfloat16():
    model = nc.onnx.load(exported("reranker", "torchscript"))
    pairs = [("When does the boat go?", text) for text in (*SENTENCES, *UNSEEN)]
    batch = tokens("cross-encoder/ms-marco-MiniLM-L6-v2", pairs)
    samples = [{name: x[at : at + 1] for name, x in batch.items()} for at in range(len(pairs))]
    assert nc.verify(model, samples, "bf16").suggested_metric == "ranking"
    scores = np.asarray(nc.narrow(model, "bf16")(batch)["logits"]).ravel().tolist()
    for given in (batch, samples):
        report = nc.verify(model, given, "bf16", metric="ranking")
        print(report)
        assert (report.passed, report.figures["reordered"] > 0) == (False, True)
        assert report.findings[0].node == "/model/classifier/Gemm"
        assert not any("give error 0. " in each.message for each in report.findings)
    assert report.figures["tied"] > 0 < sum(scores.count(x) > 1 for x in scores)
