"""The marks on an NVIDIA card, each as a ratio to PyTorch in the same run.

`--device opencl --shrink 64` rehearses it without a card, against PyTorch on the CPU.
"""

import argparse
import json
import logging
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import narrowcast as nc
from benchmarks.harness import median_seconds
from narrowcast.backends.gpu.backend import trust_in
from narrowcast.backends.gpu.cuda.libraries import absence
from narrowcast.backends.registry import finish_queued_work, open_device
from narrowcast.formats import BFLOAT16

if HAS_TORCH := find_spec("torch") is not None:
    import torch

MINILM = os.environ.get("MINILM_FILE", "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
CALLS = 10
"""Queued together, so that the host's share of one call hides behind the card's work."""


class WrongResult(Exception):
    pass


class Bench:
    def __init__(self, device, shrink):
        self.device, self.shrink = device, shrink
        self.place = device if device.startswith("cuda") else "cpu"
        instructions = open_device(device).target.matrix_instructions
        self.unit = instructions[0].unit if instructions else "h100"

    def normal(self, shape, dtype):
        """A tensor, and a copy that is ours alone, since a call waits for a shared one."""
        tensor = torch.randn(shape, device=self.place).to(dtype)
        return tensor, nc.asarray(tensor, device=self.device).copy()

    def as_tensor(self, array):
        return torch.from_dlpack(array.to_device(self.place))

    def seconds(self, contenders):
        def queued(call):
            for _ in range(CALLS):
                call()
            finish_queued_work()
            if HAS_TORCH and torch.cuda.is_available():
                torch.cuda.synchronize()

        batches = {name: lambda call=call: queued(call) for name, call in contenders.items()}
        for batch in batches.values():
            batch()
        return {name: seconds / CALLS for name, seconds in median_seconds(batches).items()}

    def race(self, title, ours, peer_name, peer, mark, work, unit):
        seconds = self.seconds({"narrowcast": ours, peer_name: peer})
        ratio = seconds[peer_name] / seconds["narrowcast"]
        verdict = f" (mark {mark}x: {'met' if ratio >= mark else 'MISSED'})" if mark else ""
        rate = f"{seconds['narrowcast'] * 1e3:.3g} ms, {work / seconds['narrowcast']:.4g} {unit}"
        print(f"{title}: {rate}, {ratio:.2f}x {peer_name}{verdict}", flush=True)

    def against_copy(self, title, function, peer, operands):
        """The copy moves as many bytes as the kernel must read and write."""
        (tensors, arrays), compiled = zip(*operands, strict=True), nc.jit(function)
        expected = peer(*tensors)
        if not torch.equal(self.as_tensor(compiled(*arrays)), expected):
            raise WrongResult(f"{title}: narrowcast's result is wrong")
        nbytes = sum(tensor.nbytes for tensor in (*tensors, expected))
        source, destination = torch.ones((2, nbytes // 2), dtype=torch.uint8, device=self.place)
        copy = "copy", lambda: destination.copy_(source)
        self.race(title, lambda: compiled(*arrays), *copy, 0.85, nbytes / 1e9, "GB/s")

    def streams(self):
        def chain(a, b, c):
            return ((a * b + c) * (a - b) + a) * b

        size = 2**28 // self.shrink**2
        operands = [self.normal(size, torch.bfloat16) for _ in range(3)]
        self.against_copy(f"bf16 chain, {size:,} values", chain, chain, operands)
        cast = (lambda x: x.astype("bf16")), torch.Tensor.bfloat16
        self.against_copy(
            f"f32 to bf16, {size:,} values", *cast, [self.normal(size, torch.float32)]
        )

    def rows(self):
        shape = (2**16 // self.shrink**2, 1024)
        (x, ours), layers = self.normal(shape, torch.bfloat16), torch.nn.functional
        for name, peer in [
            ("softmax", lambda: layers.softmax(x, -1)),
            ("layer_norm", lambda: layers.layer_norm(x, shape[1:])),
        ]:
            title, function = f"bf16 {name}, {shape[0]:,} rows", nc.jit(getattr(nc, name))
            self.require_near(title, function(ours), peer().float())
            work = 2 * x.nbytes / 1e9, "GB/s"
            self.race(title, lambda f=function: f(ours), "PyTorch", peer, None, *work)

    def require_near(self, title, result, expected):
        error = (self.as_tensor(result) - expected).norm() / expected.norm()
        if not error < 2**-8:
            raise WrongResult(f"{title}: narrowcast's result is wrong, by {error:.3g}")

    def products(self):
        size = 8192 // self.shrink
        (a, ours_a), (b, ours_b) = (self.normal((size, size), torch.bfloat16) for _ in range(2))
        torch.set_float32_matmul_precision("highest")  # No TF32.
        wide_a, wide_b = a.float(), b.float()
        expected, narrow = wide_a @ wide_b, ("PyTorch bf16", lambda: a @ b)
        has_cublas = self.place != "cpu" and not absence(open_device(self.device), "cuBLAS")
        for mode, unit, peer, mark in [
            ("default", self.unit, narrow, 0.6),
            *[("default", None, narrow, 0.95)] * has_cublas,
            ("pedantic", None, ("PyTorch float32", lambda: wide_a @ wide_b), 0.5),
        ]:
            title = f"bf16 matmul {size}^3, {f'as {unit}' if unit else mode}"
            matmul = nc.jit(lambda a, b, unit=unit: nc.matmul(a, b, accumulate=unit))
            with nc.math_mode(mode):
                result = matmul(ours_a, ours_b)
                self.require_near(title, result, expected)
                if unit or mode == "pedantic":  # The CPU takes rows from all over the product.
                    some = slice(None, None, 127)
                    on_cpu = matmul(ours_a[some].to_device("cpu"), ours_b.to_device("cpu"))
                    require_same_bits(title, result[some], on_cpu)
                trusted = trust_in(self.device).target.matrix_instructions
                if unit and not any(x.operands == BFLOAT16 for x in trusted):
                    title += ", EMULATED"
                work = 2 * size**3 / 1e12, "TFLOP/s"
                self.race(title, lambda f=matmul: f(ours_a, ours_b), *peer, mark, *work)
        if not has_cublas:
            print(f"bf16 matmul {size}^3, default: skipped, needs cuBLAS through nvmath-python")

    def minilm(self):
        try:
            original = nc.onnx.load(MINILM)
        except (OSError, ImportError) as error:
            print(f"MiniLM: skipped, needs its file: {error}")
            return
        text = (Path(__file__).parents[1] / "examples" / "sentences.json").read_text()
        rows = max(8 // self.shrink, 1)
        feeds = {name: np.array(x)[:rows] for name, x in json.loads(text).items() if "_" in name}
        moved = {name: nc.asarray(x, device=self.device) for name, x in feeds.items()}
        for unit in (None, self.unit):
            model = nc.narrow(original, "bf16", accumulate=unit)
            title = f"MiniLM in bf16, {rows} sentences, pedantic{f', as {unit}' if unit else ''}"
            with nc.math_mode("pedantic"):
                require_same_bits(title, *model(moved).values(), *model(feeds).values())
                seconds = self.seconds(
                    {
                        x: lambda m=model, y=y: m(y)
                        for x, y in [(self.device, moved), ("cpu", feeds)]
                    }
                )
            times = ", ".join(f"{each * 1e3:.3g} ms on {name}" for name, each in seconds.items())
            print(f"{title}: {times}, the CPU's bits (mark: met)", flush=True)


def require_same_bits(title, actual, expected):
    if not np.array_equal(actual.to_bits(), expected.to_bits()):
        raise WrongResult(f"{title}: the GPU's bits are not the CPU's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide each side by this")
    options = parser.parse_args()
    logging.getLogger("narrowcast").setLevel(logging.ERROR)  # What is skipped is said below.
    try:
        device = open_device(nc.asarray(0, device=options.device).device)
    except nc.Error as error:
        raise SystemExit(error) from None
    bench = Bench(device.name, options.shrink)
    parts = [bench.minilm]
    if HAS_TORCH and (bench.place == "cpu" or torch.cuda.is_available()):
        if bench.place != "cpu":
            torch.cuda.set_device(device.ordinal)
        torch.manual_seed(0)
        parts = [bench.products, bench.streams, bench.rows, *parts]
        print(f"{device.model}, {device.target.name}, PyTorch {torch.__version__} on {bench.place}")
    else:
        print("The timings against PyTorch: skipped, they need a CUDA build of it")
    failures = 0
    for part in parts:  # A card may be hard to come by, so one failure must not hide the rest.
        try:
            part()
        except (WrongResult, nc.Error) as error:
            print(f"FAILED in {part.__name__}: {error}", flush=True)
            failures += 1
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
