"""`compress` beside onnxruntime's quantisers and NNCF. Every file is judged in onnxruntime.

`python -m benchmarks.compression [minilm smollm2 resnet whisper]`. NNCF is in the extra `nncf`.
"""

import contextlib
import io
import logging
import os
import resource
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnx

import narrowcast as nc
from benchmarks.harness import median_seconds
from narrowcast.support.threads import thread_count

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
from compression_cases import CASES, first_outputs, session_of

BASELINE = "onnxruntime int4"
"""The file whose speed ours is held against."""


def _recent(path):
    """Both tools write tensors of int4, and neither upgrades the nodes around them."""
    model = onnx.load(path)
    if next(x.version for x in model.opset_import if not x.domain) < 21:
        model = onnx.version_converter.convert_version(model, 21)
        model.ir_version = max(model.ir_version, 10)
    return model


def _nbits(case, path, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = _recent(case.path) if "op_types_to_quantize" in options else onnx.load(case.path)
    weights = {x.name for x in model.graph.initializer if len(x.dims) == 2}
    others = [x.name for x in model.graph.node if weights.isdisjoint(x.input)]
    tool = MatMulNBitsQuantizer(
        model, block_size=32, accuracy_level=4, nodes_to_exclude=others, **options
    )
    tool.process()
    onnx.save(tool.model.model, path)


def _dynamic(case, path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(case.path, path, weight_type=QuantType.QUInt8, extra_options=options)


def _nncf(case, path, **options):
    os.environ["NNCF_CI"] = "1"  # It then sends no telemetry.
    import nncf

    model = _recent(case.path)
    if options.get("awq"):
        options["dataset"] = nncf.Dataset(case.samples)
    mode = nncf.CompressWeightsMode.INT4_ASYM
    onnx.save(nncf.compress_weights(model, mode=mode, group_size=32, **options), path)


_TABLES = {"op_types_to_quantize": ("MatMul", "Gather")}
PEERS = {
    BASELINE: partial(_nbits, is_symmetric=True),
    "  with tables": partial(_nbits, is_symmetric=True, **_TABLES),
    "  with tables and zero points": partial(_nbits, is_symmetric=False, **_TABLES),
    "onnxruntime dynamic int8": _dynamic,
    "NNCF 80% int4": partial(_nncf, ratio=0.8),
    "NNCF int4": partial(_nncf, ratio=1.0),
    "  with AWQ and scale estimation": partial(_nncf, ratio=1.0, awq=True, scale_estimation=True),
}
LEFT_OUT = {
    "smollm2": ("AWQ",),  # It takes longer than all the rest.
    # onnxruntime cannot run the convolutions that NNCF writes for these.
    "resnet": ("tables", "NNCF", "AWQ"),
    "whisper": ("zero points", "NNCF", "AWQ"),
}


def side_by_side(name, folder):
    case, threads = CASES[name](), thread_count()
    originals = first_outputs(session_of(case.path, threads), case.unseen)
    print(f"{name}, by {case.measure}", flush=True)

    def judged(label, path, remark=""):
        size = path.stat().st_size
        error = case.error(first_outputs(session_of(path, threads), case.unseen), originals)
        print(f"    {label:<36}{size / 1e6:7.1f} MB  {error:<9.3g}{remark}", flush=True)
        return size, error

    def ours(path, **options):
        start, work = time.perf_counter(), time.process_time()
        compression = nc.compress(nc.onnx.load(case.path), case.samples, **options)
        compression.model.save(path)
        seconds = f"{time.perf_counter() - start:.0f} s, {time.process_time() - work:.0f} s of CPU"
        remark = f"held out {compression.report.error:.3g}; {seconds}"
        return compression, *judged("narrowcast", path, remark)

    compression, size, error = ours(folder / "ours.onnx", **case.options)
    print(f"    peak so far {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
    print(*(f"        {line}" for line in str(compression).splitlines()), sep="\n", flush=True)
    for label, quantize in PEERS.items():
        is_missing = quantize is not _dynamic and quantize.func is _nncf and not find_spec("nncf")
        if is_missing or any(word in label for word in LEFT_OUT.get(name, ())):
            continue
        path = folder / ("baseline.onnx" if label == BASELINE else "peer.onnx")
        with contextlib.redirect_stdout(io.StringIO()):
            quantize(case, path)
        its_size, its_error = judged(label, path)
        if its_error and (its_size < size or its_error < error):  # Not beaten outright.
            ours(folder / "equal.onnx", metric=case.options["metric"], size=its_size)
    sessions = {x: session_of(folder / f"{x}.onnx", threads) for x in ("ours", "baseline")}
    for label, feeds in case.timed.items():
        seconds = median_seconds(
            {x: partial(first_outputs, y, [feeds]) for x, y in sessions.items()}
        )
        ratio = seconds["baseline"] / seconds["ours"]
        print(f"    {label}: {seconds['ours'] * 1e3:.3g} ms, {ratio:.2f}x as fast as {BASELINE}")


def compression(names=CASES):
    logging.disable(logging.WARNING)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            side_by_side(name, Path(folder))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"expected models among {', '.join(CASES)}; got {', '.join(unknown)}")
    compression(sys.argv[1:] or CASES)
