"""onnxruntime's real CUDA provider on a machine with no card.

It runs over stand-ins for NVIDIA's libraries, whose functions do nothing but describe an H100 and
hand out host memory. So it loads, partitions and optimises a model as it would on a card, and
computes nothing. onnxruntime-gpu replaces onnxruntime's files, so it has a folder and a process of
its own: this file, run as a script.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import onnx
from paths import ROOT

VERSION = "1.32.0"
FOLDER = ROOT / "build" / f"onnxruntime-gpu-{VERSION}"
PROVIDER = "CUDAExecutionProvider"

_WORKING = r"""
#include <stdlib.h>
#include <string.h>
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaGetDeviceProperties(char *properties, int device) {  // Offsets in CUDA 13's structure.
    memset(properties, 0, 1008);
    *(int *)(properties + 308) = 32;  // warpSize
    *(int *)(properties + 320) = 1024;  // maxThreadsPerBlock
    *(int *)(properties + 360) = 9;  // major
    *(int *)(properties + 384) = 132;  // multiProcessorCount
    return 0;
}
int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = 80ul << 30; return 0; }
int cudaMalloc(void **memory, size_t size) { return posix_memalign(memory, 256, size); }
int cudaMallocHost(void **memory, size_t size) { return posix_memalign(memory, 256, size); }
int cudaFree(void *memory) { free(memory); return 0; }
int cudaFreeHost(void *memory) { free(memory); return 0; }
const char *cudaGetErrorName(int error) { return "stand-in"; }
const char *cudaGetErrorString(int error) { return "stand-in"; }
"""


class Loaded(NamedTuple):
    error: str | None
    operators: Counter
    """Of the model that the provider has optimised."""
    on_card: Counter
    """The operators that it took, before most of its fusions. The others are left to the CPU."""


def load(paths, optimise=True):
    """What the provider makes of each file."""
    command = [sys.executable, __file__, str(int(optimise)), *map(str, paths)]
    done = subprocess.run(command, env=environment(), check=True, stdout=subprocess.PIPE)
    reports = map(json.loads, done.stdout.splitlines())
    return [Loaded(error, *map(Counter, counts)) for error, *counts in reports]


@functools.cache
def environment():
    """For a process that is to import onnxruntime-gpu, which is installed if need be."""
    import tools

    tools.require(sys.platform == "linux", "Linux")
    compiler, lister = tools.program("gcc"), tools.program("readelf")
    if not FOLDER.exists():
        FOLDER.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER.parent) as temporary:
            target, package = Path(temporary, "target"), f"onnxruntime-gpu=={VERSION}"
            install = ["pip", "install", "--quiet", "--no-deps", "--target", target, package]
            tools.require(not subprocess.run([sys.executable, "-m", *install]).returncode, package)
            _compile_stand_ins(target, compiler, lister)
            with suppress(OSError):  # Another process was faster.
                target.rename(FOLDER)
    paths = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths, "LD_LIBRARY_PATH": str(FOLDER)}


def _compile_stand_ins(folder, compiler, lister):
    """Each library that the providers need, with each function that they import from it.

    The registry of kernels cannot be listed without TensorRT's provider.
    """
    capi = folder / "onnxruntime" / "capi"
    providers = [capi / f"libonnxruntime_providers_{name}.so" for name in ("cuda", "tensorrt")]
    listing = subprocess.check_output([lister, "--wide", "-d", "--dyn-syms", *providers], text=True)
    imported = re.findall(r"FUNC +GLOBAL +DEFAULT +UND (\w+)@?(\S*)", listing)
    for library in set(re.findall(r"\[(lib(?:cu|nv).*)\]", listing)):
        names = {name for name, origin in imported if origin in (library, "")}
        working = _WORKING if library.startswith("libcudart") else ""
        idle = [f"long {x}() {{ return 0; }}" for x in names if f"{x}(" not in working]
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver", "-xc", "-"]
        command = [compiler, *options, "-o", folder / library]
        subprocess.run(command, input="\n".join([working, *idle]), text=True, check=True)


def _report(path, optimise):
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)

    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level = 4
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimise else levels.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/optimised.onnx"
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, "weights")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            session = onnxruntime.InferenceSession(path, options, [PROVIDER], enable_fallback=False)
        except Exception as error:
            return str(error), [], []
        assert PROVIDER in session.get_providers()
        graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
        parts = (x for x in session.get_provider_graph_assignment_info() if x.ep_name == PROVIDER)
        on_card = [node.op_type for part in parts for node in part.get_nodes()]
        return None, [node.op_type for node in graph.node], on_card


if __name__ == "__main__":
    for path in sys.argv[2:]:
        print(json.dumps(_report(path, sys.argv[1] == "1")), flush=True)
