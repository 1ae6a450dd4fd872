"""A function that catches a refusal does not go on as if plain Python had raised it."""

import numpy as np
import pytest
from api.compiling.ways import WAYS, compiled

import narrowcast as nc

X = np.float32([1, 2])


def trying(expression):
    attempt = eval(f"lambda x, n: {expression}", {"np": np})

    def function(x, n):
        try:
            return x * attempt(x, n)
        except Exception:
            return -x

    return function


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "expression",
    [
        *("float(n)", "int(x[0])", "{3: 5}[n]", "len(str(n))", "type(n) == int", "x[x > 0]"),
        *("np.asarray(x)", "np.unique(x)", "x.strides[0]", "hasattr(n, 'bit_length')"),
    ],
)
def test_a_caught_refusal_is_raised_at_the_end(expression, way):
    with pytest.raises(nc.Error, match=r"<string>:1: .*The function caught this error"):
        compiled(way, trying(expression), "reference")(X, 3)


def test_outside_jit_too():
    function = trying("float(x[0])")
    for call in [
        lambda: nc.grad(lambda x: function(x, 3).sum())(X),
        lambda: nc.verify(function, (X, 3), "bf16"),
        lambda: nc.jit(function).lower(X, 3),
    ]:
        with pytest.raises(nc.Error, match="The function caught this error"):
            call()


@pytest.mark.parametrize("expression", ["len(n)", "list(x[0])", "x[5]", "x.reshape(3)", "hash(x)"])
def test_an_error_that_plain_python_raises_too_may_be_caught(expression):
    function = trying(expression)
    assert nc.jit(function)(X, 3).tolist() == function(X, 3).tolist() == [-1, -2]


def test_an_array_may_be_printed(capsys):
    nc.jit(lambda x, n: print(x, f"{x.sum()}", repr(n)))(X, 3)
    assert capsys.readouterr().out.count("Tracer") == 3
