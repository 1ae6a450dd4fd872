"""Training through `narrow`, and `verify(gradients=True)` of a module."""

import copy
import math

import numpy as np
import pytest

import narrowcast as nc

torch = pytest.importorskip("torch")

from modules import Lambda, distance  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

F, nn = torch.nn.functional, torch.nn


def trained(module, learned, sample, *, steps, scale=1.0, rate=1e-2):
    """The first loss and the last."""
    optimiser, losses = torch.optim.Adam(learned.parameters(), rate, eps=1e-30), []
    for _ in range(steps):
        optimiser.zero_grad()
        losses.append(module(*sample))
        (losses[-1] * scale).backward()
        optimiser.step()
    return losses[0].item(), losses[-1].item()


@pytest.mark.parametrize("fmt", ["bf16", "e5m4", "mxfp4"])
def test_an_ordinary_loop_trains_the_original_parameters(fmt):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))
    x, labels = torch.randn(64, 32), torch.randint(4, (64,))
    narrowed = nc.narrow(network, fmt)
    first, _ = trained(lambda: F.cross_entropy(narrowed(x), labels), network, (), steps=60)
    assert F.cross_entropy(network.eval()(x), labels) < first / 5


def test_gradients_have_the_bits_of_grad_of_the_same_function():
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 8, bias=False), torch.randn(5, 8)
    nc.narrow(Lambda(lambda self, x: self.layer(x).tanh().sum(), layer=layer), "bf16")(x).backward()
    loss = nc.narrow(lambda w, x: np.tanh(x @ w.T).sum(), "bf16")
    assert np.array_equal(
        layer.weight.grad, nc.grad(loss)(layer.weight.detach().numpy(), x.numpy())
    )


def test_the_uses_of_a_row_add_up_wide():
    table = nn.Embedding(2, 1)
    nc.narrow(table, "bf16")(torch.zeros(1000, dtype=torch.long)).sum().backward()
    assert table.weight.grad.flatten().tolist() == [1000, 0]


def test_dropout_draws_anew_and_goes_back_through_the_same_mask():
    narrowed, x = nc.narrow(nn.Dropout(0.25), "bf16"), torch.ones(4000, requires_grad=True)
    torch.manual_seed(0)
    first, second = narrowed(x), narrowed(x)
    first.sum().backward()
    torch.manual_seed(0)
    assert torch.equal(narrowed(x), first) and not torch.equal(first, second)
    assert torch.equal(x.grad, first) and 900 < (first == 0).sum() < 1100


def test_a_checkpoint_and_an_unused_output_change_no_gradient():
    def function(self, x):
        return checkpoint(self.layer, x, use_reentrant=False).sin(), (x * 0).log()

    module, x = Lambda(function, layer=nn.Linear(4, 4)), torch.randn(3, 4, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(each(x)[0].sum(), [x, *module.parameters()])
        for each in (nc.narrow(module, "f32"), module)
    )
    torch.testing.assert_close(ours, theirs)


def test_a_parameter_that_changes_before_the_way_back_is_refused():
    layer = nn.Linear(4, 4)
    result = nc.narrow(layer, "bf16")(torch.ones(4))
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_custom_backward_is_never_dropped_in_silence():
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, g: -g)

    module, x = Lambda(lambda x: Reversal.apply(x).sum()), torch.ones(2, requires_grad=True)
    result = nc.narrow(module, "bf16")(x)
    for attempt in (result.backward, lambda: nc.verify(module, x, "f16", gradients=True)):
        with pytest.raises(nc.Error, match="got Reversal"):
            attempt()


def faint_transformer():
    """Its loss is weighted as one small batch among very many is."""

    def loss(self, ids):
        return F.cross_entropy(self.head(self.layer(self.table(ids))).mT, ids.roll(1, 1)) * 1e-6

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    module = Lambda(loss, table=nn.Embedding(20, 16), layer=layer, head=nn.Linear(16, 20))
    return module, (torch.arange(80).reshape(4, 20) % 20,)


@pytest.mark.thorough
@pytest.mark.parametrize("autocast", [False, True])
def test_vanishing_gradients_are_named_and_train_at_the_suggested_scale(autocast):
    module, sample = faint_transformer()
    assert nc.verify(module, sample, "f16", autocast=autocast).error is not None
    report = nc.verify(module, sample, "f16", autocast=autocast, gradients=True)
    assert not report.passed and "gradient of" in str(report)
    assert any(x.kind == "underflow" and x.op.startswith("gradient of") for x in report.findings)
    low, high = report.loss_scale
    scale = 2.0 ** round(math.log2(low * high) / 2)
    assert f"2**{math.log2(scale):.0f}" in report.next_step

    def progress(scale):
        twin = copy.deepcopy(module)
        trained(nc.narrow(twin, "f16", autocast=autocast), twin, sample, steps=40, scale=scale)
        return twin(*sample) / module(*sample)

    assert progress(scale) < 0.2 and progress(1.0) > 0.9


@pytest.mark.thorough
def test_the_range_of_scales_is_that_of_pytorchs_own_half():
    module, sample = faint_transformer()
    module = Lambda(lambda self, ids: self.inner(ids).float(), inner=module)
    module.inner.function = lambda self, ids: (
        1e-2 * F.cross_entropy(self.head(self.layer(self.table(ids))).mT.float(), ids.roll(1, 1))
    )
    low, high = nc.verify(module, sample, "f16", gradients=True).loss_scale
    wide = torch.autograd.grad(module(*sample), list(module.parameters()))

    def error(scale):
        half = copy.deepcopy(module).half()
        found = torch.autograd.grad(half(*sample) * scale, list(half.parameters()))
        return np.max([distance(x.float() / scale, y) for x, y in zip(found, wide, strict=True)])

    assert error(low * 2) < 0.1 and error(high) < 0.1
    assert error(low / 4) > 0.1 and not error(high * 2) < 0.1
    assert nc.verify(module, sample, "bf16", gradients=True).passed
