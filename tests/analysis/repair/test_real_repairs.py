"""The command on models that people use. With -s, it prints the table of docs/repair.md."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
import scipy.special
import tools
from exports import exported
from onnx_models import relative_error
from real_samples import SENTENCES, UNSEEN, VOICE, photo, prompt, prose, speech, tokens
from written_models import assert_same_bits, rescalings

import narrowcast as nc

pytestmark = pytest.mark.slow

MEGABYTE = 10**6


def size_of(path):
    return sum(each.stat().st_size for each in (path, Path(f"{path}.data")) if each.exists())


MEASURED = """
import atexit, sys
from pathlib import Path
from narrowcast.cli import main
status = Path("/proc/self/status")
atexit.register(lambda: print(status.read_text().split("VmHWM:")[1].split()[0], file=sys.stderr))
main()
"""
"""A child's ru_maxrss starts at its parent's size, so the command reports its own peak."""


def converted(path, sample, folder, fmt, *options):
    """What the command says with a cold kernel cache, and what it took."""
    if sys.platform != "linux":
        pytest.skip("peak memory is read from /proc")
    inputs, output = folder / "in.npz", folder / "out.onnx"
    np.savez(inputs, **sample)
    options = ["--inputs", inputs, "--format", fmt, "-o", output, "--json", *options]
    start, before = time.perf_counter(), os.times()
    process = subprocess.run(
        [sys.executable, "-c", MEASURED, "convert", path, *options, "--threads", "2"],
        env=os.environ | {"NARROWCAST_CACHE_DIR": str(folder / "kernels")},
        capture_output=True,
        text=True,
    )
    seconds, processor = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
    assert process.returncode == 0, process.stderr
    result, memory = json.loads(process.stdout), 1024 * int(process.stderr.split()[-1])
    onnx.checker.check_model(output, full_check=True)
    assert result["size"] == size_of(output)
    print(
        f"\n| {path.stem} | {fmt} | {result['metric']} | {result['before']['error']:.2g} | "
        f"{result['error']:.2g} | {len(result['kept'])} | {result['wide_product_work']:.1%} | "
        f"{result['size'] / size_of(path):.0%} | {seconds:.0f} | {processor:.0f} | "
        f"{memory / MEGABYTE:.0f} |"
    )
    assert result["error"] <= 0.8 * result["tolerance"]
    assert memory < 4 * size_of(path) + 500 * MEGABYTE
    return result | {"share": result["size"] / size_of(path)}


def repaired(path, repository, folder, fmt, tolerance):
    """Each sentence that the search has not seen is within the tolerance by itself."""
    result = converted(path, tokens(repository, SENTENCES), folder, fmt, f"--tolerance={tolerance}")
    original, written = nc.onnx.load(path), nc.onnx.load(result["output"])
    unseen = [tokens(repository, [text]) for text in UNSEEN]
    report = nc.verify(written, unseen, reference=original, tolerance=tolerance)
    print(f"unseen: {report.error:.2g}")
    assert report.passed
    onnxruntime = tools.module("onnxruntime")
    wide = onnxruntime.InferenceSession(path)
    narrow = onnxruntime.InferenceSession(result["output"]) if fmt == "f16" else None
    for feeds in ({name: x[name] for name in original.inputs} for x in unseen):
        (expected,) = wide.run(None, feeds)
        for actual in (*written(feeds).values(), *(narrow.run(None, feeds) if narrow else ())):
            assert relative_error(actual, expected) <= tolerance
    assert result["share"] < 0.55
    return result


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize(
    ("repository", "most_nodes", "most_work"),
    [
        pytest.param("google-t5/t5-small", 60, 0, marks=pytest.mark.headline),
        ("google/flan-t5-small", 100, 0.03),
    ],
)
def test_t5(repository, most_nodes, most_work, exporter, tmp_path):
    """In flan, a comma of the seventh sentence magnifies any rounding, even a product's."""
    path = exported(repository.split("/")[1], exporter)
    result = repaired(path, repository, tmp_path, "f16", 0.01)
    assert not result["before"]["passed"]
    assert len(result["kept"]) <= most_nodes
    assert result["wide_product_work"] <= most_work
    assert all(x["kind"] == "precision" for x in result["kept"] if x["op"] == "MatMul")


