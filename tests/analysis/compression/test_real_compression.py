"""The marks of `compress` on real models, in onnxruntime, on inputs unlike the samples."""

import numpy as np
import pytest
import tools

import narrowcast as nc
from narrowcast.analysis.compression.curvature import Curvatures
from narrowcast.analysis.compression.menu import Item, Menu
from narrowcast.analysis.verdict.examination import comparison_of
from narrowcast.api.program import program_of
from narrowcast.formats.weights import as_weight_format

pytestmark = pytest.mark.slow


@pytest.fixture
def cases():
    return tools.module("compression_cases")


@pytest.mark.parametrize(
    ("name", "megabytes", "error"),
    [("minilm", 17, 0.01), ("smollm2", 105, 0.1), ("resnet", 27, 0.02), ("whisper", 11, 0.1)],
)
def test_size_and_error(cases, name, megabytes, error, tmp_path):
    case, path = cases.CASES[name](), tmp_path / "small.onnx"
    nc.compress(nc.onnx.load(case.path), case.samples, **case.options).model.save(path)
    outputs = (cases.first_outputs(cases.session_of(x), case.unseen) for x in (path, case.path))
    assert path.stat().st_size <= megabytes * 1e6
    assert case.error(*outputs) <= error


def test_estimates_rank_weights_as_runs_do(cases, tmp_path):
    """Each of MiniLM's weights by itself in int4."""
    case, fmt = cases.minilm(), as_weight_format("int4")
    program, feeds = program_of(nc.onnx.load(case.path)), case.samples[1]
    packer, judge = program.packer(None, ()), comparison_of(program, None, "l2", None, None).judge
    curvatures = Curvatures(program, judge, [(weight, [32]) for weight in packer.weights])
    curvatures.add(case.samples[0], probes=2)

    def tokens(path):
        return cases.first_outputs(cases.session_of(path), [feeds])[0][feeds["attention_mask"] > 0]

    original, estimated, measured = tokens(case.path), [], []
    for weight in packer.weights:
        offers = packer.offers(weight, fmt, is_family=False)
        menu = Menu([Item(weight, offers, packer, curvatures.found[weight.name])], "nearest")
        packer.write(menu.packed(menu.smallest))[0].original.save(tmp_path / "one.onnx")
        estimated.append(menu.smallest[0].cost)
        measured.append(np.square(tokens(tmp_path / "one.onnx") - original).sum())
    correlation = tools.module("scipy.stats").spearmanr(estimated, measured).statistic
    ratios = np.divide(estimated, measured)
    print(f"rank correlation {correlation:.2f}; ratios span {ratios.max() / ratios.min():.1f}x")
    assert correlation > 0.9
