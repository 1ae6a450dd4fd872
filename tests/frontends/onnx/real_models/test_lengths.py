"""Real models at many sizes: few programs, and the bits of one that is compiled for each."""

import numpy as np
import pytest
from bits import assert_same_bits
from compilations import counted
from exports import exported
from onnx_models import MINILM
from real_samples import prompt

import narrowcast as nc

pytestmark = pytest.mark.slow


def assert_like_exact(model, feeds, results):
    """A model that is narrowed anew compiles for its first shape alone."""
    expected = nc.narrow(model, "bf16")({name: np.array(x) for name, x in feeds.items()})
    for name, result in results.items():
        assert_same_bits(result, expected[name], name)


def programs_for(model, general, samples):
    with counted() as compiled:
        results = list(map(general, samples))
    for pair in zip(samples, results, strict=True):
        assert_like_exact(model, *pair)
    return len(compiled)


def test_minilm():
    draw = np.random.default_rng(0)

    def feeds(*shape):
        mask = (draw.random(shape) < 0.9).astype(np.int64)
        words = draw.integers(1000, 20000, shape)
        return {"input_ids": words, "attention_mask": mask, "token_type_ids": 0 * mask}

    model = nc.onnx.load(MINILM)
    general = nc.narrow(model, "bf16")
    assert (
        programs_for(model, general, [feeds(1, n) for n in (20, 23, *draw.integers(17, 256, 8))])
        == 2
    )
    shapes = [(1, 1), (1, 2), (0, 7), (1, 300), (1, 512), (3, 41), (5, 18), (2, 1)]
    programs_for(model, general, [feeds(*shape) for shape in shapes])


@pytest.mark.parametrize("name", ["resnet-50", "dinov2-small"])
def test_a_batch_of_images(name):
    model, draw = nc.onnx.load(exported(name, "dynamo")), np.random.default_rng(0)
    images = [draw.normal(size=(n, 3, 224, 224)).astype(np.float32) for n in (1, 2, 5)]
    samples = [{"pixel_values": x} for x in images]
    assert programs_for(model, nc.narrow(model, "bf16"), samples) == 2


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_decoding(exporter):
    model = nc.onnx.load(exported("smollm2", exporter))
    general, steps = nc.narrow(model, "bf16"), []
    cache = general(prompt(list(range(1000, 1027))))
    with counted() as compiled:
        for _ in range(12):
            feeds = prompt([int(np.asarray(cache["logits"])[0, -1].argmax())], cache)
            steps.append((feeds, cache := general(feeds)))
    assert sum(len(graph.inputs) > 1 for graph in compiled) == 1  # The others round the first past.
    assert_like_exact(model, *steps[1])
    assert_like_exact(model, *steps[-1])
