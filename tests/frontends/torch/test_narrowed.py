"""`narrow` of a module: what it rounds, what it shares, and what it refuses."""

import copy
import pickle
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from compilations import counted

import narrowcast as nc

torch = pytest.importorskip("torch")

from modules import Lambda, distance, in_type  # noqa: E402

F, nn = torch.nn.functional, torch.nn
GAIN = 2.0


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def test_importing_narrowcast_does_not_import_pytorch():
    code = "import sys, narrowcast as nc; nc.verify; nc.convert; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


ROUNDINGS = {
    "each step rounds": lambda x: (x * x + x) / 3,
    "float() is honoured": lambda x: (x.float() ** 2 / 3).to(x.dtype),
    "an input is rounded before it is read wide": lambda x: x * torch.ones(1, 1),
    "a number is not rounded": lambda x: x * 1e-3 * 1e5 / 70001,
    "a branch on the type": lambda x: x + 1 if x.dtype == torch.float32 else x - 1,
    "positions in the narrow type": lambda x: torch.arange(3000, 3064).to(x.dtype) + x,
    "a limit": lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min) / 2,
    "a limit as a tensor": lambda x: x.clamp(
        min=torch.tensor(torch.finfo(x.dtype).max, dtype=x.dtype)
    ),
    "a wide sum in place": lambda x: x.clone().add_(torch.full((1, 64), 1e-3) * x.float()),
}


