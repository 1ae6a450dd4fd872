"""SmolLM2-135M against onnxruntime, at lengths that neither has seen before.

`python -m benchmarks.language LLAMA-BENCH MODEL.gguf...` reports llama.cpp on those files too.
"""

import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import narrowcast as nc
from benchmarks.harness import ROUNDS, SETTLE_SECONDS, relative_error
from narrowcast.support.threads import thread_count

CONTEXT, STEPS, PROMPT = 130, 24, 512
"""Decoding starts after `CONTEXT` tokens, and takes `STEPS` more in each round."""
SPARE_MEGABYTES = 500
TOKENS = np.random.default_rng(0).integers(100, 20_000, (1, 1024))

CASES = [
    # The file, the format that narrowcast gives it, and the marks for decoding and for a prompt.
    ("fused", "bf16", 1.6, 0.9),
    ("int4", None, 1, 0.9),
    ("dynamo", "bf16", None, None),
]


class Text:
    """A model that is part of the way through `TOKENS`. It is fed the cache that it gave."""

    def __init__(self, run, inputs):
        self._run, self._inputs, self._seen = run, inputs, 0
        empty = np.zeros((1, 3, 0, 64), np.float32)
        self._cache = {name: empty for name in inputs if name.startswith("past")}

    def read(self, count):
        """The logits after `count` more tokens, and the seconds that they took."""
        start, self._seen = self._seen, self._seen + count
        feeds = self._cache | {
            "input_ids": TOKENS[:, start : self._seen].copy(),
            "attention_mask": np.ones((1, self._seen), np.int64),
        }
        if "position_ids" in self._inputs:
            feeds["position_ids"] = np.arange(start, self._seen)[None]
        began = time.perf_counter()
        outputs = self._run(feeds)
        logits = np.asarray(outputs["logits"])[0, -1].copy()
        self._cache = {x: outputs[x.replace("past_key_values", "present")] for x in self._cache}
        return logits, time.perf_counter() - began


def _ours(path, fmt):
    model = nc.onnx.load(path)
    return nc.narrow(model, fmt) if fmt else model


def _onnxruntime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def _in_turns(title, turns, mark):
    """Each turn takes a round's number, and gives what `Text.read` does for each of its calls."""
    logits, seconds = ({name: [] for name in turns} for _ in range(2))
    for number in range(ROUNDS):
        for name, turn in turns.items():
            time.sleep(SETTLE_SECONDS)
            results, times = zip(*turn(number), strict=True)
            logits[name] += results
            seconds[name] += times
    error = relative_error(*map(np.float64, logits.values()))
    if not error < 0.25:
        raise SystemExit(f"{title}: narrowcast's result is wrong, by {error:.3g}")
    ours, theirs = map(statistics.median, seconds.values())
    ratio = theirs / ours
    verdict = "" if mark is None else f" (mark {mark}x: {'met' if ratio >= mark else 'MISSED'})"
    print(f"{title}: {ratio:.2f}x onnxruntime{verdict}, error {error:.2g}")
    for name, times in seconds.items():
        median, longest = statistics.median(times) * 1e3, max(times) * 1e3
        print(f"    {name:<24}{median:10.3f} ms   longest {longest:.3f}", flush=True)


def _decoding(run, inputs):
    text = Text(run, inputs)
    for count in (CONTEXT, 1, 1, 1):
        text.read(count)
    return lambda number: [text.read(1) for _ in range(STEPS)]


def _prompting(run, inputs):
    for count in (PROMPT - ROUNDS - 1, PROMPT - ROUNDS):
        Text(run, inputs).read(count)
    return lambda number: [Text(run, inputs).read(PROMPT - number)]


def _peak_megabytes(path, fmt):
    """Of a process that loads the model, reads a prompt and then decodes."""
    model = _ours(path, fmt)
    text = Text(model, model.inputs)
    for count in (PROMPT, *[1] * 8):
        text.read(count)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _memory(title, path, fmt):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        peak = pool.apply(_peak_megabytes, (path, fmt))
    stored = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
    weights = stored / 2 if fmt else stored
    verdict = "met" if peak < weights + SPARE_MEGABYTES else "MISSED"
    mark = f"{weights:.0f} of weights + {SPARE_MEGABYTES}"
    print(f"{title}, peak memory: {peak:.0f} MB (mark {mark}: {verdict})", flush=True)


def smollm2():
    from tests.helpers.exports import exported

    for form, fmt, decoding_mark, prompt_mark in CASES:
        path, title = exported("smollm2", form), f"SmolLM2 ({form}){f' in {fmt}' if fmt else ''}"
        if sys.platform == "linux":
            _memory(title, path, fmt)
        model = _ours(path, fmt)
        runs = {"narrowcast": model, "onnxruntime": _onnxruntime(path)}
        for job, turn, mark in [
            ("one token", _decoding, decoding_mark),
            (f"a prompt of {PROMPT}", _prompting, prompt_mark),
        ]:
            turns = {name: turn(run, model.inputs) for name, run in runs.items()}
            _in_turns(f"{title}, {job}", turns, mark)


def llama_cpp(bench, files):
    """It gives the logits of a prompt's last token only, which saves it a fifth of the products."""
    jobs = {
        "one token": ["-p", 0, "-n", ROUNDS * STEPS, "-d", CONTEXT],
        f"a prompt of {PROMPT}": ["-p", PROMPT, "-n", 0],
    }
    for file in files:
        for job, options in jobs.items():
            command = [bench, "-m", file, "-t", thread_count(), "-r", 3, "-o", "json", *options]
            done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
            (result,) = json.loads(done.stdout)
            milliseconds = statistics.median(result["samples_ns"]) / 1e6 / (result["n_gen"] or 1)
            print(f"llama.cpp, {Path(file).name}, {job}: {milliseconds:.3f} ms", flush=True)


if __name__ == "__main__":
    smollm2()
    if sys.argv[1:]:
        llama_cpp(sys.argv[1], sys.argv[2:])
