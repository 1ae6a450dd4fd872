"""`verify` on models that people use. The exports are kept in build/models."""

import json
from pathlib import Path

import pytest
from exports import exported
from onnx_models import MINILM

import narrowcast as nc

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SENTENCES = json.loads((ROOT / "examples" / "sentences.json").read_text())
REPOSITORIES = {
    "t5-small": "google-t5/t5-small",
    "flan-t5-small": "google/flan-t5-small",
    "distilgpt2": "distilbert/distilgpt2",
}
EXPORTERS = ("torchscript", "dynamo")


def verified(name, exporter):
    transformers = pytest.importorskip("transformers")
    path = exported(name, exporter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORIES[name])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model, tokens = nc.onnx.load(path), tokenizer(SENTENCES["sentences"], padding=True)
    feeds = {name: tokens[name] for name in model.inputs}
    return model, feeds, nc.verify(model, feeds, "f16")


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ["t5-small", "flan-t5-small"])
def test_t5_fails_in_float16_at_a_square(name, exporter):
    model, feeds, report = verified(name, exporter)
    assert not report.passed
    assert (report.findings[0].op, report.findings[0].kind) == ("Pow", "overflow")
    assert all(each.kind == "overflow" and each.value < 1e20 for each in report.findings)
    keep = [node for finding in report.findings for node in finding.keep]
    assert nc.verify(model, feeds, "f16", keep=keep).passed


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_distilgpt2_passes_in_float16(exporter):
    *_, report = verified("distilgpt2", exporter)
    assert (report.passed, report.findings) == (True, [])
    assert report.agreement["output"].top1 > 0.95


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
def test_minilm_passes(fmt):
    model = nc.onnx.load(MINILM)
    report = nc.verify(model, {name: SENTENCES[name] for name in model.inputs}, fmt)
    assert (report.passed, report.findings) == (True, [])
    assert any("clamped" in note for note in report.notes)
