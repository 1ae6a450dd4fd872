"""Write the table of the operators that each engine takes, and in which types.

Usage: engine_table.py [OPERATORS.md]. onnxruntime's columns come from the registry of kernels in
onnxruntime-gpu, which is installed under build/. TensorRT's comes from docs/operators.md of
github.com/onnx/onnx-tensorrt, and stays as it is if that file is not given.
"""

import itertools
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx

import narrowcast.frontends.onnx.operators  # noqa: F401  (fills the table of operators)
from narrowcast.frontends.onnx.read.functions import find_schema, function_versions
from narrowcast.frontends.onnx.read.reading import OLDEST_OPSET
from narrowcast.frontends.onnx.read.registry import OPERATORS
from narrowcast.frontends.onnx.write.engines import TABLE, read_rows, row_name
from narrowcast.transforms.precision.engines import ENGINES

CPU, CUDA, TENSORRT = ENGINES
FLOATS = {"f32": "tensor(float)", "f16": "tensor(float16)", "bf16": "tensor(bfloat16)"}
CODES = {"e4m3fn": "tensor(float8e4m3fn)", "e5m2": "tensor(float8e5m2)"}
TENSORRT_TYPES = {"FP32": "f32", "FP16": "f16", "BF16": "bf16"}
OPEN_ENDED = 2**31 - 1
WIDTHS = (30, 19, 20, 0)

HEADING = """\
# The types in which each engine takes each operator. scripts/engine_table.py writes this file, and
# docs/engines.md explains it. `f16:12-` is f16 from opset 12 on; a type alone is for every opset.
# onnxruntime {version}
"""

REDUCTIONS = ("add", "mul", "max", "min")
UNLISTED = {
    # The CPU's scatters load in 16 bits, and then fail to run. CUDA's sums may take bf16 for f16.
    **{f"ScatterND reduction={x}": ("f32", "f32 f16", "") for x in REDUCTIONS},
    "ScatterElements reduction=add": ("f32", "f32 f16", "f32 f16 bf16"),
    "ScatterElements reduction=mul": ("f32", "f32 f16", "f32 f16 bf16"),
    "ScatterElements reduction=max": ("f32 f16", "f32 f16", "f32 f16 bf16"),
    "ScatterElements reduction=min": ("f32 f16", "f32 f16", "f32 f16 bf16"),
    # The CUDA provider leaves these to the CPU.
    "ArgMax select_last_index=1": ("f32 f16", "f32 f16", "f32 f16 bf16"),
    "ArgMin select_last_index=1": ("f32 f16", "f32 f16", "f32 f16 bf16"),
    # The CUDA provider finds these by their constants, and does not read those in bf16.
    "fused GELU": ("f32 f16", "f32 f16", "f32 f16 bf16"),
    "fused inverse root": ("f32 f16", "f32 f16", "f32 f16 bf16"),
}
"""What no registry says. The tests try these, apart from the scatters outside the CPU."""

TENSORRT_CORRECTIONS = {
    "ConvTranspose": "f32 f16",  # Listed in bf16, but the builder finds no kernel for it.
    "QuantizeLinear": "f32 f16 bf16 e4m3fn",  # The only FP8 that the parser knows.
}


