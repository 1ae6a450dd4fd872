"""How `jit` treats arguments, results, closures and modes."""

import collections
import gc
import threading
import weakref

import numpy as np
import pytest
from api.compiling.ways import counted

import narrowcast as nc

X = nc.asarray([1, 2, 3], "bf16")
Pair = collections.namedtuple("Pair", "left right")


def test_nested_arguments_and_results():
    result = nc.jit(lambda tree, *, scale: {"pair": Pair(tree["a"][0] * scale, None), "n": [7]})(
        {"a": (X, None)}, scale=2
    )
    assert result["pair"].left.tolist() == [2, 4, 6]
    assert result["pair"].right is None
    assert result["n"][0].item() == 7


def test_results_never_share_memory_with_arguments():
    x = np.arange(3.0)
    first, second = nc.jit(lambda x: (x, x))(x)
    x[0] = 9
    assert first.tolist() == second.tolist() == [0, 1, 2]
    assert not np.shares_memory(np.asarray(first), np.asarray(second))


def test_arguments_are_released_without_the_cycle_collector():
    negate, x = nc.jit(np.negative), np.ones(3)
    negate(x.copy())
    alive = weakref.ref(x)
    gc.disable()
    try:
        negate(x)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_python_numbers_are_traced_and_weak():
    scale, traces = counted(lambda x, factor: x * (factor / 2))
    assert scale(X, 4.0).tolist() == [2, 4, 6]
    assert scale(X, np.sqrt(4.0)).dtype == X.dtype
    assert len(traces) == 1


def test_a_number_that_overflows_warns_on_every_call():
    x, add = nc.asarray([1], "f16"), nc.jit(np.add)
    assert add(x, 65000.0).tolist() == [64992]
    for call in (add, np.add, lambda x, _: nc.jit(lambda x: x + 1e6)(x)):
        with pytest.warns(RuntimeWarning, match="1000000.0 overflows float16"):
            assert call(x, 1e6).tolist() == [np.inf]


def test_static_arguments():
    @nc.jit(static_argnames="count")
    def head(x, count=1):
        return x[:count]

    assert [head(X).size, head(X, 2).size, head(X, count=3).size] == [1, 2, 3]
    with pytest.raises(TypeError, match="must be hashable"):
        head(X, [1])
    with pytest.raises(TypeError, match="static_argnames"):
        nc.jit(lambda x, count: x[:count])(X, 2)
    with pytest.raises(TypeError, match="static_argnames"):
        nc.jit(lambda x, name: x)(X, "text")
    with pytest.raises(ValueError, match="got size"):
        nc.jit(lambda x: x, static_argnames="size")


def test_equal_static_arguments_of_different_types_are_kept_apart():
    times = nc.jit(lambda x, factor: x * factor, static_argnames="factor")
    assert [times(np.arange(2), factor).dtype for factor in (1, 1.0)] == [np.int64, np.float64]


def test_compiled_functions_nest_and_close_over_traced_values():
    assert nc.jit(lambda x: nc.jit(lambda y: x + y)(X))(X).tolist() == [2, 4, 6]


def test_a_method():
    class Layer:
        bias = 1

        @nc.jit(static_argnames="self")
        def apply(self, x):
            return x + self.bias

    assert Layer().apply(X).tolist() == [2, 3, 4]


def test_a_traced_value_that_escapes():
    kept = []
    nc.jit(lambda x: kept.append(x) or x)(X)
    with pytest.raises(TypeError, match="after its function returned"):
        kept[0] + 1
    with pytest.raises(TypeError, match="from an earlier call"):
        nc.jit(lambda x: x + kept[0])(X)


def test_unusual_memory_is_read_correctly():
    values = np.arange(40, dtype=np.float32)
    unaligned = np.frombuffer(b"." + values.tobytes(), np.float32, offset=1)
    fields = np.rec.fromarrays([values.astype(np.uint8), values])["f1"]
    for x in (unaligned, fields, values.astype(">f4"), np.broadcast_to(values[1], 40)):
        assert nc.jit(lambda x: x + 1)(x).tolist() == (x + 1).tolist()
    assert nc.sum(np.array([0, 2, 255], np.uint8).view(bool)).item() == 2


def test_the_mode_is_part_of_the_key_and_local_to_a_thread():
    total, traces = counted(np.sum)
    total(X)
    seen = []
    with nc.math_mode("pedantic"):
        total(X)
        assert "mode=pedantic" in total.lower(X).graph
        other = threading.Thread(target=lambda: seen.append(nc.jit(np.sum).lower(X).graph))
        other.start()
        other.join()
    total(X)
    assert len(traces) == 3
    assert "mode=default" in seen[0]


def test_unknown_modes_and_devices():
    with pytest.raises(ValueError, match="pedantic, default"), nc.math_mode("quick"):
        pass
    with pytest.raises(ValueError, match="cpu, reference"):
        nc.jit(np.abs, device="tpu")
