"""Running the same NumPy statements on NumPy's arrays, on `Array`s and under `jit`."""

import numpy as np
from bits import assert_same_bits

import narrowcast as nc
from narrowcast.trace.tree import flatten


def as_function(statements, **names):
    """A function from a dict of variables to all the variables that the statements leave."""

    def function(variables):
        scope = dict(variables)
        exec(statements, {"np": np, "nc": nc, **names}, scope)
        return scope

    return function


def assert_like_numpy(statements, arguments, device, rtol=0, **names):
    """Every variable ends with NumPy's type, shape and values. `jit` changes no argument."""

    def copies(wrap):
        return {k: wrap(v.copy()) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}

    function, given = as_function(statements, **names), copies(np.asarray)
    with np.errstate(all="ignore"):
        expected = function(copies(np.asarray))
    eager = function(copies(lambda x: nc.asarray(x, device=device)))
    compiled = nc.jit(function, device=device)(given)
    for way, variables in [("eager", eager), ("jit", compiled)]:
        for name, value in expected.items():
            pairs = zip(flatten(variables[name])[0], flatten(value)[0], strict=True)
            for actual, wanted in pairs:
                actual, wanted = np.asarray(actual), np.asarray(wanted)
                context = f"{name}, {way}, after: {statements}\nwith {arguments}"
                assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), context
                if rtol and wanted.dtype.kind == "f":
                    np.testing.assert_allclose(actual, wanted, rtol, err_msg=context)
                else:
                    assert_same_bits(actual, wanted, context)
    for name, value in arguments.items():
        assert_same_bits(given[name], value, f"argument {name} after: {statements}")


def random_key(generator, shape, arguments, basic=False):
    """The text of a valid key. The arrays and numbers that it names are added to `arguments`."""

    def named(value):
        name = f"k{len(arguments)}"
        arguments[name] = value
        return name

    count = int(generator.integers(1, 4))  # Every array and mask in a key has this many, or 1.
    items, axis, has_ellipsis = [], 0, False
    kinds = ["slice", "slice", "integer", "new", "ellipsis", "end"]
    while axis < len(shape):
        size = shape[axis]
        kind = generator.choice(kinds if basic else [*kinds, "array", "array", "mask", "bool"])
        if kind == "end" and not has_ellipsis:
            break
        if kind in ("new", "bool"):
            items.append("None" if kind == "new" else "True")
        elif kind == "ellipsis" and not has_ellipsis:
            items.append("...")
            axis, has_ellipsis = int(generator.integers(axis, len(shape) + 1)), True
        elif kind == "integer" and size:
            index = int(generator.integers(-size, size))
            items.append(named(index) if generator.random() < 0.4 else str(index))
            axis += 1
        elif kind == "array" and size:
            form = [(count,), (2, 1), (1,), (2, count)][generator.integers(4)]
            indices = generator.integers(-size, size, form)
            items.append(named(indices) if generator.random() < 0.7 else str(indices.tolist()))
            axis += 1
        elif (
            kind == "mask"
            and np.prod(covered := shape[axis : axis + generator.integers(1, 3)]) >= count
        ):
            mask = generator.permutation(np.prod(covered)).reshape(covered) < count
            items.append(f"np.array({mask.tolist()})")
            axis += len(covered)
        else:
            start, stop = (generator.choice(["", "", "", "", "1", "-1", "3", "-9"]) for _ in "ab")
            items.append(f"{start}:{stop}:{generator.choice(['', '', '-1', '2', '-2'])}")
            axis += 1
    return ", ".join(items) + "," if items else "()"
