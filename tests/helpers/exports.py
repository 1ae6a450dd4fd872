"""Real models exported from PyTorch. Each is made once, and kept in build/models."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]  # The benchmarks import this too, without its folder on the path.


def exported(name, exporter):
    path = ROOT / "build" / "models" / f"{name}.{exporter}.onnx"
    if not path.exists():
        pytest.importorskip("transformers")
        script = ROOT / "scripts" / "export_models.py"
        subprocess.run([sys.executable, script, path.parent, path.stem], check=True)
    return path
