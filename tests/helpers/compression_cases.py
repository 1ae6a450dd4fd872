"""Real models to compress, each with samples, and with inputs of another kind to be judged on.

The errors here are worked out in NumPy from onnxruntime's outputs, with no code of narrowcast's.
"""

from collections.abc import Callable
from typing import NamedTuple

import huggingface_hub
import numpy as np
import onnxruntime
from exports import exported
from passages import PASSAGES, help_sentences, sentences_in
from real_samples import (
    SENTENCES,
    SMOLLM2,
    UNSEEN,
    VOICE,
    photo,
    prompt,
    prose,
    speech,
    tokenizer_of,
)
from scipy.signal import resample_poly
from scipy.special import log_softmax

MINILM = "Xenova/all-MiniLM-L6-v2"


class Case(NamedTuple):
    path: str
    samples: list
    options: dict
    """Those of `compress`."""
    unseen: list
    measure: str
    error: Callable
    """From the first output for each unseen input, of a model and of the original."""
    timed: dict


def session_of(path, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(str(path), options)


def first_outputs(session, inputs):
    names = [x.name for x in session.get_inputs()]
    return [session.run(None, {name: feeds[name] for name in names})[0] for feeds in inputs]


def cosine_distance(outputs, originals):
    def direction(output):
        pooled = output[0].astype(np.float64).sum(axis=0)
        return pooled / np.linalg.norm(pooled)

    return max(1 - direction(a) @ direction(b) for a, b in zip(outputs, originals, strict=True))


def mean_divergence(outputs, originals):
    def rows(output):
        return log_softmax(output.reshape(-1, output.shape[-1]).astype(np.float64), axis=1)

    pairs = zip(map(rows, outputs), map(rows, originals), strict=True)
    return np.concatenate([(np.exp(p) * (p - q)).sum(axis=1) for q, p in pairs]).mean()


def relative_l2(outputs, originals):
    pairs = zip(outputs, originals, strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def minilm():
    tokenizer = tokenizer_of(MINILM)
    tokenizer.no_truncation()

    def batch(texts):
        encodings = tokenizer.encode_batch(texts)
        fields = {
            "input_ids": "ids",
            "attention_mask": "attention_mask",
            "token_type_ids": "type_ids",
        }
        return {name: np.array([getattr(x, y) for x in encodings]) for name, y in fields.items()}

    known = help_sentences(128)
    texts = [*SENTENCES, *UNSEEN, *(x for passage in PASSAGES for x in sentences_in(passage))]
    return Case(
        huggingface_hub.hf_hub_download(MINILM, "onnx/model.onnx"),
        [batch(known[start::8]) for start in range(8)],
        {"metric": "cosine", "size": "17MB"},
        [batch([text]) for text in texts],
        f"1 - the worst cosine of {len(texts)} texts",
        cosine_distance,
        {"a sentence": batch(SENTENCES[:1]), "a passage": batch(PASSAGES[:1])},
    )


def smollm2():
    ids, tokenizer = prose(16 * 256), tokenizer_of(SMOLLM2)
    unseen = [prompt(tokenizer.encode(passage).ids) for passage in PASSAGES]
    return Case(
        str(exported("smollm2", "fused")),
        [prompt(ids[start : start + 256]) for start in range(0, len(ids), 256)],
        {"metric": "kl", "size": "104MB"},
        unseen,
        f"mean KL over {sum(x['input_ids'].size for x in unseen)} tokens",
        mean_divergence,
        {"a token": prompt(ids[:1]), "a prompt of 128": prompt(ids[:128])},
    )


def resnet():
    def crops(names):
        photos = (photo(name, 256)["pixel_values"] for name in names)
        corners = (slice(224), slice(-224, None))
        return [{"pixel_values": x[..., at, at].copy()} for x in photos for at in corners]

    unseen = crops(["chelsea", "rocket", "retina"])
    return Case(
        str(exported("resnet-50", "dynamo")),
        crops(["astronaut", "coffee", "hubble_deep_field", "immunohistochemistry"]),
        {"metric": "kl", "tolerance": 0.02},
        unseen,
        f"mean KL over {len(unseen)} crops of other photos",
        mean_divergence,
        {"a photo": unseen[0]},
    )


_SPOKEN = [  # Model-written, as a Piper voice's phonemes.
    "ðə fˈɛɹi lˈiːvz æt sˈɛvən, sˌoʊ wiː ʃˌʊd biː æt ðə hˈɑːɹbɚ.",  # noqa: RUF001
    "hˈɛvi snˈoʊ klˈoʊzd ðə mˈaʊntɪn pˈæs.",  # noqa: RUF001
    "ʃiː plˈæntɪd təmˈeɪɾoʊz ɐlˈɔŋ ðə sˈaʊθ wˈɔːl.",  # noqa: RUF001
    "ˈɪntɹəst ɹˈeɪts wɜː lˈɛft ʌntʃˈeɪndʒd ðɪs jˈɪɹ.",  # noqa: RUF001
    "hˌaʊ dˈuː aɪ ɹˈiːsɛt maɪ pˈæswɜːd?",  # noqa: RUF001
    "jˈɛs. θˈæŋk juː vˈɛɹi mˈʌtʃ, ænd ɡʊd nˈaɪt.",  # noqa: RUF001
]


def whisper():
    from transformers import WhisperFeatureExtractor

    onnxruntime.set_seed(0)
    voice = session_of(huggingface_hub.hf_hub_download("rhasspy/piper-voices", VOICE))
    sounds = (x.ravel() for x in first_outputs(voice, map(speech, _SPOKEN)))
    heard = [
        dict(
            WhisperFeatureExtractor()(
                resample_poly(x, 320, 441), sampling_rate=16_000, return_tensors="np"
            )
        )
        for x in sounds
    ]
    return Case(
        str(exported("whisper-tiny", "dynamo")),
        heard[:4],
        {"metric": "l2", "tolerance": 0.1},
        heard[4:],
        "the worst relative L2 of 2 other utterances",
        relative_l2,
        {"30 s of sound": heard[4]},
    )


CASES = {case.__name__: case for case in (minilm, smollm2, resnet, whisper)}
