"""The user's functions that the stored pickles name."""

import numpy as np

import narrowcast as nc


def plain(x, power=2):
    return np.sum(x**power / 3)


def gram(x):
    return x @ x.T


def forward(x, power=2):
    return plain(x, power), x


def backward(x, change):
    return x * change * 7, None


decorated = nc.jit(plain)
steep = nc.custom_vjp(plain)
steep.defvjp(forward, backward)
