"""Each of ONNX's own node tests that has float32 in it, written in each format."""

import onnx
import pytest
from node_cases import cases
from onnx_models import onnxruntime_session
from written_models import checked

import narrowcast as nc
from narrowcast.frontends.onnx.read.streams import is_random

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy")]


def succeeds(function, *arguments):
    try:
        function(*arguments)
    except Exception:
        return False
    return True


def run_in_onnxruntime(proto, feeds):
    onnxruntime_session(proto).run(None, feeds)


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
def test_every_operator(fmt):
    failures, count = {}, 0
    for case in cases().values():
        if "expanded" in case.name or not any(x.dtype == "float32" for x in case.inputs):
            continue
        proto = case.proto
        feeds = {x.name: value for x, value in zip(proto.graph.input, case.inputs, strict=True)}
        if any(
            is_random(x) and all(y.name != "seed" for y in x.attribute) for x in proto.graph.node
        ):
            continue  # No two runs have the same bits.
        if not succeeds(onnx.checker.check_model, proto, True):
            continue
        if not succeeds(nc.onnx.Backend.run_model, proto, case.inputs, "reference"):
            continue
        count += 1
        try:
            runs = fmt == "f16" and succeeds(run_in_onnxruntime, proto, feeds)
            checked(proto, feeds, fmt, in_onnxruntime=runs)
        except Exception as error:
            failures[case.name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    print(f"{count} cases in {fmt}")
    assert count > 500
    assert not failures, "\n".join(f"{name}: {reason}" for name, reason in failures.items())
