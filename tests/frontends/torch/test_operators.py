"""Each operator against PyTorch itself: its values, its gradients and its types."""

import pytest

import narrowcast as nc

torch = pytest.importorskip("torch")

from modules import Lambda, distance, in_type, tensors_in  # noqa: E402

F, nn = torch.nn.functional, torch.nn
ORDER = torch.tensor([[2, 0, 1, 3, 0], [1, 1, 0, 2, 4], [0, 3, 2, 1, 1]])
ROWS, CLASSES = torch.tensor([2, 0, 2]), torch.tensor([1, -100, 3])
ONE, TWO, IMAGE = [(3, 5)], [(3, 5), (3, 5)], [(2, 4, 7, 6)]


def written(x, y):
    x = x.clone()
    row, corner = x[1], x.t()[1:3, :2]
    x[:, 1::2] += y[:, :2]
    corner.mul_(2)
    row.sub_(0.5)
    x[x > 1] = 0.25
    x.view(-1)[0] = 7
    x[ROWS[:2]] = y[:2]
    return x, row + 1, corner.sum()


def written_through_parts(x, y):
    x = x * 1
    first, second = x[:, :3], x.narrow(1, 3, 2)
    first.zero_()
    second.copy_(y[:1, :2])
    x.diagonal().fill_(3)
    x.view_as(y.T).mul_(y[0, :3].detach().expand_as(y.T))
    torch.add(x.detach(), 1, out=(z := torch.empty_like(x)))
    z.unsqueeze_(0)
    return x.masked_fill_(y > 1, -2).clamp_(max=2.5), z


def checked(x):
    torch._check_tensor_all(x < 99, lambda: "too large")
    torch._check(x.max().item() < 99)
    return x + 1


def without_gradient(x, y):
    with torch.no_grad():
        scale = (x * y).abs().max()
    return x / scale + y.detach() * x


