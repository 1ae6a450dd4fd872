"""Sizes that vary: what a new length costs, and a decoder's step as its cache grows."""

import gc
import statistics
import time

import huggingface_hub
import numpy as np

import narrowcast as nc
from tests.helpers.exports import exported

MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"


def _minilm():
    return nc.narrow(nc.onnx.load(huggingface_hub.hf_hub_download(*MINILM)), "bf16")


def _sentences(batch, length):
    ones = np.ones((batch, length), np.int64)
    words = 1000 + 7919 * np.arange(ones.size).reshape(ones.shape) % 19000
    return {"input_ids": words, "attention_mask": ones, "token_type_ids": 0 * ones}


def _timed(call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def _megabytes():
    """From Linux's /proc."""
    gc.collect()
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith("RssAnon"))


def _mark(is_met, mark):
    return f"(mark {mark}: {'met' if is_met else 'MISSED'})"


def new_lengths():
    model = _minilm()
    model(_sentences(1, 20))
    compiling, _ = _timed(model, _sentences(1, 21))
    print(f"MiniLM in bf16, the second length, which compiles for a range: {compiling:.2f} s")
    pairs = [[_timed(model, x)[0] for x in [_sentences(1, n)] * 2] for n in range(22, 128)]
    extra = 1e3 * statistics.median(new - repeated for new, repeated in pairs)
    print(f"a new length, beyond a repeated one: {extra:.2f} ms {_mark(extra < 1, '1 ms')}")

    # The model has 512 positions, so a thousand shapes take several batch sizes.
    shapes = [(batch, length) for length in range(17, 142) for batch in range(1, 9)]
    np.random.default_rng(0).shuffle(shapes)
    model(_sentences(8, 142)), model(_sentences(7, 143))
    sizes = []
    for at in range(0, 1000, 250):
        for shape in shapes[at : at + 250]:
            model(_sentences(*shape))
        sizes.append(_megabytes())
    figures = ", ".join(f"{size:.1f}" for size in sizes)
    is_flat = sizes[-1] - sizes[0] < 5
    print(f"private memory after each 250 of 1,000 shapes: {figures} MB {_mark(is_flat, 'flat')}")


def decoding():
    """Each step's past is the last one's results, as they came."""
    model = nc.narrow(nc.onnx.load(exported("smollm2", "dynamo")), "bf16")
    names = {x: x.replace("past_key_values", "present") for x in model.inputs if "past" in x}

    def step(ids, past):
        start = next(iter(past.values())).shape[2]
        places = np.arange(start, start + len(ids))[None]
        mask = np.ones((1, start + len(ids)), np.int64)
        feeds = {"input_ids": np.array([ids]), "position_ids": places, "attention_mask": mask}
        results = model(feeds | past)
        token = int(np.asarray(results["logits"])[0, -1].argmax())
        return [token], {name: results[present] for name, present in names.items()}

    for length in (32, 1024):
        cache = np.random.default_rng(0).normal(size=(1, 3, length, 64)).astype(np.float32)
        state, seconds = ([1000], dict.fromkeys(names, cache)), []
        for _ in range(64):
            taken, state = _timed(step, *state)
            seconds.append(taken)
        usual = statistics.median(seconds)
        slow = ", ".join(f"{x:.1f} s" for x in seconds if x > 0.5)
        title = f"SmolLM2 in bf16, 64 tokens after {length}"
        print(f"{title}: {1e3 * usual:.1f} ms each; steps that compiled: {slow}", flush=True)
