"""`engine=` and `observed=` against onnxruntime's CPU provider, on real models.

`python -m benchmarks.engines [predictions | faults] [MODEL...] [FILE...]`, where a file is such as
`f16`. The limits of `observed=` were chosen before any model but minilm and t5 had run.
"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import narrowcast as nc
from narrowcast.analysis.observed.explanation import Check
from narrowcast.analysis.run.runner import Subject
from narrowcast.analysis.verdict.examination import comparison_of
from narrowcast.api.program import program_of
from narrowcast.transforms.precision.engines import ONNXRUNTIME_CPU as CPU

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
import planted
from engine_cases import MODELS, written

SAMPLES = 4
_WITHOUT_MATMUL = ("resnet", "distilgpt2")
"""The quantiser finds nothing to pack in these."""


def _l2(outputs, originals):
    a, b = (np.asarray(next(iter(x.values())), np.float64) for x in (outputs, originals))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def _checker(model):
    """What `observed=` does for one sample, without the rest of a verdict."""
    check = Check(comparison_of(program_of(model), None, "l2", None, None, CPU))
    return lambda sample, values: check((1, sample, values)).values


def _files(name, kinds, folder) -> Iterator[tuple[str, onnx.ModelProto, nc.onnx.Model]]:
    for kind in [x for x in kinds if x in sys.argv] or kinds:
        if not (name in _WITHOUT_MATMUL and kind.startswith("int4")):
            path = written(name, kind, folder)
            yield kind, onnx.load(path), nc.onnx.load(path)
            path.unlink()


def predictions(name, folder):
    """The predicted error beside the measured one, and whether each true output is explained."""
    path, samples = MODELS[name][0](), MODELS[name][1](SAMPLES)
    originals = list(map(nc.onnx.load(path), samples))
    wide = planted.in_onnxruntime(onnx.load(path))
    kinds = ("f32", "f16", "int4", "int4, int8 activations", "int4, dequantized")
    for kind, proto, model in _files(name, kinds, folder):
        engine = planted.in_onnxruntime(proto)
        measured = max(_l2(engine(x), wide(x)) for x in samples)
        predicted, plain = (
            max(_l2(run(x), ours) for x, ours in zip(samples, originals, strict=True))
            for run in (Subject(program_of(model), None, x).narrowed for x in (CPU, None))
        )
        observed = _checker(model)
        values = [observed(x, engine(x))[0] for x in samples]
        print(
            f"{name}, {kind}: measured {measured:.3g}, predicted {predicted:.3g}, with no engine "
            f"{plain:.3g}; explained {sum(x.explained for x in values)} of {len(values)}, at up "
            f"to {max(x.excess for x in values):.2f} of the limit",
            flush=True,
        )


def _faults(proto):
    if planted.norms(proto):
        yield "every epsilon 1e-4", planted.wrong_epsilon(proto, 1e-4)
        yield "one epsilon 1e-3", planted.wrong_epsilon(proto, 1e-3, slice(2, 3))
    if count := len(list(planted.biases(proto))):
        yield "one bias dropped", planted.dropped_bias(proto, count // 2 + 2)
        yield "1% of one bias", planted.dropped_bias(proto, count // 2 + 2, 0.01)
    if count := len(planted.products(proto)):
        yield "f16 sums everywhere", planted.f16_accumulator(proto)
        yield "f16 sums once", planted.f16_accumulator(proto, slice(count // 2, count // 2 + 1))


def _landmarks(proto):
    """What a user would dump: the results of the products and of the norms."""
    ops = ("MatMul", "Gemm", "Conv", "MatMulNBits", *planted.NORMS)
    given = {x.name for x in proto.graph.initializer}
    weighted = (x for x in proto.graph.node if x.op_type in ops and not given.isdisjoint(x.input))
    return [x.output[0] for x in weighted]


def faults(name, folder):
    """Whether each planted fault shows in the outputs alone, and where inner values put it."""
    (sample,) = MODELS[name][1](1)
    for kind, proto, model in _files(name, ("f32", "f16", "int4, int8 activations"), folder):
        sound, names = planted.in_onnxruntime(proto)(sample), _landmarks(proto)
        order = [x for each in proto.graph.node for x in each.output]
        observed = partial(_checker(model), sample)
        inner = observed(planted.in_onnxruntime(planted.exposing(proto, names))(sample))
        print(
            f"{name}, {kind}, sound: explained {sum(x.explained for x in inner)} of {len(inner)} "
            f"inner values, at up to {max(x.excess for x in inner):.2f} of the limit"
        )
        for fault, (faulty, spoiled) in _faults(proto):
            outputs = planted.in_onnxruntime(faulty)(sample)
            (value,) = observed(outputs)
            inner = observed(planted.in_onnxruntime(planted.exposing(faulty, names))(sample))
            first = next((x for x in inner if not x.explained), None)
            later = [x for x in order[order.index(spoiled) :] if x in names or x in outputs]
            place = "not seen" if first is None else "named too early"
            if first and first.name in later:
                place = f"named after {later.index(first.name)} more"
            print(
                f"{name}, {kind}, {fault}: moves the output {_l2(outputs, sound):.2g}, rounding "
                f"{value.rounding:.2g}; {'ESCAPES' if value.explained else 'caught'}, at "
                f"{value.excess:.2g} of the limit; by inner values {place}",
                flush=True,
            )


if __name__ == "__main__":
    logging.disable(logging.INFO)  # The quantiser turns it on for everyone.
    parts = [x for x in (predictions, faults) if x.__name__ in sys.argv] or [predictions, faults]
    with tempfile.TemporaryDirectory() as temporary:
        for part in parts:
            for each in [x for x in MODELS if x in sys.argv] or MODELS:
                part(each, Path(temporary))
