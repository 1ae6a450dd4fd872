"""The marks on an NVIDIA card, each as a ratio to PyTorch in the same run.

`--device opencl --shrink 64` rehearses it without a card, against PyTorch on the CPU.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import narrowcast as nc
from benchmarks.harness import median_seconds
from narrowcast.backends.registry import finish_queued_work, open_device

CALLS = 10
"""Queued together, so that the host's share of one call hides behind the card's work."""


class Bench:
    def __init__(self, device, shrink):
        self.device, self.shrink = device, shrink
        self.place = device if device.startswith("cuda") else "cpu"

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
            getattr(torch, self.place.partition(":")[0]).synchronize()

        batches = {name: lambda call=call: queued(call) for name, call in contenders.items()}
        for batch in batches.values():
            batch()
        return {name: seconds / CALLS for name, seconds in median_seconds(batches).items()}

    def race(self, title, ours, peer_name, peer, mark, work, unit):
        seconds = self.seconds({"narrowcast": ours, peer_name: peer})
        ratio = seconds[peer_name] / seconds["narrowcast"]
        verdict = "met" if ratio >= mark else "MISSED"
        print(f"{title}: {ratio:.2f}x {peer_name} (mark {mark}x: {verdict})")
        for name, each in seconds.items():
            print(f"    {name:<24}{each * 1e3:10.3f} ms {work / each:10.4g} {unit}", flush=True)

    def against_copy(self, title, function, peer, operands):
        """The copy moves as many bytes as the kernel must read and write."""
        (tensors, arrays), compiled = zip(*operands, strict=True), nc.jit(function)
        expected = peer(*tensors)
        if not torch.equal(self.as_tensor(compiled(*arrays)), expected):
            raise SystemExit(f"{title}: narrowcast's result is wrong")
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

    def products(self):
        size, matmul = 8192 // self.shrink, nc.jit(np.matmul)
        (a, ours_a), (b, ours_b) = (self.normal((size, size), torch.bfloat16) for _ in range(2))
        torch.set_float32_matmul_precision("highest")  # No TF32.
        wide_a, wide_b = a.float(), b.float()
        expected = wide_a @ wide_b
        for mode, name, peer, mark in [
            ("default", "PyTorch bf16", lambda: a @ b, 0.95),
            ("pedantic", "PyTorch float32", lambda: wide_a @ wide_b, 0.5),
        ]:
            title, work = f"bf16 matmul {size}^3, {mode}", (2 * size**3 / 1e12, "TFLOP/s")
            with nc.math_mode(mode):
                error = (self.as_tensor(matmul(ours_a, ours_b)) - expected).norm() / expected.norm()
                if not error < 2**-8:
                    raise SystemExit(f"{title}: narrowcast's result is wrong, by {error:.3g}")
                self.race(title, lambda: matmul(ours_a, ours_b), name, peer, mark, *work)

    def minilm(self):
        text = (Path(__file__).parents[1] / "examples" / "sentences.json").read_text()
        rows = max(8 // self.shrink, 1)
        feeds = {name: np.array(x)[:rows] for name, x in json.loads(text).items() if "_" in name}
        moved = {name: nc.asarray(x, device=self.device) for name, x in feeds.items()}
        model = nc.narrow(nc.onnx.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"), "bf16")
        with nc.math_mode("pedantic"):
            (actual,), (expected,) = model(moved).values(), model(feeds).values()
            if not np.array_equal(actual.to_bits(), expected.to_bits()):
                raise SystemExit("MiniLM: the GPU's bits are not the CPU's")
            print(f"MiniLM in bf16, {rows}x{actual.shape[1]}, pedantic: the CPU's bits (mark: met)")
            seconds = self.seconds({self.device: lambda: model(moved), "cpu": lambda: model(feeds)})
        for name, each in seconds.items():
            print(f"    {name:<24}{each * 1e3:10.3f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide each side by this")
    options = parser.parse_args()
    try:
        device = open_device(nc.asarray(0, device=options.device).device)
    except nc.Error as error:
        raise SystemExit(error) from None
    bench = Bench(device.name, options.shrink)
    if bench.place != "cpu":
        if not torch.cuda.is_available():
            raise SystemExit("the peer is PyTorch, and this build of it has no CUDA")
        torch.cuda.set_device(device.ordinal)
    print(f"{device.model}, {device.target.name}, PyTorch {torch.__version__} on {bench.place}")
    torch.manual_seed(0)
    bench.streams()
    bench.products()
    bench.minilm()


if __name__ == "__main__":
    main()
