"""ONNX's own node tests, as far as they have only numeric and bool tensors.

Run this file to see how some of them go:

    python tests/helpers/node_cases.py [--device cpu] [--verbose] [--all] REGEX
"""

import argparse
import functools
import os
import pickle
import re
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx
from paths import ROOT

import narrowcast as nc

CACHE = ROOT / ".onnx_cache" / f"node-cases-{onnx.__version__}.pickle"


class Case(NamedTuple):
    name: str
    model: bytes
    inputs: list
    outputs: list
    rtol: float
    atol: float

    @property
    def proto(self):
        return onnx.load_from_string(self.model)


@functools.cache
def cases():
    """By name. onnx computes them all whenever they are asked for, so they are kept on disk."""
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        partial = CACHE.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps([tuple(case) for case in _generated()]))
        partial.replace(CACHE)
    return {fields[0]: Case(*fields) for fields in sorted(pickle.loads(CACHE.read_bytes()))}


def _generated():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    for case in collected:
        types = [value.type for value in (*case.model.graph.input, *case.model.graph.output)]
        kinds = {each.tensor_type.elem_type for each in types}
        if kinds.isdisjoint([onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING]):
            ((inputs, outputs),) = case.data_sets
            yield Case(
                case.name.removeprefix("test_"),
                case.model.SerializeToString(),
                [_array(value) for value in inputs],
                [_array(value) for value in outputs],
                case.rtol,
                case.atol,
            )


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check(case, device):
    """Compare as onnx's runner does, which allows bfloat16 two ulps."""
    results = nc.onnx.Backend.run_model(case.proto, case.inputs, device)
    for actual, expected in zip(results, case.outputs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"expected {expected.dtype}{expected.shape}; got {actual.dtype}{actual.shape}"
        )
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            with np.errstate(invalid="ignore"):
                actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=case.atol)


def main():
    parser = argparse.ArgumentParser(description="Run the node tests whose names match.")
    parser.add_argument("regex")
    parser.add_argument("--device", default="reference", choices=["reference", "cpu"])
    parser.add_argument("--verbose", "-v", action="store_true", help="show tracebacks")
    parser.add_argument("--all", action="store_true", help="list those that pass too")
    options = parser.parse_args()
    counts = Counter()
    for case in cases().values():
        if not re.search(options.regex, case.name):
            continue
        verdict, reason = "pass", ""
        try:
            check(case, options.device)
        except Exception as error:
            is_refusal = isinstance(error, nc.Error) and isinstance(error, NotImplementedError)
            verdict = "refused" if is_refusal else "WRONG"
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
            if options.verbose:
                traceback.print_exc()
        counts[verdict] += 1
        if options.all or verdict != "pass":
            print(f"{verdict:8}{case.name}  {reason}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("pass", "refused", "WRONG")))


if __name__ == "__main__":
    main()
