"""`scripts/check_gpu.py` tells the truth about a run, however that ends."""

import ctypes.util
import runpy
import subprocess
import sys

import pytest
import tools
from paths import ROOT

SCRIPT = ROOT / "scripts" / "check_gpu.py"
TESTS = """
import time, pytest
def test_passes(): pass
def test_fails(): assert False, "wrong bits"
@pytest.mark.parametrize("n", [0, 1])
def test_skips(n): pytest.skip("needs cuDNN")
def test_hangs(): time.sleep(600)
"""


@pytest.mark.thorough
def test_a_run_that_is_stopped_keeps_its_outcomes(tmp_path, monkeypatch, capsys):
    script = runpy.run_path(SCRIPT)
    (tmp_path / "test_some.py").write_text(TESTS)
    session, wait = script["Session"](tmp_path, None), subprocess.Popen.wait

    def until_it_hangs(process, timeout=None):
        """The deadline, whenever the tests before the last are done."""
        while timeout and (tmp_path / "shared.jsonl").read_text().count("\n") < 4:
            with pytest.raises(subprocess.TimeoutExpired):
                wait(process, 0.1)
        return wait(process, timeout and 0.1)

    monkeypatch.setattr(subprocess.Popen, "wait", until_it_hangs)
    script["print_outcomes"](session.test("shared", tmp_path / "test_some.py"))
    page = capsys.readouterr().out
    assert page.startswith("Tests: 1 passed, 2 failed, 2 skipped")
    for part in ("test_fails: AssertionError: wrong bits", "2 skipped: needs cuDNN", "out of time"):
        assert part in page


@pytest.mark.thorough
def test_without_a_card_it_says_so_and_fails(tmp_path):
    tools.module("cuda.bindings")
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has the driver")
    command = [sys.executable, SCRIPT, "--logs", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "needs NVIDIA's driver" in done.stdout.splitlines()[1]