class Registry:
    def __init__(self) -> None:
        from onnxruntime.capi import onnxruntime_pybind11_state as state

        self._kernels, self._schemas = defaultdict(list), defaultdict(list)
        for kernel in state.get_all_opkernel_def():
            self._kernels[kernel.provider, kernel.domain, kernel.op_name].append(kernel)
        for schema in sorted(state.get_all_operator_schema(), key=lambda x: x.since_version):
            self._schemas[schema.domain, schema.name].append(schema)
        newest = max(x[-1].since_version for (domain, _), x in self._schemas.items() if not domain)
        self._opsets = range(OLDEST_OPSET, newest + 1)

    def cells(self, domain: str, op: str) -> tuple[str, str]:
        """For the CPU provider, and for the CUDA provider."""
        cpu, cuda = [], []
        for name, tensor in (FLOATS | (CODES if op == "QuantizeLinear" else {})).items():
            defined = {}
            for opset in self._opsets:
                schemas = [x for x in self._schemas[domain, op] if x.since_version <= opset]
                if schemas and _defines(schemas[-1], tensor):
                    defined[opset] = schemas[-1]
            for cell, takes in ((cpu, self._on_cpu), (cuda, self._on_cuda)):
                taken = [opset for opset, x in defined.items() if takes(x, tensor)]
                cell += [_entry(name, taken, list(defined))] if taken else []
        return " ".join(cpu), " ".join(cuda)

    def _on_cpu(self, schema: Any, tensor: str) -> bool:
        """The provider casts f16 to float32 where it has no kernel, and expands a function."""
        tensors = {tensor, FLOATS["f32"]} if tensor == FLOATS["f16"] else {tensor}
        standard = find_schema(schema.domain, schema.name, schema.since_version)
        expands = FLOATS["f32"] in tensors and standard and function_versions(standard)
        return bool(expands) or any(self._has("CPU", schema, each) for each in tensors)

    def _on_cuda(self, schema: Any, tensor: str) -> bool:
        """A node with no kernel runs on the CPU. That counts only if it does so in float32 too."""
        if self._has("CUDA", schema, tensor):
            return True
        return not self._has("CUDA", schema, FLOATS["f32"]) and self._on_cpu(schema, tensor)

    def _has(self, provider: str, schema: Any, tensor: str) -> bool:
        """Whether a kernel of this version has the type for all its float inputs, or its codes."""
        for kernel in self._kernels[f"{provider}ExecutionProvider", schema.domain, schema.name]:
            first, last = kernel.version_range
            version, types = schema.since_version, kernel.type_constraints
            if first != version and not first < version <= last < OPEN_ENDED:
                continue
            if tensor in CODES.values():
                chosen = [types[schema.outputs[0].typeStr]]
            else:
                chosen = _of_floats(schema.inputs, types) or _of_floats(schema.outputs, types)
            if chosen and all(tensor in each for each in chosen):
                return True
        return False


def _defines(schema: Any, tensor: str) -> bool:
    """An operator that was withdrawn is written as its successor."""
    parameters = (*schema.inputs, *schema.outputs)
    return not schema.deprecated and any(tensor in x.types for x in parameters)


def _of_floats(parameters: list[Any], types: dict[str, list[str]]) -> list[list[str]]:
    """A kernel's types for each of these parameters for which it has any float.

    The scales of a quantized cache are float32 in every kernel.
    """
    found = [types.get(x.typeStr, []) for x in parameters if x.typeStr != "T_KV_SCALE"]
    return [each for each in found if not set(each).isdisjoint(FLOATS.values())]


def _entry(name: str, taken: list[int], defined: list[int]) -> str:
    if taken == defined:
        return name
    runs = [list(x) for is_taken, x in itertools.groupby(defined, taken.__contains__) if is_taken]
    ranges = (f"{run[0]}-{'' if run[-1] == defined[-1] else run[-1]}" for run in runs)
    return f"{name}:{','.join(ranges)}"


def tensorrt_column(page: str) -> dict[str, str]:
    rows = re.findall(r"^\| (\w+) +\| Y +\|([^|\n]*)", page, re.MULTILINE)
    column = {
        op: " ".join(y for x, y in TENSORRT_TYPES.items() if x in types) for op, types in rows
    }
    return column | TENSORRT_CORRECTIONS


def table(tensorrt: dict[str, str]) -> str:
    import onnxruntime

    registry = Registry()
    standard = {("", x.name) for x in onnx.defs.get_all_schemas() if not x.domain}
    rows = {"operator": tuple(ENGINES)}
    for domain, op in sorted((standard | OPERATORS.keys()) - {("", "Constant")}):
        name = row_name(domain, op)
        if any(cells := (*registry.cells(domain, op), tensorrt.get(name, ""))):
            rows[name] = cells
    lines = [(name, *cells) for name, cells in (rows | UNLISTED).items()]
    text = "".join(" | ".join(map(str.ljust, x, WIDTHS)).rstrip() + "\n" for x in lines)
    return HEADING.format(version=onnxruntime.__version__) + text


def present_tensorrt_column() -> dict[str, str]:
    return {name: cells[TENSORRT] for name, cells in read_rows().items()}


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
    import cuda_provider

    if os.environ.get("LD_LIBRARY_PATH") != str(cuda_provider.FOLDER):
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=cuda_provider.environment()))
    pages = [Path(path).read_text() for path in sys.argv[1:]]
    TABLE.write_text(table(tensorrt_column(*pages) if pages else present_tensorrt_column()))


if __name__ == "__main__":
    main()
