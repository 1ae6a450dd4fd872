"""Damaged models, names and numbers give a result or one of our errors, and never hang or crash."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits its address space")


@pytest.mark.parametrize(
    ("kind", "count", "device"),
    [
        ("structure", 400, "reference"),
        ("file", 400, "reference"),
        ("text", 1000, "reference"),
        pytest.param("structure", 3000, "reference", marks=pytest.mark.slow),
        pytest.param("structure", 500, "cpu", marks=pytest.mark.slow),
        pytest.param("extreme", 2214, "cpu", marks=pytest.mark.slow),
        pytest.param("file", 5000, "reference", marks=pytest.mark.slow),
        pytest.param("text", 20_000, "reference", marks=pytest.mark.slow),
    ],
)
@pytest.mark.thorough
def test_fuzz(kind, count, device):
    script = Path(__file__).with_name("fuzz.py")
    command = [sys.executable, script, kind, "0", str(count), "--device", device]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    counts = json.loads(finished.stdout.splitlines()[-1])
    assert "fault" not in counts, finished.stdout
    assert min(counts["ran"], counts["refused"]) > count / 10, "the damage is too heavy or light"
