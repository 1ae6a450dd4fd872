"""Inputs for the real models: text, prompts with an empty cache, and photos."""

import json
import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from paths import ROOT

SENTENCES = json.loads((ROOT / "examples" / "sentences.json").read_text())["sentences"]
UNSEEN = [
    "translate English to German: The house is wonderful, but the roof leaks whenever it rains.",
    "summarize: " + "Researchers followed the herd and recorded where it crossed the river. " * 5,
    "Yes.",
    "def add(a, b): return a + b  # 1234567890 !!! ???",
    "Quelle heure est-il à Paris ? Wie spät ist es in Berlin?",
    "Answer step by step. If a train covers 120 km in 1.5 hours, how fast is it?",
    "THE QUICK BROWN FOX JUMPS OVER THE LAZY DOG",
    "the the the the the the the the the the the the",
    # In flan, this takes a product past 65504 that stays just below it on the sentences seen.
    "The references are part of a container\N{RIGHT SINGLE QUOTATION MARK}s value.",
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def tokenizer_of(repository):
    tokenizers = pytest.importorskip("tokenizers")
    path = huggingface_hub.hf_hub_download(repository, "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.enable_padding()
    return tokenizer


def tokens(repository, texts):
    """One padded batch. A text may be a pair."""
    encodings = tokenizer_of(repository).encode_batch(texts)
    return {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }


def prose(length):
    """SmolLM2's tokens for English that comes with Python: the topics of its help."""
    from pydoc_data.topics import topics

    text = re.sub(r"\s+", " ", " ".join(topics[x] for x in ("objects", "execmodel", "import")))
    ids = tokenizer_of(SMOLLM2).encode(text * 2).ids[:length]
    assert len(ids) == length
    return ids


def prompt(ids, cache=None):
    """SmolLM2's inputs. `cache` is its outputs for the tokens before these."""
    names = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    empty = np.zeros((1, 3, 0, 64), np.float32)
    past = {f"past_key_values.{x}": cache[f"present.{x}"] if cache else empty for x in names}
    start = past["past_key_values.0.key"].shape[2]
    return past | {
        "input_ids": np.array([ids]),
        "attention_mask": np.ones((1, start + len(ids)), np.int64),
        "position_ids": np.arange(start, start + len(ids))[None],
    }


def photo(name, size):
    """One of scikit-image's, normalised as for ImageNet. `size` is the short side."""
    skimage = pytest.importorskip("skimage")
    image = getattr(skimage.data, name)()
    shape = [round(side * size / min(image.shape[:2])) for side in image.shape[:2]]
    pixels = (skimage.transform.resize(image, shape) - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    return {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")}


def speech(phonemes):
    """A Piper voice's inputs, with its usual noise."""
    path = huggingface_hub.hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    numbers = json.loads(Path(path).read_text("utf-8"))["phoneme_id_map"]
    ids = [x for letter in f"^{phonemes}" for x in (*numbers[letter], *numbers["_"])] + numbers["$"]
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.float32([0.667, 1, 0.8]),
    }
