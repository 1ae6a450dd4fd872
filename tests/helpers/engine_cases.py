"""Real models, in the files that onnxruntime's own tools make of them, with samples."""

from functools import partial
from itertools import pairwise

import huggingface_hub
import onnx
from exports import exported
from other_tools import to_float16, with_packed_weights
from passages import PASSAGES, sentences_in
from real_samples import SENTENCES, UNSEEN, photo, tokens

MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = [*UNSEEN, *(x for passage in PASSAGES for x in sentences_in(passage))]
PHOTOS = ("chelsea", "rocket", "coffee", "retina", "astronaut", "hubble_deep_field")


def _texts(repository, texts, count, names=("input_ids", "attention_mask", "token_type_ids")):
    """The second sample is a padded batch."""
    batches = [texts[at : at + 1 + 2 * (at == 1)] for at in range(count)]
    return [{x: y for x, y in tokens(repository, each).items() if x in names} for each in batches]


def _photos(count):
    pixels = (photo(name, 224)["pixel_values"] for name in PHOTOS[:count])
    return [{"pixel_values": x[..., :224, :224].copy()} for x in pixels]


_plain = partial(_texts, names=("input_ids", "attention_mask"))
_PAIRS = list(pairwise(TEXTS[4:]))

MODELS = {
    "minilm": (
        lambda: huggingface_hub.hf_hub_download(MINILM, "onnx/model.onnx"),
        partial(_texts, MINILM, SENTENCES),
    ),
    "t5": (
        partial(exported, "t5-small", "torchscript"),
        partial(_plain, "google-t5/t5-small", UNSEEN),
    ),
    "reranker": (
        partial(exported, "reranker", "torchscript"),
        partial(_texts, "cross-encoder/ms-marco-MiniLM-L6-v2", _PAIRS),
    ),
    "flan-t5": (
        partial(exported, "flan-t5-small", "dynamo"),
        partial(_plain, "google/flan-t5-small", TEXTS[4:]),
    ),
    "distilgpt2": (
        partial(exported, "distilgpt2", "dynamo"),
        partial(_plain, "distilbert/distilgpt2", TEXTS[9:]),
    ),
    "dinov2": (partial(exported, "dinov2-small", "dynamo"), _photos),
    "resnet": (partial(exported, "resnet-50", "dynamo"), _photos),
}
"""For each, a function that gives its path, and one that gives so many samples."""

FILES = {
    "f32": lambda source, destination, _: onnx.save(onnx.load(source), destination),
    "f16": to_float16(keep_io_types=True),
    "int4": with_packed_weights(block_size=32, is_symmetric=True),
    "int4, int8 activations": with_packed_weights(block_size=32, accuracy_level=4),
    "int4, dequantized": with_packed_weights("QDQ", block_size=32, is_symmetric=True),
}


def written(name, kind, folder):
    path = folder / f"{name}.{list(FILES).index(kind)}.onnx"
    source = str(MODELS[name][0]())
    if kind == "int4, dequantized":  # The tool raises the opset, and upgrades no node.
        onnx.save(onnx.version_converter.convert_version(onnx.load(source), 21), path)
        source = str(path)
    FILES[kind](source, path, None)
    return path
