"""`autocast=True` against CUDA's own kernels for autocast, run on fake CUDA tensors."""

import pytest

import narrowcast as nc

torch = pytest.importorskip("torch")

from modules import Lambda, tensors_in  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402

from narrowcast.frontends.torch.capture.autocast import cuda_autocast, policies  # noqa: E402

F, aten = torch.nn.functional, torch.ops.aten
CALLS = {
    "linear": lambda x, y: F.linear(x, y),
    "matmul": lambda x, y: x @ y,
    "addmm": lambda x, y: torch.addmm(x, x, y),
    "einsum": lambda x, y: torch.einsum("ij,jk->ik", x, y),
    "prelu": lambda x, y: F.prelu(x, aten.select(y, 0, 0)),
    "softmax": lambda x, y: (x.softmax(-1), x.log_softmax(0)),
    "norms": lambda x, y: (F.layer_norm(x, (4,)), F.group_norm(x, 2), F.rms_norm(x, (4,))),
    "powers": lambda x, y: (x**2, x * x, 2**x, x**y, x.square(), x.sqrt(), x.rsqrt()),
    "sums": lambda x, y: (x.sum(), x.sum(0), x.mean(), x.cumsum(0), x.prod(), x.var(), x.amax()),
    "asked types": lambda x, y: (
        x.sum(dtype=torch.float16),
        x.cumsum(0, dtype=torch.int32),
        x.softmax(-1, dtype=torch.bfloat16),
        torch.linalg.vector_norm(x, dtype=torch.float64),
    ),
    "vector norms": lambda x, y: (x.norm(), F.normalize(x), F.cosine_similarity(x, y)),
    "functions": lambda x, y: (
        x.exp(),
        x.log(),
        x.tanh(),
        x.sin(),
        F.gelu(x),
        F.softplus(x),
        1 / x,
    ),
    "promotion": lambda x, y: (x + y, x.addcmul(y, y), torch.atan2(x, y), torch.cat([x, y])),
    "losses": lambda x, y: (F.mse_loss(x, y), F.binary_cross_entropy_with_logits(x, y)),
    "only the CPU's": lambda x, y: (x.trace(), F.avg_pool3d(x.expand(2, 2, 4, 4), 2)),
}


def types_on_a_card(function, dtypes, half):
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", half)
    try:
        with FakeTensorMode():
            given = (torch.empty(4, 4, dtype=each, device="cuda:0") for each in dtypes)
            return [x.dtype for x in tensors_in(function(*given))]
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_results_have_the_types_that_they_have_on_a_card(name, half):
    for dtypes in ((half, half), (half, torch.float32), (torch.float32,) * 2, (torch.float64,) * 2):
        with FakeTensorMode(), cuda_autocast(half):
            found = CALLS[name](*(torch.empty(4, 4, dtype=each) for each in dtypes))
        assert [x.dtype for x in tensors_in(found)] == types_on_a_card(CALLS[name], dtypes, half)


def test_every_operator_that_the_dispatcher_casts_for_has_a_policy():
    listed = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    theirs = {x.removeprefix("aten::") for x in listed if x.startswith("aten::")}
    assert theirs - policies().keys() <= {"_cudnn_rnn", "miopen_rnn"}
    assert {x.partition(".")[0] for x in policies().keys() - theirs} == {
        "lstm",
        "gru",
        "rnn_tanh",
        "rnn_relu",
    }


def test_a_product_overflows_where_a_power_does_not():
    def squares(x):
        y = x @ torch.eye(2)
        return y * y, y**2

    product, power = nc.narrow(Lambda(squares), "f16", autocast=True)(torch.full((1, 2), 300.0))
    assert product.isinf().all() and power.tolist() == [[90000, 90000]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_module_can_turn_it_off_and_branch_on_what_it_gives(device):
    def function(x):
        with torch.autocast(device, enabled=False):
            wide = x @ torch.eye(2)
        narrow = x @ torch.eye(2)
        return wide, narrow * (2 if narrow.dtype == torch.float16 else 1)

    wide, narrow = nc.narrow(Lambda(function), "f16", autocast=True)(torch.full((1, 2), 2049.0))
    assert (wide[0, 0], narrow[0, 0]) == (2049, 4096)
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


def test_the_statistics_of_a_batch_norm_stay_wide():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
    module[1].running_var.fill_(1e6)
    x = 1000 * torch.randn(3, 2)
    assert nc.verify(module, x, "f16", autocast=True).passed
    assert not nc.verify(module, x, "f16").passed
