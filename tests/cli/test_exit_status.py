"""Status 1 is a missed tolerance. Whatever else goes wrong has another, and leaves nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.cli import main

SCRIPT = "from narrowcast.cli import main\nmain()"
"""What pip installs as `narrowcast`."""
VERIFY = "verify m.onnx --inputs x.npy --format f16"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.float32([0.1, 0.7]))
    onnx.save(model_of([node("Exp", "x", "y")], {"x": ("float32", [2])}), "m.onnx")


def shell(line, **options):
    """The status and the messages of a command, which may redirect its streams."""
    command = f"exec {sys.executable} -m narrowcast {line}"
    done = subprocess.run(command, shell=True, stderr=subprocess.PIPE, text=True, **options)
    return done.returncode, done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("line", ["--help", "--version", "formats", f"{VERIFY} --tolerance 1e-9"])
@pytest.mark.thorough
def test_a_full_output(line):
    status, errors = shell(f"{line} >/dev/full")
    assert status == 2 and "Traceback" not in errors
    assert errors.endswith("error: cannot write to standard output: No space left on device\n")


@pytest.mark.parametrize("line", ["--help", "formats"])
@pytest.mark.thorough
def test_a_closed_output(line):
    assert shell(f"{line} >&-") == (2, "error: cannot write to standard output: it is closed\n")
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        outcome = shell(line, stdout=pipe)
    assert outcome == (2, "error: cannot write to standard output: Broken pipe\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("errors", ["2>/dev/full", "2>&-"])
@pytest.mark.parametrize(("more", "status"), [("", 0), ("--tolerance 1e-9", 1), ("--keep no", 2)])
@pytest.mark.thorough
def test_messages_that_cannot_be_written_change_nothing(errors, more, status):
    assert shell(f"{VERIFY} {more} >out {errors}")[0] == status
    assert "error:" not in Path("out").read_text()


@pytest.mark.parametrize(
    "failure",
    [
        KeyError("bug"),
        EOFError(),
        typer.Abort(),
        SystemExit(1),
        SystemExit("bye"),
        BrokenPipeError(32, ""),
    ],
    ids=repr,
)
def test_any_other_failure(failure, monkeypatch, capsys):
    def load(*_, **__):
        raise failure

    monkeypatch.setattr(nc.onnx, "load", load)
    with pytest.raises(SystemExit) as ending:
        main(VERIFY.split())
    assert ending.value.code == 2
    assert ("this is a bug" in capsys.readouterr().err) == isinstance(failure, KeyError)


def started(way, module, contents):
    """The command, with a module that it imports replaced."""
    Path(f"{module}.py").write_text(contents)
    Path("narrowcast").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, *way.split(), "formats"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    )
    return done.returncode, done.stderr


@pytest.mark.parametrize("module", ["numpy", "typer"])
@pytest.mark.parametrize("way", ["-m narrowcast", "./narrowcast"])
def test_during_imports(way, module):
    assert started(way, module, "import signal; signal.raise_signal(signal.SIGINT)") == (130, "")
    status, errors = started(way, module, "raise ImportError('it is broken')")
    assert status == 2 and "it is broken" in errors


def test_a_program_that_imports_narrowcast_keeps_its_own_ctrl_c():
    Path("tool").mkdir()
    Path("tool/__init__.py").write_text("import narrowcast")
    Path("tool/__main__.py").write_text("import signal; print(signal.getsignal(signal.SIGINT))")
    command = [sys.executable, "-m", "tool", "narrowcast"]
    assert (
        "lambda" not in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("verb", ["run -o", "convert -o", "verify --html", "compile --emit asm -o"])
def test_a_signal_while_writing(verb, number, monkeypatch, capsys):
    Path("out.npz").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    handler = signal.signal(number, signal.SIG_DFL)  # nohup ignores SIGHUP.
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            main(f"{verb} out.npz m.onnx --inputs x.npy --format f16".split())
    finally:
        assert signal.signal(number, handler) == signal.SIG_DFL
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert "Traceback" not in capsys.readouterr().err
