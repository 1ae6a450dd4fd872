"""`convert` of a module, checked by running what it gives in PyTorch."""

import argparse
import copy
import subprocess
import sys
import threading

import pytest

import narrowcast as nc

torch = pytest.importorskip("torch")

from modules import Lambda, Norm, distance, normed_network  # noqa: E402

nn = torch.nn


def types_of(module):
    return {name: x.dtype for name, x in module.named_parameters()}


def products_in(module, *args):
    """The type that each linear layer really gives."""
    found = {}
    twin = copy.deepcopy(module)
    for name, part in twin.named_modules():
        if isinstance(part, nn.Linear):
            part.register_forward_hook(
                lambda *x, name=name: found.update({name: x[-1].dtype}), prepend=True
            )
    twin(*args)
    return found


@pytest.mark.parametrize("autocast", [False, True])
def test_only_the_norm_stays_wide(autocast):
    network, x = normed_network()
    conversion = nc.convert(network, x, "f16", autocast=autocast)
    model = conversion.model
    assert type(model) is type(network) and model(x).dtype == torch.float32
    assert {each.layer for each in conversion.kept.values()} == {"norm"}
    assert set(products_in(model, x).values()) == {torch.float16}
    assert set(types_of(network).values()) == {torch.float32}
    by_l2 = nc.convert(network, x, "f16", autocast=autocast, metric="l2").report.error
    assert by_l2 == pytest.approx(distance(model(x), network(x)), rel=1e-4) and by_l2 < 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("autocast", [False, True])
def test_the_module_and_its_code_need_no_narrowcast(autocast, tmp_path):
    network, x = normed_network()
    conversion = nc.convert(network, x, "f16", autocast=autocast)
    torch.save((network, conversion.model, x, conversion.model(x)), tmp_path / "saved.pt")
    check = f"""
import sys
sys.modules["narrowcast"], sys.path = None, {sys.path!r}
{conversion.code}
network, saved, x, expected = torch.load("saved.pt", weights_only=False)
assert torch.equal(saved(x), expected) and torch.equal(repair(network)(x), expected)
"""
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


class Block(nn.Module):
    """Its residual stream can pass f16's range, as T5's does."""

    def __init__(self, gain):
        super().__init__()
        self.norm, self.up, self.down = Norm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.down.weight.data *= gain

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def residual_network():
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(1), Block(2e5), Block(1))
    return nn.ModuleDict({"blocks": blocks, "norm": Norm(16), "head": nn.Linear(16, 4)})


def stacked():
    return Lambda(lambda self, x: self.head(self.norm(self.blocks(x))), **residual_network())


@pytest.mark.parametrize("autocast", [False, True])
def test_a_large_value_stays_wide_from_one_submodule_to_the_next(autocast):
    network, (x, unseen) = stacked(), torch.randn(2, 100, 16)
    model = nc.convert(network, x, "f16", autocast=autocast).model
    assert distance(model(unseen), network(unseen)) < 3e-3
    wide = {name for name, dtype in products_in(model, x).items() if dtype == torch.float32}
    assert wide == {"blocks.1.down"}


def test_a_few_rows_do_not_vouch_for_the_twins_of_a_layer_that_overflows():
    network, x = stacked(), torch.randn(3, 16)
    conversion = nc.convert(network, x, "f16")
    assert {x.kind for x in conversion.kept.values() if x.layer == "blocks.0/down"} == {"untested"}
    wide = {
        name for name, dtype in products_in(conversion.model, x).items() if dtype == torch.float32
    }
    assert wide == {f"blocks.{at}.down" for at in range(3)}


def test_products_in_a_submodules_own_code_get_one_type():
    def attend(self, x):
        scores = self.query(x) @ self.key(x).mT
        return self.out((scores / 1e5).softmax(-1) @ self.value(x))

    torch.manual_seed(0)
    parts = {name: nn.Linear(16, 16) for name in ("query", "key", "value", "out")}
    network, x = nn.Sequential(Lambda(attend, **parts)), 300 * torch.randn(2, 8, 16)
    for autocast in (False, True):
        model = nc.convert(network, x, "f16", autocast=autocast).model
        assert distance(model(x), network(x)) < 0.01
        assert set(products_in(model, x).values()) == {torch.float16}


def test_tied_weights_stay_tied_and_a_table_stays_narrow():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(99, 16), Norm(16), nn.Linear(16, 99, bias=False))
    network[2].weight, ids = network[0].weight, torch.arange(99)
    network[0].weight.data *= 500
    model = nc.convert(network, ids, "f16").model
    assert model[0].weight is model[2].weight and model[0].weight.dtype == torch.float16
    assert distance(model(ids), network(ids)) < 2e-3


def test_what_only_the_cpus_autocast_breaks_is_repaired_too():
    network, x = normed_network()
    network.norm = Lambda(lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt())
    conversion = nc.convert(network, x, "f16", autocast=True)
    assert conversion.diagnosis.passed and distance(conversion.model(x), network(x)) < 1e-3


@torch.no_grad()
def test_a_kernel_that_keeps_its_scores_narrow_is_found_by_running_it():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    network, x = nn.Sequential(nn.Linear(16, 16), layer).eval(), 1000 * torch.randn(1, 4, 16)
    assert copy.deepcopy(network).half()(x.half()).isnan().any()
    conversion = nc.convert(network, x, "f16")
    assert {x.layer for x in conversion.kept.values() if x.kind == "unsupported"} == {"1/self_attn"}
    assert distance(conversion.model(x), network(x)) < 0.01


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_module_that_deepcopy_refuses_is_converted():
    layer, x = nn.utils.weight_norm(nn.Linear(4, 4)), torch.randn(3, 4)
    layer.lock, layer.settings = threading.Lock(), argparse.Namespace(size=4)
    model = nc.convert(layer, x, "f16").model
    assert distance(model(x), layer(x)) < 2e-3 and model.settings is not layer.settings


def test_a_module_in_bf16_keeps_its_types():
    network, x = normed_network()
    network, x = network.bfloat16(), x.bfloat16()
    found = nc.convert(network, x, "f16").model(x)
    assert found.dtype == torch.bfloat16 and distance(found, network.float()(x.float())) < 5e-3


def test_a_name_stays_text_in_the_code():
    network, x = normed_network()
    odd = nn.Sequential()
    for name, part in zip(("up", "');exit(3)#\n[*]", "down"), network, strict=True):
        odd.add_module(name, part)
    assert distance(nc.convert(odd, x, "f16").model(x), network(x)) < 1e-3


@pytest.mark.parametrize(
    ("fmt", "options"),
    [("e5m4", {}), ("f16", {"operands": "e4m3fn"}), ("f16", {"engine": "tensorrt"})],
)
def test_what_plain_pytorch_cannot_do_is_refused(fmt, options):
    with pytest.raises(nc.Error, match="PyTorch"):
        nc.convert(*normed_network(), fmt, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["llama", "t5", "whisper"])
def test_a_repaired_model_generates(family, autocast):
    pytest.importorskip("transformers")
    from small_modules import sample_for, small_model

    network, sample = small_model(family), sample_for(family)
    model = nc.convert(
        network,
        sample,
        "f16",
        autocast=autocast,
        keep="*layers.0*" if family != "t5" else "T5LayerFF",
    ).model
    start = {name: x[:1] for name, x in sample.items() if not name.startswith("decoder")}
    found, expected = (
        x.generate(**start, max_new_tokens=4, do_sample=False) for x in (model, network)
    )
    assert torch.equal(found, expected)