CASES = {
    "arithmetic": (lambda x, y: (x + y, x.sub(y, alpha=2), 1 - x, x * 0.1, x / y, 2 / y, -x), TWO),
    "division": (lambda x, y: [x.div(y, rounding_mode=m) for m in ("floor", "trunc")], TWO),
    "remainders": (lambda x, y: (x % y, x.fmod(0.7), x // 0.3), TWO),
    "integers": (
        lambda x: (ORDER // 2, (-ORDER).div(2, rounding_mode="trunc"), ORDER / 2 * x),
        ONE,
    ),
    "bits": (lambda x: ((x > 0) & (ORDER > 1) | ~(x < 1), ORDER << 1, (x > 0) + (x > 1), x), ONE),
    "powers": (lambda x, y: (x**2, x**3, x.abs() ** y, 2**x, x.abs() ** 0.3, ORDER**2), TWO),
    "functions": (lambda x: (x.exp(), x.abs().log(), x.tanh(), x.sin(), x.erf(), x.atan()), ONE),
    "erfc": (lambda x: torch.erfc(3 * x), ONE),
    "kinks": (
        lambda x: [f(x.round().detach() + x - x.detach()) for f in (abs, F.relu, F.relu6)],
        ONE,
    ),
    "clamps": (lambda x, y: (x.clamp(-0.5, 0.5), x.clamp(min=y), x.clamp_max(0), x.max(y)), TWO),
    "choices": (lambda x, y: (torch.where(x > y, x, 0), x.masked_fill(y < 0, -1e4)), TWO),
    "specials": (lambda x: ((x / (ORDER - 1)).detach().nan_to_num(0, 9, -9), x.isnan(), x), ONE),
    "activations": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.elu(x)), ONE),
    "more activations": (lambda x: (F.softplus(x, 2), F.leaky_relu(x), F.logsigmoid(x)), ONE),
    "decomposed activations": (lambda x: (F.mish(x), F.hardswish(x), F.selu(x), F.celu(x)), ONE),
    "glu and prelu": (lambda x, w: (F.glu(x, 1), F.prelu(x, w)), [(2, 4, 3), (4,)]),
    "lerp": (lambda x, y: (x.lerp(y, 0.3), x.addcmul(y, y, value=2), x.addcdiv(x, y)), TWO),
    "casts": (lambda x: ((x * 9).long(), x.double().sum().float(), (x > 0).to(x.dtype) * x), ONE),
    "views": (lambda x: (x.flatten(1, 2), x.permute(3, 0, 2, 1).reshape(6, -1), x.mT), IMAGE),
    "slices": (lambda x: (x[1, -1], x[:, 1:, ::2], x[..., None, -2:], x.narrow(2, 1, 3)), IMAGE),
    "splits": (lambda x: (x.split(3, 2), x.split([1, 5], -1), x.chunk(3, 1), x.unbind(0)), IMAGE),
    "joins": (lambda x, y: (torch.cat([x, x.new_empty(0), y], 1), torch.stack([x, y], -1)), TWO),
    "repeats": (lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 1), x.expand(2, -1, -1)), ONE),
    "turns": (
        lambda x: (x.flip(0), x.roll(2, 1), x.roll(1), x.tril(1), x.triu(), x.diagonal(1)),
        ONE,
    ),
    "pads": (
        lambda x: [F.pad(x, (1, 2, 2, 0), m) for m in ("reflect", "replicate", "circular")],
        IMAGE,
    ),
    "constant pads": (lambda x: (F.pad(x, (1, -1)), F.pad(x, (0, 1, 1, 0), value=0.1)), ONE),
    "decomposed moves": (lambda x: (F.pixel_shuffle(x, 2), x.movedim(0, 2), x.tile(2)), IMAGE),
    "windows": (lambda x: (x.unfold(2, 3, 2), F.unfold(x, 2, stride=2)), IMAGE),
    "subscripts": (
        lambda x: (x[ROWS], x[:, ROWS - 3], x[ROWS, ROWS], x.index_select(1, ROWS)),
        ONE,
    ),
    "gathers": (lambda x: (x.gather(1, ORDER[:2, :4]), x.take_along_dim(ORDER, 1)), ONE),
    "embedding": (lambda x: F.embedding(ORDER % 3, x, padding_idx=1), ONE),
    "bags": (
        lambda x, y: (
            F.embedding_bag(ORDER % 3, x, mode="sum", per_sample_weights=y),
            F.embedding_bag(ORDER.flatten() % 3, x, torch.tensor([0, 4, 4]), padding_idx=1),
            F.embedding_bag(
                ROWS[:2], x, torch.tensor([0, 2]), mode="max", include_last_offset=True
            ),
        ),
        TWO,
    ),
    "masked_scatter": (
        lambda x, y: (x.masked_scatter(y > 0, y), x.masked_scatter(y[0] > 0, y)),
        TWO,
    ),
    "repeats by a tensor": (lambda x: x.repeat_interleave(ROWS, 0, output_size=4), ONE),
    "a summed ellipsis": (lambda x: torch.einsum("...ik, ...j -> ij", x, x[0, 0, 0]), IMAGE),
    "scatters": (
        lambda x, y: (x.scatter(1, ORDER[:, :1], y[:, :1]), x.scatter_add(1, ORDER, y)),
        TWO,
    ),
    "scatter of a number": (lambda x: (x.scatter(1, ORDER[:, :2], 2.5), F.one_hot(ORDER, 5)), ONE),
    "scatter_reduce": (
        lambda x, y: [
            x.scatter_reduce(1, ORDER, y, how, include_self=own)
            for how in ("sum", "mean", "amax", "amin")
            for own in (False, True)
        ],
        TWO,
    ),
    "rows": (lambda x, y: (x.index_add(0, ROWS, y, alpha=2), x.index_fill(0, ROWS, 1)), TWO),
    "index_put": (lambda x, y: x.index_put((ROWS,), y, accumulate=True), TWO),
    "writes": (written, TWO),
    "writes through parts": (written_through_parts, TWO),
    "checks": (checked, ONE),
    "no_grad": (without_gradient, TWO),
    "factories": (
        lambda x: (
            x + torch.arange(5) + torch.arange(1, 0, -0.2) + torch.linspace(0, 1, 5),
            x * torch.eye(3, 5) + torch.full_like(x, 0.5) + x.new_ones(5) + torch.zeros(3, 1),
            torch.arange(7, 1, -2),
        ),
        ONE,
    ),
    "sums": (lambda x: (x.sum(), x.sum((1, 3), True), x.mean(-1), x[0, 0].prod(0)), IMAGE),
    "extremes": (lambda x: (x.max(), x.max(1), x.min(0, True), x.amax(0), x.argmin(1)), ONE),
    "spreads": (lambda x: (x.var(), x.std(1), x.var(0, correction=0), torch.var_mean(x, 1)), ONE),
    "norms": (lambda x: (x.norm(), x.norm(1, 1), F.normalize(x), x.norm(torch.inf, 0)), ONE),
    "distances": (
        lambda x, y: (
            F.cosine_similarity(x, y),
            F.pairwise_distance(x, y),
            torch.cdist(x.float(), y.float()),
        ),
        TWO,
    ),
    "running": (lambda x: (x.cumsum(1), x.cumprod(0), (x > 0).cumsum(1), x.diff()), ONE),
    "softmax": (lambda x: (x.softmax(0) * x, x.log_softmax(1), x.logsumexp(1)), ONE),
    "running extremes": (lambda x: (x.cummax(1), x.relu().cummin(0), ORDER.cummax(-1)), ONE),
    "medians": (lambda x: (x.median(), x.median(1), x[:2].median(0, True)), ONE),
    "softmax of a hidden row": (
        lambda x: torch.ops.aten._safe_softmax(x.masked_fill(ROWS[:, None] == 0, -torch.inf), 1),
        ONE,
    ),
    "orders": (lambda x: (x.sort(0, True), x.topk(2), x.argsort(), (x > 1).any(1)), ONE),
    "bins": (
        lambda x: (
            torch.bucketize(x.detach(), torch.tensor([-1.0, 0, 1])),
            x * ORDER.float().histc(5, 0, 4),
        ),
        ONE,
    ),
    "products": (lambda x, y: (x @ y.T, x @ y[0], x[0].dot(y[0]), torch.outer(x[0], y[0])), TWO),
    "affine": (lambda x, y: (F.linear(x, y, y[:, 0]), torch.addmm(y[:, 0], x, y.T, beta=2)), TWO),
    "batches": (
        lambda x: (x[0].baddbmm(x[1], x[0, :, :6], alpha=2), torch.einsum("bcij,bcik->bjk", x, x)),
        IMAGE,
    ),
    "attention": (
        lambda q, k, m: (
            F.scaled_dot_product_attention(q, k, k * 2, is_causal=True, enable_gqa=True),
            F.scaled_dot_product_attention(q[:, :2], k, k, m > -1, scale=0.3),
            F.scaled_dot_product_attention(q[0, :2], k[0], k[1], m),
        ),
        [(2, 4, 5, 8), (2, 2, 5, 8), (5, 5)],
    ),
    "layer norms": (
        lambda x, w: (F.layer_norm(x, (5,), w[0], w[1]), F.rms_norm(x, (5,), w[2])),
        TWO,
    ),
    "channel norms": (
        lambda x, w: (
            F.group_norm(x, 2, w, w) * x,
            F.instance_norm(x, weight=w) * x,
            F.batch_norm(x, None, None, w, training=True) * x,
        ),
        [*IMAGE, (4,)],
    ),
    "cross entropy": (
        lambda x, y: (
            F.cross_entropy(x, CLASSES),
            F.cross_entropy(x, CLASSES, y[0].detach().abs(), label_smoothing=0.1),
            F.cross_entropy(x, y.softmax(1), reduction="none"),
            F.nll_loss(x, CLASSES, reduction="sum"),
        ),
        TWO,
    ),
    "losses": (
        lambda x, y: (
            F.mse_loss(x, y),
            F.l1_loss(x, y),
            F.smooth_l1_loss(x, y),
            F.binary_cross_entropy_with_logits(x, y.sigmoid()),
            F.kl_div(x, y.softmax(1), reduction="batchmean"),
        ),
        TWO,
    ),
    "convolutions": (
        lambda x, w: (
            F.conv2d(x, w, w[:, 0, 0, 0], 2, 1, groups=2),
            F.conv2d(x[0, :2], w, padding="same", dilation=2),
            F.conv1d(x[:, :2, 0], w[:, :, 0]),
            F.conv_transpose2d(x, w, None, 2, 1, 1),
        ),
        [*IMAGE, (4, 2, 3, 2)],
    ),
    "pools": (
        lambda x: (
            F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True),
            F.max_pool1d(x[0], 2, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.adaptive_max_pool2d(x.relu(), (3, 4), return_indices=True),
        ),
        IMAGE,
    ),
    "resizing": (
        lambda x: (
            F.interpolate(x, scale_factor=1.7),
            F.interpolate(x, 5, mode="nearest-exact"),
            F.interpolate(x, 9, mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=1.5, mode="bicubic"),
            F.interpolate(x[0], 4, mode="linear"),
        ),
        IMAGE,
    ),
    "antialiasing by the corners": (
        lambda x: F.interpolate(x.float(), (4, 9), None, "bilinear", True, antialias=True),
        IMAGE,
    ),
    "antialiasing": (lambda x: F.interpolate(x.float(), 3, mode="bicubic", antialias=True), IMAGE),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x.float(), grid.float(), align_corners=False),
        [*IMAGE, (2, 3, 3, 2)],
    ),
    "cond": (lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 3, (x,)), ONE),
}
LAYERS = {
    "lstm": (lambda: nn.LSTM(5, 4, 2, bidirectional=True, batch_first=True), [(2, 3, 5)]),
    "gru": (lambda: nn.GRU(5, 4, bias=False), [(3, 2, 5)]),
    "rnn": (lambda: nn.RNN(5, 4, nonlinearity="relu"), ONE),
    "cell": (lambda: nn.LSTMCell(5, 4), ONE),
    "attention layer": (lambda: nn.MultiheadAttention(8, 2), [(3, 2, 8)] * 3),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(8, 2, 16).eval(), [(3, 2, 8)]),
    "bilinear": (lambda: nn.Bilinear(5, 5, 2), TWO),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 2)), ONE),
}