@pytest.mark.parametrize("fmt", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_it_has_the_bits_of_the_converted_module(name, fmt):
    module, x = Lambda(ROUNDINGS[name]), torch.linspace(-9, 9, 64)[None]
    expected = in_type(module, (x,), getattr(torch, fmt))
    assert torch.equal(nc.narrow(module, fmt)(x), expected.float())


def test_a_buffer_overflows_as_it_does_in_half():
    module = Lambda(lambda self, x: x + self.mask, mask=nn.Buffer(torch.tensor([0, -1e9])))
    assert nc.narrow(module, "f16")(torch.zeros(2)).tolist() == [0, -np.inf]


def test_any_format_has_its_own_roundings_and_limits():
    fmt, x = nc.Format(5, 4), torch.linspace(-9, 9, 64)
    square = nc.asarray(x.numpy(), fmt) ** 2
    found = nc.narrow(Lambda(lambda x: (x * x, torch.full_like(x, torch.finfo(x.dtype).max))), fmt)(
        x
    )
    assert found[0].tolist() == np.asarray(square.astype("f32")).tolist()
    assert found[1].unique().tolist() == [fmt.max]


def test_operands_and_patterns_to_keep():
    module, x = network(), torch.randn(5, 8)
    errors = [
        distance(nc.narrow(module, "mxfp4", keep=keep)(x), module(x))
        for keep in ((), "0", "Linear")
    ]
    assert errors[0] > 0.02 and errors[1] != errors[0] and errors[2] < 1e-6


def test_it_sees_whatever_has_changed_in_the_module(monkeypatch):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale * GAIN

    module, x = Scaled(4, 4), torch.randn(2, 4)
    module.scale, narrowed = 1.0, nc.narrow(module, "f32")
    for change in (
        lambda: module.weight.data.mul_(2),
        lambda: setattr(module, "bias", nn.Parameter(torch.ones(4))),
        lambda: setattr(module, "scale", 3.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 5.0),
        lambda: module.register_forward_hook(lambda *given: -given[-1]),
    ):
        before = narrowed(x)
        change()
        assert distance(narrowed(x), module(x)) < 1e-6 < distance(before, module(x))


def test_a_call_has_the_effects_of_the_modules_own():
    class Counting(nn.BatchNorm1d):
        def forward(self, x):
            self.steps, self.total = self.steps + 1, self.total + x.sum(0)
            return super().forward(x) * self.steps

    ours = Counting(3)
    ours.steps, ours.total = 0, nn.Buffer(torch.zeros(3))
    theirs, narrowed = copy.deepcopy(ours), nc.narrow(ours, "f32")
    for x in torch.randn(2, 5, 3):
        torch.testing.assert_close(narrowed(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert ours.steps == 2


def test_objects_pass_in_and_out():
    @dataclass
    class Cache:
        rows: object = None

    def step(x, cache):
        cache.rows = x if cache.rows is None else torch.cat([cache.rows, x])
        return {"mean": cache.rows.mean(0), "cache": cache, "name": "step"}

    narrowed, cache, rows = nc.narrow(Lambda(step), "f32"), Cache(), torch.randn(4, 1, 3)
    results = [narrowed(x, cache=cache) for x in rows]
    torch.testing.assert_close([cache.rows, results[-1]["cache"].rows], [rows[:, 0]] * 2)
    torch.testing.assert_close(results[-1]["mean"], rows.mean(0)[0])
    assert results[-1]["name"] == "step"


@torch.no_grad()
def test_a_new_length_is_neither_captured_nor_compiled(monkeypatch):
    captures, export = [], torch.export.export
    monkeypatch.setattr(
        torch.export, "export", lambda *a, **k: captures.append(1) or export(*a, **k)
    )
    module = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    narrowed, samples = (
        nc.narrow(module, "bf16"),
        [torch.randn(2, n, 8) for n in (17, 18, 19, 23, 21)],
    )
    found = [narrowed(x) for x in samples[:3]]
    with counted() as compilations:
        found += [narrowed(x) for x in samples[3:]]
    assert (len(captures), len(compilations)) == (2, 0)
    assert torch.equal(found[-1], nc.narrow(module, "bf16")(samples[-1]))


def test_a_branch_on_a_size_is_taken_anew():
    narrowed = nc.narrow(Lambda(lambda x: x.sum() * (len(x) if x.shape[0] > 5 else -1)), "f32")
    assert [narrowed(torch.ones(n)).item() for n in (2, 3, 7, 4, 9, 1, 0)] == [
        -2,
        -3,
        49,
        -4,
        81,
        -1,
        0,
    ]


def test_it_copies_and_pickles_with_its_module():
    narrowed, x = nc.narrow(network(), "bf16"), torch.randn(2, 8)
    expected = narrowed(x)
    for twin in (copy.deepcopy(narrowed), pickle.loads(pickle.dumps(narrowed))):
        assert torch.equal(twin(x), expected) and twin.module is not narrowed.module


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.sum().item() > 0 else -x, "torch.where, torch.cond"),
        (lambda x: x[x > 0], "torch.where, torch.cond"),
        (lambda x: x * x.max().item(), "torch.where, torch.cond"),
        (lambda x: torch.from_numpy(x.numpy()), "only PyTorch's operators"),
        (lambda x: torch.linalg.eigvalsh(x), "got aten.linalg_eigvalsh"),
        (lambda x: torch.fft.rfft(x.float()).abs(), "expected real numbers"),
        (lambda x: x @ torch.ones(3, 3, dtype=x.dtype), "must be able to run the module"),
        (lambda x: F.linear(x, torch.ones(2, 2)), "factors of one type"),
    ],
)
def test_what_cannot_be_captured_is_named_with_its_line(function, words, capfd):
    module = nn.Sequential(nn.Identity(), Lambda(function))
    line = function.__code__.co_firstlineno
    with pytest.raises(nc.Error, match=rf"1 \(test_narrowed.py:{line}\).*{words}"):
        nc.narrow(module, "f16")(torch.ones(2, 2))
    assert capfd.readouterr() == ("", "")


def test_an_index_out_of_range_is_an_error():
    narrowed = nc.narrow(nn.Embedding(4, 2), "bf16")
    for index in (4, -1):
        with pytest.raises(IndexError):
            narrowed(torch.tensor([index]))


def test_autocast_is_only_for_modules():
    with pytest.raises(nc.Error, match=r"expected a torch\.nn\.Module with autocast=True"):
        nc.narrow(np.tanh, "f16", autocast=True)
