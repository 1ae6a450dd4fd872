"""Real models in onnxruntime's CPU provider. `python -m benchmarks.engines` has more of them."""

import numpy as np
import onnx
import planted
import pytest
from engine_cases import MODELS, written
from onnx_models import relative_error

import narrowcast as nc

pytestmark = pytest.mark.slow
CPU = "onnxruntime-cpu"


@pytest.mark.parametrize("name", ["minilm", "t5", "flan-t5"])
@pytest.mark.parametrize("kind", ["f16", "int4, int8 activations"])
def test_the_error_is_predicted_and_the_outputs_are_explained(name, kind, tmp_path):
    source, path, (sample,) = MODELS[name][0](), written(name, kind, tmp_path), MODELS[name][1](1)
    wide, outputs = (planted.in_onnxruntime(onnx.load(x))(sample) for x in (source, path))
    options = {"metric": "l2", "tolerance": 10, "reference": nc.onnx.load(source)}
    report = nc.verify(nc.onnx.load(path), sample, engine=CPU, observed=outputs, **options)
    measured = relative_error(*(next(iter(x.values())) for x in (outputs, wide)))
    assert report.explained and np.isclose(report.error, measured, rtol=0.2, atol=0)
    assert np.isclose(report.observed.error, measured, rtol=0.01, atol=0)


def test_planted_faults_are_not_explained(tmp_path):
    path, (sample,) = written("minilm", "f16", tmp_path), MODELS["minilm"][1](1)
    proto, model = onnx.load(path), nc.onnx.load(path)
    for faulty, _ in (
        planted.wrong_epsilon(proto, 1e-4),
        planted.dropped_bias(proto, 20),
        planted.f16_accumulator(proto),
    ):
        report = nc.verify(model, sample, engine=CPU, observed=planted.in_onnxruntime(faulty))
        assert report.passed and report.explained is False
