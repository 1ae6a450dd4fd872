"""NVIDIA's own cuDNN takes our graphs, and has an engine for each among those that we admit."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import tools
from backends.gpu.cuda import real_cudnn
from paths import ROOT

PACKAGES = [
    "nvidia-cudnn-cu13==9.29.*",
    *(f"nvidia-{name}==13.*" for name in ("cublas", "cuda-runtime", "cuda-nvrtc")),
]
FOLDER = ROOT / "build" / "cudnn-9.29"


@pytest.fixture(scope="module")
def environment():
    """The libraries take 2 GB, so they have a folder of their own, filled at first use."""
    tools.module("cudnn")
    if not FOLDER.exists():
        FOLDER.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
            target = Path(scratch, "site")
            install = ["pip", "install", "--quiet", "--no-deps", "--target", target, *PACKAGES]
            tools.require(not subprocess.run([sys.executable, "-m", *install]).returncode, "cuDNN")
            with suppress(OSError):  # Another process was faster.
                target.rename(FOLDER)
    libraries = os.pathsep.join(map(str, FOLDER.glob("nvidia/*/lib")))
    paths = os.pathsep.join([str(FOLDER), *sys.path])
    return os.environ | {"PYTHONPATH": paths, "LD_LIBRARY_PATH": libraries}


@pytest.mark.slow
@pytest.mark.parametrize("capability", real_cudnn.CARDS)
def test_every_plan_is_built(environment, capability, tmp_path):
    """A runtime of CUDA 12 is on the path too, as beside an older PyTorch, and must be left."""
    old = ["-shared", "-xc", "-", "-o", tmp_path / "libcudart.so.12"]
    subprocess.run([tools.program("gcc"), *old], input=b"", check=True)
    paths = {"LD_LIBRARY_PATH": f"{tmp_path}{os.pathsep}{environment['LD_LIBRARY_PATH']}"}
    command = [sys.executable, real_cudnn.__file__, str(capability)]
    done = subprocess.run(command, env=environment | paths, capture_output=True, text=True)
    count = len(real_cudnn.GEOMETRIES) * len(real_cudnn.KINDS)
    assert (done.stdout, "libcudart" in done.stderr) == (f"{count} built\n", False), done.stderr
