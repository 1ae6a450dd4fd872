"""The examples run as a user runs them, and show what they claim to."""

import os
import re
import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tools
from bits import assert_same_bits
from decoders import VOCABULARY, first_feeds, small_decoder
from onnx_models import onnxruntime_session
from paths import ROOT

import narrowcast as nc

EXAMPLES = ROOT / "examples"


def run(name, plot):
    pytest.importorskip("matplotlib")
    command = [sys.executable, "-W", "error:::narrowcast", EXAMPLES / name, plot]
    environment = os.environ | {"MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stdout
    assert plot.read_bytes().startswith(b"\x89PNG")
    return result.stdout


@pytest.mark.thorough
def test_digits(tmp_path):
    pytest.importorskip("sklearn")
    output = run("digits.py", tmp_path / "digits.png")
    rows = re.findall(r"^(.+): training loss (\S+), test accuracy (\S+)%", output, re.MULTILINE)
    loss, accuracy = ({row[0]: float(row[at]) for row in rows} for at in (1, 2))
    assert len(rows) == 5 and min(accuracy.values()) > 90 and accuracy["f32"] > 95
    for name in ("bf16, stochastic updates", "f16, loss scaling", "fp8 matmuls"):
        assert abs(accuracy[name] - accuracy["f32"]) <= 1
        assert loss[name] < loss["bf16"] / 2


def test_heat(tmp_path):
    output = run("heat.py", tmp_path / "heat.png")
    rows = re.findall(r"(\d+) bits: error (\S+) to nearest, (\S+) stochastic", output)
    nearest, stochastic = ({int(row[0]): float(row[at]) for row in rows} for at in (1, 2))
    assert nearest[10] > 0.4 > 20 * stochastic[10]
    assert max(nearest[24], stochastic[24]) < 2e-5


def test_from_c(tmp_path):
    script, program = EXAMPLES / "from_c.py", tmp_path / "classify"
    subprocess.run([sys.executable, script, tmp_path], check=True)
    compiler = [tools.program("cc", "clang-22"), "-Wall", "-Werror", "-I", tmp_path]
    sources = [EXAMPLES / "from_c.c", tmp_path / "classify.o"]
    subprocess.run([*compiler, *sources, "-lm", "-o", program], check=True)
    *chances, failure = subprocess.check_output([program], text=True).splitlines()

    classify = nc.jit(runpy.run_path(str(script))["classify"].function, device="reference")
    expected = classify(np.int32([1, 4, 7]), nc.asarray(0.5, "bf16"))["chances"]
    assert_same_bits(np.float32([line.split()[-1] for line in chances]), expected)
    assert failure.endswith("status 1")


def run_decoder(name, folder, *arguments):
    tokenizers = tools.module("tokenizers")
    words = {f"w{number}": number for number in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    files = folder / "decoder.onnx", folder / "tokenizer.json"
    onnx.save(small_decoder(), files[0])
    tokenizer.save(str(files[1]))
    command = [sys.executable, EXAMPLES / name, *files, *arguments]
    environment = os.environ | {"PYTHONUTF8": "1", "COLUMNS": "100"}
    return subprocess.check_output(command, encoding="utf-8", env=environment)


@pytest.mark.slow
def test_cards(tmp_path):
    output = run_decoder("cards.py", tmp_path, "w3 w17 w4 w9", "--format", "f16")
    models = (
        nc.narrow(nc.onnx.load(small_decoder()), "f16", accumulate=x) for x in ("a100", "h100")
    )
    first, second = (np.asarray(x(first_feeds([[3, 17, 4, 9]]))["logits"]) for x in models)
    assert f"{np.sum(first != second):,} of {first.size:,} logits differ" in output
    rows = re.findall(r"^ *([\d,]+) +(\S+)% +(\S+)% +(\S+)% *$", output, re.MULTILINE)
    _, promoted, fast, on_b200 = np.array([row[-4:] for row in rows]).T
    assert len(rows) == 5 and max(promoted.astype(float)) < 0.1 > max(on_b200.astype(float))
    assert sorted(fast, key=float) == list(fast) and float(fast[-1]) > 10


@pytest.mark.thorough
@pytest.mark.parametrize("fmt", ["f32", "e5m2"])
def test_generate(fmt, tmp_path):
    output = run_decoder("generate.py", tmp_path, "w3 w17", "--tokens=6", "--to", fmt)
    session, tokens = onnxruntime_session(small_decoder()), [3, 17]
    while len(tokens) < 8:
        tokens.append(session.run(["logits"], first_feeds([tokens]))[0][0, -1].argmax())
    wide, narrow = (cell.split() for cell in re.search("│(.*)│(.*)│", output).groups())
    assert wide == [f"w{token}" for token in tokens]
    if fmt == "f32":
        assert narrow == wide and "agree on all 6 tokens" in output
    else:
        parting = 1 + int(re.search(r"part at token (\d+)", output)[1])
        assert narrow[:parting] == wide[:parting] and narrow[parting] != wide[parting]
