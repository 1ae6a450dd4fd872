"""Every way to run a function of arrays and numbers that must give what plain Python gives."""

import numpy as np

import narrowcast as nc


def _in_a_branch(function):
    return lambda *args: nc.cond(True, function, function, *args)


def _in_a_loop(function):
    def looped(*args):
        return nc.scan(lambda carry, _: (carry, function(*args)), 0, length=2)[1][1]

    return looped


def _mapped(function):
    return lambda *args: nc.vmap(function, None, axis_size=2)(*args)[1]


def _beside_a_gradient(function):
    def with_aux(scale, *args):
        return scale, function(*args)

    return lambda *args: nc.grad(with_aux, has_aux=True)(np.float32(1), *args)[1]


WAYS = {
    "jit": lambda function: function,
    "inner jit": nc.jit,
    "narrow": lambda function: nc.narrow(function, "f64"),
    "cond": _in_a_branch,
    "scan": _in_a_loop,
    "vmap": _mapped,
    "grad": _beside_a_gradient,
}


def compiled(way, function, device="cpu"):
    return nc.jit(WAYS[way](function), device=device)


def counted(function, **options):
    """`function` compiled, and a list that gets an item each time that it is traced."""
    traces = []
    return nc.jit(lambda *args: traces.append(1) or function(*args), **options), traces
