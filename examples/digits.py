"""Train one small network on scikit-learn's digits, in five kinds of arithmetic.

Usage: python examples/digits.py PLOT.png
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import narrowcast as nc

EPOCHS, BATCH, RATE, HIDDEN = 150, 32, 0.02, 64


def fp8_matmul(a, b):
    """Operands in fp8, with a scale for each block of 32 along the axis that is summed."""
    a, b = nc.quantize(a, "mxfp8_e4m3", axis=1), nc.quantize(b, "mxfp8_e4m3", axis=0)
    return a.dequantize("bf16") @ b.dequantize("bf16")


class Recipe(NamedTuple):
    stored: str
    """The format of the weights between steps."""
    computed: str
    """The format of the network, forward and backward."""
    stochastic: bool = False
    loss_scale: int = 1
    matmul: Callable = np.matmul


RECIPES = {
    "f32": Recipe("f32", "f32"),
    "bf16": Recipe("bf16", "bf16"),
    "bf16, stochastic updates": Recipe("bf16", "bf16", stochastic=True),
    "f16, loss scaling": Recipe("f32", "f16", loss_scale=1024),
    "fp8 matmuls": Recipe("f32", "bf16", matmul=fp8_matmul),
}


def predict(weights, images, recipe):
    first, first_bias, second, second_bias = (w.astype(recipe.computed) for w in weights)
    hidden = np.tanh(recipe.matmul(images.astype(recipe.computed), first) + first_bias)
    return recipe.matmul(hidden, second) + second_bias


def loss(weights, images, labels, recipe):
    scores = nc.log_softmax(predict(weights, images, recipe))
    return -np.mean(scores[np.arange(len(labels)), labels].astype("f32"))


@nc.jit(static_argnames="recipe")
def train_epoch(weights, seed, images, labels, order, recipe):
    """One native loop over the batches, which are the rows of `order`."""

    def step(state, rows):
        weights, seed = state
        scaled = nc.grad(lambda w: loss(w, images[rows], labels[rows], recipe) * recipe.loss_scale)
        updated = []
        for w, gradient in zip(weights, scaled(weights), strict=True):
            new = w.astype("f32") - gradient.astype("f32") * (RATE / recipe.loss_scale)
            # To nearest, an update under half an ulp is lost. Stochastically, it counts on average.
            noise = {"rounding": "stochastic", "seed": seed} if recipe.stochastic else {}
            updated.append(nc.cast(new, recipe.stored, **noise))
            seed = seed + 1
        return (updated, seed), None

    return nc.scan(step, (weights, seed), order)[0]


@nc.jit(static_argnames="recipe")
def evaluate(weights, images, labels, recipe):
    guesses = np.argmax(predict(weights, images, recipe), axis=1)
    return loss(weights, images, labels, recipe), 100 * np.mean(guesses == labels)


def train(name, recipe, training, test):
    """The training loss and the test accuracy after each epoch."""
    generator, count = np.random.default_rng(0), len(training[0])
    first, second = (generator.normal(size=shape) / 8 for shape in [(64, HIDDEN), (HIDDEN, 10)])
    start = first, np.zeros(HIDDEN), second, np.zeros(10)
    weights, seed = [nc.asarray(w, recipe.stored) for w in start], nc.asarray(0)
    losses, accuracies = [], []
    for _ in track(range(EPOCHS), f"{name:<25}"):
        order = generator.permutation(count)[: count - count % BATCH].reshape(-1, BATCH)
        weights, seed = train_epoch(weights, seed, *training, order, recipe)
        losses.append(float(evaluate(weights, *training, recipe)[0]))
        accuracies.append(float(evaluate(weights, *test, recipe)[1]))
    return losses, accuracies


def main(path):
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images / 16, labels, test_size=0.3, random_state=0)
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for number, (name, recipe) in enumerate(RECIPES.items()):
        losses, accuracies = train(name, recipe, training=split[::2], test=split[1::2])
        print(f"{name}: training loss {losses[-1]:.3f}, test accuracy {accuracies[-1]:.1f}%")
        dots = {"marker": "o", "markevery": (4 * number, 20)}  # Four of the lines overlap.
        left.semilogy(range(1, EPOCHS + 1), losses, label=name, **dots)
        right.plot(range(1, EPOCHS + 1), accuracies, **dots)
    left.set(xlabel="epoch", ylabel="training loss")
    right.set(xlabel="epoch", ylabel="test accuracy (%)", ylim=(88, 99))
    left.legend()
    figure.savefig(path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
