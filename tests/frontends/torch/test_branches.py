"""Python's branches on the values of tensors go the way that they go in PyTorch."""

import pytest

import narrowcast as nc

torch = pytest.importorskip("torch")

from modules import Lambda, distance, in_type  # noqa: E402

nn = torch.nn


def by_sign(x):
    if x.sum() > 0:
        return x * 3
    return x - 1 if (x < -1).all().item() else x * x


def halved(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def clamped(x):
    """As BART's layers have it."""
    y = x * 300
    if y.dtype == torch.float16 and not torch.isfinite(y).all():
        y = y.clamp(-64000, 64000)
    return y / 1000


def checked(x):
    if (x < 0).any():
        raise ValueError("negative")
    assert x.sum() > 0
    return x.sqrt()


@pytest.mark.parametrize("function", [by_sign, halved, clamped])
def test_each_call_takes_its_own_way(function):
    module = Lambda(function)
    narrowed = nc.narrow(module, "f16")
    for size, value in [(4, 0.7), (4, -2), (4, -0.7), (7, 900), (5, -2), (4, 0.7)]:
        x = value * torch.linspace(1, 1.3, size)
        assert torch.equal(narrowed(x), in_type(module, (x,), torch.float16).float())


def test_the_way_back_follows_the_way_forward():
    narrowed = nc.narrow(Lambda(by_sign), "bf16")
    for value, slope in [(2.0, 3), (-2.0, 1), (-0.25, -0.5)]:
        x = torch.full((3,), value, requires_grad=True)
        narrowed(x).sum().backward()
        assert x.grad.tolist() == [slope] * 3


def test_a_check_fails_only_where_it_fails_in_pytorch():
    narrowed = nc.narrow(Lambda(checked), "f16")
    assert narrowed(torch.tensor([4.0, 9.0])).tolist() == [2, 3]
    with pytest.raises(nc.Error, match=r"test_branches\.py:\d+.* ValueError: negative"):
        narrowed(torch.tensor([4.0, -9.0]))
    assert narrowed(torch.tensor([0.0, 1.0])).tolist() == [0, 1]


@pytest.mark.thorough
def test_a_loop_without_an_end_is_refused():
    with pytest.raises(nc.Error, match=r"up to 256 branches .* at test_branches\.py"):
        nc.narrow(Lambda(halved), "f16")(torch.tensor([1e6]))


def test_a_wrong_guess_leaves_no_effect():
    norm = nn.BatchNorm1d(3)
    nc.narrow(nn.Sequential(norm, Lambda(halved)), "f32")(torch.arange(12.0).reshape(4, 3))
    assert norm.num_batches_tracked == 1
    torch.testing.assert_close(norm.running_mean, torch.tensor([0.45, 0.55, 0.65]))


@pytest.mark.thorough
def test_layers_that_are_dropped_at_random_repeat_with_the_seed():
    narrowed = nc.narrow(Lambda(lambda x: x if torch.rand([]) < 0.5 else x + 1), "f16")

    def results():
        torch.manual_seed(0)
        return [narrowed(torch.zeros(())).item() for _ in range(40)]

    assert results() == results() and 10 < sum(results()) < 30


def test_samples_that_go_different_ways_are_each_judged_on_their_own():
    samples = [torch.full((4,), value) for value in (2.0, -2.0, -0.5)]
    assert nc.verify(Lambda(by_sign), samples, "f16").error == 0


@pytest.mark.thorough
def test_an_overflow_that_the_module_clamps_is_found_and_repaired():
    module, x = nn.Sequential(Lambda(clamped)), torch.linspace(100, 900, 8)
    report = nc.verify(module, x, "f16")
    assert report.error > 0.5
    assert (report.findings[0].kind, report.findings[0].op) == ("overflow", "mul")
    assert distance(nc.convert(module, x, "f16").model(x), module(x)) < 1e-3


def test_a_rounding_that_turns_a_branch_is_blamed():
    module, x = Lambda(lambda x: x if (x + 4096).sum() > 4096 else -x), torch.ones(1)
    report = nc.verify(module, x, "f16")
    assert report.error == 2 and report.findings
    assert nc.verify(module, x, "f16", keep=report.keep).passed