def case(name):
    torch.manual_seed(0)
    make, shapes = CASES.get(name) or LAYERS[name]
    module = Lambda(make) if name in CASES else make()
    return module, [torch.randn(shape, requires_grad=True) for shape in shapes]


def gradients(results, inputs):
    torch.manual_seed(1)
    total = sum((x * torch.randn(x.shape)).sum() for x in results if x.requires_grad)
    return torch.autograd.grad(total, inputs, materialize_grads=True)


@pytest.mark.parametrize("name", [*CASES, *LAYERS])
def test_values_and_gradients_in_float32(name):
    module, inputs = case(name)
    expected, found = tensors_in(module(*inputs)), tensors_in(nc.narrow(module, "f32")(*inputs))
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)
    if name not in ("division", "remainders"):  # PyTorch has no derivative for a floor division.
        learned = [*inputs, *module.parameters()]
        pair = gradients(found, learned), gradients(expected, learned)
        torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*CASES, *LAYERS])
@torch.no_grad()
def test_values_in_float16(name):
    module, inputs = case(name)
    expected = tensors_in(in_type(module, inputs, torch.float16))
    for found, wanted in zip(tensors_in(nc.narrow(module, "f16")(*inputs)), expected, strict=True):
        if wanted.dtype == torch.float16:
            assert found.dtype == torch.float32 and torch.equal(found, found.half().float())
        assert torch.equal(found, wanted.to(found)) or distance(found, wanted) < 2e-3
