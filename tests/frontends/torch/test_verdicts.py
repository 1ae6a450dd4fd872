"""`verify` and `sweep` of a module."""

import copy

import numpy as np
import pytest

import narrowcast as nc

torch = pytest.importorskip("torch")

from modules import Lambda, Norm, distance, in_type, normed_network  # noqa: E402

nn = torch.nn


@pytest.mark.parametrize("autocast", [False, True])
def test_a_norm_that_gives_zeros_is_found(autocast):
    network, x = normed_network()
    assert not in_type(network[:2], (x,), torch.float16).any()
    report = nc.verify(network, x, "f16", autocast=autocast)
    first, line = report.findings[0], Norm.forward.__code__.co_firstlineno + 1
    assert (first.kind, first.op, first.node) == ("overflow", "mul", f"norm (modules.py:{line})")
    assert nc.verify(network, x, "f16", autocast=autocast, keep=report.keep).passed
    assert nc.verify(nc.narrow(network, "f16", autocast=autocast), x).error == report.error


def test_the_module_and_the_samples_are_left_as_they_were():
    module = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    x, before = torch.randn(16, 4), copy.deepcopy(module)
    given, draws = x.clone(), torch.get_rng_state()
    assert nc.verify(module, [x, x[:9]], "f16").passed
    assert nc.convert(module, x, "f16").model.training
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(x, given) and torch.equal(torch.get_rng_state(), draws)
    assert all(x.training and not x._forward_hooks for x in module.modules())


def test_a_fill_that_pytorch_refuses_in_half_fails():
    module, x = Lambda(lambda x: x.masked_fill(x > 1, -1e9).softmax(-1)), torch.randn(4, 8)
    with pytest.raises(RuntimeError, match="without overflow"):
        in_type(module, (x,), torch.float16)
    first = nc.verify(module, x, "f16").findings[0]
    assert (first.kind, first.op, first.value) == ("constant", "masked_fill", 1e9)
    assert distance(nc.convert(module, x, "f16").model(x), module(x)) < 1e-3


def test_a_mask_at_the_limit_of_its_type_is_no_fault():
    def attend(x, hidden):
        return (x + hidden.to(x.dtype) * torch.finfo(x.dtype).min).softmax(-1)

    sample = torch.rand(4, 8), torch.arange(8) > 5
    assert not nc.convert(Lambda(attend), sample, "f16").kept


def test_rounded_frequencies_are_a_risk():
    module = Lambda(
        lambda self, x: x * (torch.arange(len(x))[:, None] * self.rates.float()).cos().to(x.dtype),
        rates=nn.Buffer(torch.rand(8)),
    )
    report = nc.verify(module, torch.randn(4, 8), "f16")
    assert report.passed and [x.kind for x in report.risks] == ["position"]


def test_a_narrow_module_is_judged_as_it_is():
    network, x = normed_network()
    half = copy.deepcopy(network).half()
    assert nc.verify(half, x.half()).findings[0].node.startswith("norm")
    assert nc.verify(copy.deepcopy(network).bfloat16(), x.bfloat16(), "f16").findings[0].op == "mul"


def test_samples_metrics_and_outputs():
    module = Lambda(lambda x, scale=1: {"logits": x * scale, "other": (x * 300) ** 2})
    x = torch.randn(3, 50)
    for sample in (x, (x, 2), {"x": x.numpy(), "scale": 0.5}):
        report = nc.verify(module, sample, "f16", outputs="logits", metric="kl")
        assert report.passed and list(report.outputs) == ["logits"]
    own = nc.verify(
        module, x, "f16", metric=lambda a, b: float(np.max(abs(a["logits"] - b["logits"])))
    )
    assert own.error == (x.half() - x).abs().max()


def test_a_sweep_captures_each_format_in_its_own_type():
    network, x = normed_network()
    reports = nc.sweep(network, x, ["bf16", "f16", nc.Format(8, 4), "mxfp8_e4m3"])
    assert [x.passed for x in reports.values()] == [True, False, True, True]
    assert reports["bf16"].weight_bytes == 2 * sum(x.numel() for x in network.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.LazyLinear(2), "call a lazy one first"),
        (lambda: torch.jit.script(nn.Linear(4, 2)), "Pass it unscripted"),
        (lambda: nn.Linear(4, 2, device="meta"), "got a meta tensor"),
        (lambda: nn.Linear(4, 2).forward, "got its method forward"),
    ],
)
def test_what_is_no_plain_module_is_named(make, words):
    with pytest.raises(nc.Error, match=words):
        nc.verify(make(), torch.ones(4), "f16")


def test_a_sample_that_does_not_fit_is_named():
    with pytest.raises(nc.Error, match="A sample is a tensor, a tuple"):
        nc.verify(nn.Linear(4, 4), {"x": torch.ones(4)}, "f16")
