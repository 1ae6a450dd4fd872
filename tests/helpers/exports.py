"""Real models as ONNX files. Each is made once, and kept in build/models."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]  # The benchmarks import this too, without its folder on the path.


def exported(name, exporter):
    path = ROOT / "build" / "models" / f"{name}.{exporter}.onnx"
    if not path.exists():
        is_fused = exporter in ("fused", "int4")
        pytest.importorskip("safetensors" if is_fused else "transformers")
        script = ROOT / "scripts" / ("export_decoder.py" if is_fused else "export_models.py")
        names = [] if is_fused else [path.stem]
        subprocess.run([sys.executable, script, path.parent, *names], check=True)
    return path