@pytest.mark.parametrize(
    ("texts", "exporter"), [(["hi"], "dynamo"), ([*SENTENCES[:6], SENTENCES[7]], "torchscript")]
)
def test_flan_t5_is_rescaled_with_room_for_other_text(texts, exporter):
    model = nc.onnx.load(exported("flan-t5-small", exporter))

    def feeds(texts):
        return {x: tokens("google/flan-t5-small", texts)[x] for x in model.inputs}

    conversion = nc.convert(model, feeds(texts), "f16")
    report = nc.verify(conversion.model, [feeds([text]) for text in UNSEEN], reference=model)
    print(f"{len(conversion.kept)} nodes wide; unseen: {report.error:.2g}")
    assert report.passed
    assert conversion.wide_product_work == 0
    assert len(conversion.kept) <= 100
    assert max(x.peak for x in report.operations if x.work) < 65504 / 32


@pytest.mark.parametrize(
    ("name", "exporter"),
    [("t5-small", "torchscript"), ("flan-t5-small", "dynamo"), ("distilgpt2", "dynamo")],
)
def test_a_rescaled_stream_keeps_every_bit(name, exporter):
    model, ids = nc.onnx.load(exported(name, exporter)), np.arange(100, 112)[None]
    sample = {x: ids if x == "input_ids" else np.ones_like(ids) for x in model.inputs}
    scales = rescalings(model, sample)
    stream = max(scales.freedoms, key=lambda each: len(each.constants))
    assert len(stream.constants) > 24
    rescaled = scales.writer({x: -6 * y for x, y in stream.constants.items()}).program
    assert_same_bits(rescaled(sample), model(sample))


@pytest.mark.parametrize(("fmt", "tolerance"), [("f16", 0.01), ("bf16", 0.02)])
def test_minilm(fmt, tolerance, tmp_path):
    """In bf16, this is the README's first command."""
    repository = "Xenova/all-MiniLM-L6-v2"
    path = Path(huggingface_hub.hf_hub_download(repository, "onnx/model.onnx"))
    result = repaired(path, repository, tmp_path, fmt, tolerance)
    assert result["before"]["passed"] == (fmt == "f16")
    assert result["wide_product_work"] == 0


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_distilgpt2(exporter, tmp_path):
    path = exported("distilgpt2", exporter)
    assert repaired(path, "distilbert/distilgpt2", tmp_path, "f16", 0.01)["wide_product_work"] == 0


@pytest.mark.parametrize(
    ("exporter", "fmt"), [("torchscript", "bf16"), ("torchscript", "f16"), ("dynamo", "bf16")]
)
def test_smollm2_works_far_beyond_its_prompts(exporter, fmt, tmp_path):
    path, ids = exported("smollm2", exporter), prose(4300)
    result = converted(path, prompt(ids[:44]), tmp_path, fmt)
    assert [risk["kind"] for risk in result["before"]["risks"]] == ["position"]
    assert (result["risks"], result["wide_product_work"]) == ([], 0)

    session, written = (
        tools.module("onnxruntime").InferenceSession(path),
        nc.onnx.load(result["output"]),
    )
    wide = narrow = None
    for start in range(0, len(ids), 860):
        wide = dict(
            zip(
                written.outputs,
                session.run(None, prompt(ids[start : start + 860], wide)),
                strict=True,
            )
        )
        narrow = written(prompt(ids[start : start + 860], narrow))
    p, q = (
        scipy.special.log_softmax(np.float64(x["logits"][0, -200:]), -1) for x in (wide, narrow)
    )
    divergence = (np.exp(p) * (p - q)).sum(-1).mean()
    print(f"KL around position 4,200: {divergence:.2g}")
    assert divergence < 0.01


def test_smollm2_on_a_long_prompt(tmp_path):
    path = exported("smollm2", "torchscript")
    assert not converted(path, prompt(prose(331)), tmp_path, "bf16")["before"]["passed"]


@pytest.mark.parametrize("metric", ["default", "boxes"])
def test_detr(metric, tmp_path):
    path = exported("detr", "torchscript")
    result = converted(path, photo("astronaut", 512), tmp_path, "f16", f"--metric={metric}")
    assert result["figures"]["detections"] > 0
    assert metric == "default" or result["wide_product_work"] == 0


def test_a_voice(tmp_path):
    path = Path(huggingface_hub.hf_hub_download("rhasspy/piper-voices", VOICE))
    sample = speech("ðə fˈɛɹi lˈiːvz æt sˈɛvən, sˌoʊ wiː ʃˌʊd biː æt ðə hˈɑːɹbɚ.")  # noqa: RUF001
    result = converted(path, sample, tmp_path, "f16", "--metric=spectrum")
    assert len(result["kept"]) < 200
    assert result["wide_product_work"] < 0.05
    unseen = speech("hˈɛvi snˈoʊ klˈoʊzd ðə mˈaʊntɪn pˈæs.")  # noqa: RUF001
    written, original = nc.onnx.load(result["output"]), nc.onnx.load(path)
    assert nc.verify(written, unseen, reference=original, metric="spectrum").passed
