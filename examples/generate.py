"""Generate text from one prompt in float32 and in a narrow format, and show where they part.

Each takes its likeliest token at every step. Up to the parting both have read the same text, so the
KL divergence there is the format's own doing. A near tie can part them although it is tiny.

Usage: python examples/generate.py MODEL.onnx TOKENIZER.json PROMPT [--to FORMAT | --to OTHER.onnx]
"""

import argparse

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text
from tokenizers import Tokenizer

import narrowcast as nc

PAST = "past_key_values"


def read(model, new, seen=0, earlier=None):
    """The model's outputs for `new` tokens. `earlier` has those for the ones that it has `seen`."""
    feeds = {
        "input_ids": np.array([new]),
        "attention_mask": np.ones((1, seen + len(new)), np.int64),
        "position_ids": seen + np.arange(len(new))[None],
        "use_cache_branch": np.array([seen > 0]),
    }
    for name, declared in model.inputs.items():
        if name.startswith(PAST):
            empty = np.zeros((1, declared.shape[1], 0, declared.shape[3]), declared.dtype)
            feeds[name] = earlier[name.replace(PAST, "present")] if earlier else empty
    return model({name: x for name, x in feeds.items() if name in model.inputs})


def generate(model, prompt, count):
    """For each step, the logarithm of every token's probability."""
    new, seen, outputs = prompt, 0, None
    for _ in range(count):
        outputs = read(model, new, seen, outputs)
        logits = np.asarray(outputs["logits"])[0, -1].astype(np.float64)
        yield logits - np.logaddexp.reduce(logits)
        new, seen = [logits.argmax()], seen + len(new)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a decoder with a cache: a path, or hf://...")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--to", default="bf16", help="a format, or a quantized copy of the model")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(options.tokenizer)
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt or options.tokens < 1:
        parser.error("expected a prompt, and at least one token to generate")

    wide = nc.onnx.load(options.model)
    is_file = options.to.endswith(".onnx")
    narrow = nc.onnx.load(options.to) if is_file else nc.narrow(wide, options.to)
    expected, actual = (np.array(list(generate(x, prompt, options.tokens))) for x in (wide, narrow))
    texts = [steps.argmax(1).tolist() for steps in (expected, actual)]
    differs = np.not_equal(*texts)
    shared = int(differs.argmax()) if differs.any() else options.tokens

    def shown(tokens):
        same, whole = (tokenizer.decode(x) for x in (prompt + tokens[:shared], prompt + tokens))
        return Text.assemble(whole[: len(same)], (whole[len(same) :], "bold red"))

    table = Table("float32", escape(options.to), expand=True)
    table.add_row(*map(shown, texts))
    Console().print(table)
    divergences = np.sum(np.exp(expected) * (expected - actual), axis=1)[: shared + 1]
    print(f"Mean KL divergence on the same text: {divergences.mean():.2g} nats")
    if not differs.any():
        print(f"They agree on all {shared} tokens")
        return
    print(f"They part at token {shared + 1}:")
    for token in (text[shared] for text in texts):
        chances = (np.exp(steps[shared, token]) for steps in (expected, actual))
        print(
            "  {!r}: {:.1%} in float32, {:.1%} narrow".format(tokenizer.decode([token]), *chances)
        )


if __name__ == "__main__":
    main()
