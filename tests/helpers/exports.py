"""Real models exported from PyTorch. Each is made once, and kept in build/models."""

import subprocess
import sys

import pytest
from paths import ROOT


def exported(name, exporter):
    path = ROOT / "build" / "models" / f"{name}.{exporter}.onnx"
    if not path.exists():
        pytest.importorskip("transformers")
        script = ROOT / "scripts" / "export_models.py"
        subprocess.run([sys.executable, script, path.parent, name], check=True)
    return path
