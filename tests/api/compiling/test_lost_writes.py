"""A write to an argument is returned, or is an error."""

import numpy as np
import pytest
from api.compiling.ways import WAYS, compiled

import narrowcast as nc

W, G = np.float32([[4, 6], [8, 2]]), np.float32([[1, 2], [3, 4]])
LOST = r"test_lost_writes.py:\d+: .* writes to its argument {}; .*Return it, or write to a copy"


def function_of(statements):
    names = {"np": np}
    exec(f"def step(w, g):\n {statements}", names)
    return names["step"]


@pytest.mark.parametrize("way", ["jit", "inner jit", "narrow", "cond", "vmap", "grad"])
@pytest.mark.parametrize(
    "statements",
    [
        "w -= g",
        "w[0] = 1; return g",
        "w.T[1:] *= 2; return w.sum()",
        "np.add(g, 1, out=w); return w[0]",
        "np.add.at(w, [0], g[0]); w = w + 1; return w",
    ],
)
def test_a_write_that_is_not_returned(statements, way):
    with pytest.raises(nc.Error, match=r"writes to its argument .*Return it, or write to a copy"):
        compiled(way, function_of(statements))(W, G)


@pytest.mark.parametrize(
    "run",
    [
        lambda step: nc.grad(step)(W, G),
        lambda step: nc.jvp(step, (W, G), (W, G)),
        lambda step: nc.vjp(step, W, G),
        lambda step: nc.vmap(step)(W, G),
        lambda step: nc.cond(True, step, step, W, G),
        lambda step: nc.scan(lambda total, w: (total + step(w, 1), None), 0, W),
        lambda step: nc.while_loop(lambda w: step(w, 1) > 0, np.negative, W),
        lambda step: nc.verify(step, (W, G), "bf16"),
    ],
)
def test_outside_jit_too(run):
    with pytest.raises(nc.Error, match=LOST.format("w")):
        run(function_of("w -= g; return w.sum()"))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "statements", ["w -= g; return w", "w[0] = g[1]; return w.T", "w = w.copy(); w -= g; return -w"]
)
def test_the_remedies(statements, way):
    step, w = function_of(statements), W.copy()
    run = compiled(way, nc.jit(step) if way == "scan" else step)
    assert run(w, G).tolist() == step(W.copy(), G).tolist()
    assert w.tolist() == W.tolist()


@pytest.mark.parametrize(
    ("statements", "name"),
    [
        ("w['b'] = w['b'] - g", "w.b"),
        ("w['a'][0] += g; return w['b']", "w.a.0"),
        ("del w['b']", "w"),
    ],
)
def test_a_change_to_a_container(statements, name):
    with pytest.raises(nc.Error, match=LOST.format(name)):
        nc.jit(function_of(statements))({"a": [W], "b": W.copy()}, G)
    returned = function_of(statements.partition(";")[0] + "; return w")
    results = nc.jit(returned)({"a": [W], "b": W.copy()}, G), returned({"a": [W + 0], "b": W}, G)
    np.testing.assert_equal(*({key: np.array(x) for key, x in each.items()} for each in results))


def test_an_array_of_rank_0_is_written_to_and_a_scalar_is_not():
    step = nc.jit(function_of("before = w; w += g; return before * 1"))
    for _ in range(2):
        for scalar in (3.0, np.float32(3), nc.asarray([3.0])[0]):
            assert step(scalar, 1).item() == 3
        for array in (np.array(3.0), nc.asarray(3.0)):
            with pytest.raises(nc.Error, match=LOST.format("w")):
                step(array, 1)


@pytest.mark.parametrize("way", ["jit", "inner jit", "narrow", "cond", "vmap", "grad"])
def test_a_write_to_memory_that_another_argument_shares(way):
    step, memory = function_of("w += 1; return w"), np.zeros((4, 4))
    run = compiled(way, step)

    @nc.jit(static_argnames="column")
    def inside(x, column):
        return WAYS[way](nc.jit(step))(x[:, 0], x[:, column])

    assert run(memory[:, 0], memory[:, 1]).tolist() == inside(memory, 1).tolist() == [1] * 4
    assert run(memory[0], memory[1]).tolist() == [1] * 4
    for call in [
        lambda: run(memory[:, 0], memory[:, 0]),
        lambda: run(memory[0], memory.ravel()[3:7]),
        lambda: run(nc.asarray(memory)[::-1], memory),
        lambda: inside(memory, 0),
    ]:
        with pytest.raises(ValueError, match=r"shares it with another array.*Pass a copy"):
            call()


def test_arguments_that_are_only_read_may_share_memory():
    def step(w, g, h):
        w -= g * h
        return w

    assert nc.jit(step)(W, G, G).tolist() == (W - G * G).tolist()
