"""One model's logits as two cards compute them, and what fast fp8 accumulation costs.

The cards differ only in how their matrix units add. A rare last bit of a product is enough: each
later rounding spreads it, until most logits differ, while neither card is any less right.

Usage: python examples/cards.py MODEL.onnx TOKENIZER.json PROMPT [--format F] [--cards A B]
"""

import argparse

import numpy as np
from generate import read
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tokenizers import Tokenizer

import narrowcast as nc


def divergence(expected, actual):
    """The mean KL divergence of rows of logits, in nats."""
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (expected, actual))
    return np.sum(np.exp(p) * (p - q), axis=1).mean()


def compare_cards(wide, tokenizer, prompt, fmt, cards):
    models = [wide, *(nc.narrow(wide, fmt, accumulate=card) for card in cards)]
    exact, first, second = (np.asarray(read(x, prompt)["logits"], float)[0] for x in models)
    table = Table("next token", "float32", *cards, title=f"Logits in {fmt}", box=None)
    for token in np.argsort(-exact[-1])[:5]:
        logits = (f"{x[-1, token]:.4f}" for x in (exact, first, second))
        table.add_row(Text(repr(tokenizer.decode([token]))), *logits)
    table.add_row("KL", "", *(f"{divergence(exact, x):.2g}" for x in (first, second)))
    Console().print(table)
    print(
        f"{np.sum(first != second):,} of {first.size:,} logits differ between the cards, by up to "
        f"{abs(first - second).max():.2g}. Their KL divergence is {divergence(first, second):.2g}\n"
    )


def compare_long_sums():
    """The terms are positive, as in a sum of squares, so what is cut off never cancels."""
    units, generator = ["h100", "h100:fast", "b200"], np.random.default_rng(0)
    table = Table("terms", *units, title="Error of a sum in e4m3fn", box=None)
    for depth in (256, 1024, 4096, 16384, 65536):
        a, b = (nc.asarray(generator.random(x), "e4m3fn") for x in [(16, depth), (depth, 16)])
        exact = np.asarray(a, float) @ np.asarray(b, float)
        totals = (np.asarray(nc.matmul(a, b, accumulate=unit, dtype="f32")) for unit in units)
        table.add_row(f"{depth:,}", *(f"{abs(x / exact - 1).mean():.3%}" for x in totals))
    Console().print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a decoder: a path, or hf://...")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--format", default="bf16")
    parser.add_argument("--cards", nargs=2, default=["a100", "h100"], metavar="UNIT")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(options.tokenizer)
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt:
        parser.error("expected a prompt")
    compare_cards(nc.onnx.load(options.model), tokenizer, prompt, options.format, options.cards)
    compare_long_sums()


if __name__ == "__main__":
    main()
