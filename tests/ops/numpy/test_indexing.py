"""Reading and writing by index gives what NumPy gives."""

import numpy as np
import pytest
from numpy_programs import assert_like_numpy, random_key

import narrowcast as nc

X = np.arange(60.0).reshape(3, 4, 5)
ARGUMENTS = {"x": X, "i": np.array([[2, -1], [0, 1]]), "j": np.array([3, 0]), "n": 1}

READS = [
    "x[i, j]",
    "x[i, :, j]",
    "x[:, i, j]",
    "x[:, i, ..., j]",
    "x[1, :, j]",
    "x[None, i, None, j]",
    "x[np.ix_([0, 2], [1], [4, 4, 0])]",
    "x[[True, False, True]]",
    "x[:, X[0] % 3 == 0]",
    "x[X > 100]",
    "x[True], x[False], x[0, np.True_, j]",
    "x[[]], x[()], x[range(2)]",
    "x[n], x[:, n, -n], x[n, :, j], x[n, n, n]",
    "x[j.astype(np.uint8) // 2, j.astype(np.uint64)]",
    "x[n + np.arange(2)]",
    "list(x[0])",
    "np.take(x, i * 7, 1, mode='wrap'), np.take(x, i * 70, mode='clip'), x.take(j > 0, -1)",
    "np.take_along_axis(x, i[None, :1], 2), np.take_along_axis(x, j, None)",
    "np.choose(i % 3, [x[0, :2, :2], 7, x[1, 0, :2]])",
    "i.choose([j, j * 2], mode='wrap'), np.choose(i, [j, 2.5], mode='clip')",
    "np.select([x < 10, x < 30], [x, -x], 0.5), np.select([j > 0], [j])",
    "np.compress([0, 1, 1], x, 0), x.compress([True, False, True]), np.extract(X > 50, x)",
]

WRITES = [
    "x[1:, ::-2] = -1",
    "x[i, j] = x[0, 0]",
    "x[i, :, j] = x[0, :, 0]",
    "x[[0, 0, 0], 1, 1] = [1, 2, 3]",
    "x[[0, 0, 1]] += 1",
    "x[0] = np.ones((1, 1, 4, 5))",
    "x[1:] = x[:-1]",
    "x[...] = x[::-1, ::-1]",
    "x[X > 30] = np.arange(29)",
    "x[x > 30] = 0",
    "x[x[:, 0, 0] > 10] = x[0]",
    "x[:, x[0] > 7] = x[:, 0, :1]",
    "x[1, :, x[0, 0] > 2] = x[0, :, 0]",
    "x[x.sum() > 0] = 4",
    "x[n] = 5; x[:, n, n] *= 2; x[n, n, n] -= 1",
    "i[0] = 2.9; i[1] = x[0, 0, :2] * -1.5",
    "x.fill(n); j.fill(2.5)",
    "x = -x; x[1].sort(); x.sort(axis=0)",
    "np.put(x, i, [7, 8, 9]); x[1].put([25, -1], 0.5, mode='wrap')",
    "np.put_along_axis(x, i[None, :1], -x[..., :2], 2); np.put_along_axis(x, j, 9, None)",
    "np.putmask(x, x > 20, [1, 2, 3])",
    "np.copyto(x, x[0], where=x > 30); np.copyto(dst=j, src=7)",
    "np.fill_diagonal(x[0], [1, 2]); np.fill_diagonal(x[1].T, n, wrap=True)",
    "np.fill_diagonal(x[:, :3, :3], -1)",
    "x[0] = np.inf; np.nan_to_num(x[:, 1], copy=False)",
]


@pytest.mark.parametrize("expression", READS)
def test_reads(expression, device):
    assert_like_numpy(f"y = {expression}", ARGUMENTS, device, X=X)


@pytest.mark.parametrize("statements", WRITES)
def test_writes(statements, device):
    assert_like_numpy(statements, ARGUMENTS, device, X=X)


@pytest.mark.parametrize(("device", "count"), [("reference", 600), ("cpu", 20)])
@pytest.mark.thorough
def test_random_keys(device, count):
    generator = np.random.default_rng(count)
    for _ in range(count):
        shape = tuple(
            generator.choice([0, 1, 2, 3, 4], generator.integers(5), p=[0.04, *[0.24] * 4])
        )
        arguments = {"x": np.arange(np.prod(shape, dtype=int)).reshape(shape)}
        key = random_key(generator, shape, arguments)
        chosen = eval(f"x[{key}]", {"np": np}, arguments)
        arguments["v"] = np.asarray(-1 - np.arange(chosen.size).reshape(chosen.shape))
        assert_like_numpy(f"x = np.copy(x); y = x[{key}].copy(); x[{key}] = v", arguments, device)


def test_item_takes_a_flat_position_or_an_index():
    x = nc.asarray(X)
    assert (x.item(7), x.item(1, 2, 3), x.item((2, 0, -1))) == (7, 33, 44)


def test_a_mask_that_is_known_can_be_read():
    x = nc.asarray(X, "bf16")
    assert x[x > 56].tolist() == [57, 58, 59]
    x[x > 56] += 1
    assert x[2, 3].tolist() == [55, 56, 58, 59, 60]
    for found in (np.nonzero(x > 58), np.where(x > 58), (x > 58).nonzero()):
        assert [axis.tolist() for axis in found] == [[2, 2], [3, 3], [3, 4]]
    assert np.flatnonzero(x > 58).tolist() == [58, 59]
    assert np.argwhere(x > 59).tolist() == [[2, 3, 4]]


@pytest.mark.parametrize(
    "statement",
    [
        "x[0, i]",
        "x[i - 4, 0]",
        "x[i * 0, i]",  # The flat position is in range.
        "x[i] = 0",
        "x[0, i] = 0",
        "x[i[0]][0] = 1",
        "x[-i.astype(np.uint64)]",
        "x[-i.astype(np.uint64)] = 0",
        "np.add.at(x, i, 1)",
        "np.power.at(x, i, 2)",
        "np.put(x, i * 20, 1)",
        "np.take_along_axis(x, i[:, None, None], 1)",
        "np.put_along_axis(x, i[:, None, None], 0, 1)",
        "np.choose(i, [x[0, 0, :2], 1])",
        "np.choose(i // 4 - 1, [x[0, 0, :2], 1])",
    ],
)
def test_an_index_out_of_range_is_found_at_run_time(statement, device):
    last = (
        statement
        if " = " in statement or ".at" in statement or "put" in statement
        else f"x = {statement}"
    )
    scope = {"np": np}
    exec(f"def function(x, i):\n    {last}\n    return x", scope)
    indices = np.array([4, 0])
    for function in (scope["function"], nc.jit(scope["function"])):
        x = nc.asarray(X.copy(), device=device)
        with pytest.raises(IndexError, match="<string>:2") as caught:
            function(x, nc.asarray(indices))
        assert isinstance(caught.value, nc.Error)
        assert x.tolist() == X.tolist()
