"""Ctrl-C ends a command at once, quietly, and with nothing half written."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import graph_of, model_of, node

from narrowcast.cli import main

ANNOUNCING = """
import signal
from narrowcast.cli import main
from narrowcast.backends.cpu.runtime.executable import Executable

def run(*arguments, run=Executable._run):
    print("running", flush=True)
    Executable._run = run
    run(*arguments)

Executable._run = run
signal.alarm(120)  # If it never says so, the test fails rather than waits.
main()
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones(4, np.float32))
    Path("out.npz").write_text("old")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_during_a_run_that_would_never_end():
    carried = {"trip": ("int64", []), "go": ("bool", []), "a": ("float32", [4])}
    body = graph_of([node("Cos", "a", "b")], carried, ["go", "b"])
    loop = node("Loop", "trips yes x", "y", body=body)
    weights = {"trips": 2**62, "yes": True}
    onnx.save(model_of([loop], {"x": ("float32", [4])}, weights=weights), "m.onnx")
    before = contents()
    with subprocess.Popen(
        [sys.executable, "-c", ANNOUNCING, "run", "m.onnx", "--inputs", "x.npy", "-o", "out.npz"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    ) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            process.send_signal(signal.SIGINT)
            assert (*process.communicate(timeout=60), process.returncode) == (b"", b"", 130)
        finally:
            process.kill()
    assert contents() == before


@pytest.mark.parametrize(
    "verb", ["run -o", "convert -o", "verify --html", "compile --emit graph -o"]
)
def test_during_a_write(verb, monkeypatch, capsys):
    onnx.save(model_of([node("Neg", "x", "y")], {"x": ("float32", [4])}), "m.onnx")
    before = contents()
    monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(SystemExit, match="130"):
        main(f"{verb} out.npz m.onnx --inputs x.npy --format f16".split())
    said = capsys.readouterr().err.splitlines()
    assert contents() == before
    assert {line.split()[0] for line in said} <= {"measuring", "trying", "converting,", "checking"}
