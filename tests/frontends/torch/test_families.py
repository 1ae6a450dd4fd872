"""Small random models of ten families, against PyTorch's own runs of them."""

import pytest

import narrowcast as nc

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from modules import distance, in_type  # noqa: E402
from small_modules import FAMILIES, sample_for, small_model  # noqa: E402

pytestmark = pytest.mark.thorough


def loss_of(logits):
    return logits.log_softmax(-1)[..., 3].mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_in_float32(family):
    model, sample = small_model(family), sample_for(family)
    found, expected = nc.narrow(model, "f32")(**sample), model(**sample)
    assert type(found) is type(expected)
    assert distance(found.logits, expected.logits) < 1e-5
    learned = [x for x in model.parameters() if x.requires_grad]
    ours, theirs = (
        torch.autograd.grad(loss_of(x.logits), learned, materialize_grads=True)
        for x in (found, expected)
    )
    # The gradient of the keys' bias is zero but for rounding, so each is held to the whole's scale.
    floor = 1e-3 * float(torch.cat([x.flatten() for x in theirs]).norm())
    for mine, wanted in zip(ours, theirs, strict=True):
        assert (mine - wanted).norm() < 1e-4 * max(wanted.norm(), floor)


@pytest.mark.parametrize("fmt", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_error_is_like_that_of_pytorch(family, fmt):
    model, sample = small_model(family), sample_for(family)
    wide = model(**sample).logits
    ours = distance(nc.narrow(model, fmt)(**sample).logits, wide)
    theirs = distance(in_type(model, sample, getattr(torch, fmt)).logits, wide)
    assert theirs / 2 < ours < 2 * theirs
