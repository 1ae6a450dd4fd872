"""A repeated call takes a shortcut, and must give what the first one gave."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.api.compiling.programs import Programs
from narrowcast.support.memory import address_of

BASE = np.arange(1, 13, dtype=np.float32)
LOOKALIKES = [
    BASE[:6],
    BASE[::2],
    BASE[5::-1],
    BASE[:6].astype(">f4"),
    BASE[:6].view(np.int32),
    np.frombuffer(b"\0" + BASE.tobytes(), np.float32, 6, 1),
    BASE[:6].astype(ml_dtypes.float8_e4m3fn),
    BASE[:6].astype(ml_dtypes.float8_e4m3fnuz),
    nc.asarray(BASE[:6], "bf16"),
    nc.asarray(BASE[:6], nc.Format(6, 9)),
    nc.asarray(BASE[:6], "bf16").to_device("reference"),
    *(3, 3.0, True, 2**63, 2**70, np.float32(3), np.float64(3), np.array(3.0)),
]


def assert_alike(actual, expected):
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
    assert_same_bits(actual, expected)


@pytest.fixture
def long_ways(monkeypatch):
    calls, get = [], Programs.get
    monkeypatch.setattr(Programs, "get", lambda *args: calls.append(args) or get(*args))
    return calls


def test_arguments_that_look_alike_are_told_apart():
    def scaled(x):
        return x * nc.asarray([0.1], "bf16")

    shared, expected = nc.jit(scaled), [nc.jit(scaled)(x) for x in LOOKALIKES]
    for _ in range(3):
        for x, wanted in zip(LOOKALIKES, expected, strict=True):
            assert_alike(shared(x), wanted)


def test_nestings_keywords_and_static_arguments_are_told_apart():
    spell = nc.jit(lambda *args, power=1, **kwargs: (args, kwargs, BASE**power))
    powered = nc.jit(lambda x, power=1: x**power, static_argnames="power")
    a, b = np.float32(2), np.float32(5)
    calls = [([a], [b]), ([a, b], []), ((a,), [b]), ({"p": a, "q": b},), ({"q": a, "p": b}, None)]
    for _, args in itertools.product(range(3), calls):
        assert spell(*args)[0] == args
    for _ in range(3):
        assert spell([a], {"y": b})[:2] == (([a], {"y": b}), {})
        assert spell(a, y=b)[:2] == ((a,), {"y": b})
        assert [powered(a), powered(a, 2), powered(a, power=3), powered(power=2, x=b)] == [
            2,
            4,
            8,
            25,
        ]


def test_a_list_is_one_operand_of_an_eager_operation():
    x = nc.asarray([1, 2], "bf16")
    for _ in range(3):
        assert [(x * [3.0, 5.0]).tolist(), (x * [7.0]).tolist()] == [[3, 10], [7, 14]]


def test_a_number_is_checked_at_every_call():
    add, x = nc.jit(lambda x, n: x + n), np.ones(2, np.int8)
    assert [add(x, n).tolist() for n in (1, 2)] == [[2, 2], [3, 3]]
    with pytest.raises(OverflowError, match="int8"):
        add(x, 300)


def test_the_usual_calls_take_the_shortcut(long_ways):
    function, x = nc.jit(lambda p, k: {"y": p["w"] * k}), nc.asarray(BASE, "bf16")
    model = nc.onnx.load(model_of([node("Neg", "x", "y")], {"x": ("float32", ["n"])}))
    calls = [lambda: function({"w": BASE}, 2.0), lambda: function({"w": x}, k=x), x.sum]
    for call in [*calls, lambda: x + x, lambda: model({"x": BASE})]:
        first = call()
        long_ways.clear()
        assert repr(call()) == repr(first) and not long_ways


def test_a_model_still_converts_and_checks_its_feeds():
    nodes, inputs = [node("Sub", "a b", "y")], {"a": ("int32", [2]), "b": ("int32", [2])}
    model, a = nc.onnx.load(model_of(nodes, inputs)), np.array([5, 7], np.int32)
    for _, b in itertools.product(range(3), [a * 2, a * np.int64(2), [10, 14]]):
        assert model({"b": b, "a": a})["y"].tolist() == [-5, -7]
    with pytest.raises(nc.Error, match="does not hold"):
        model({"a": a, "b": a * np.int64(2**40)})
    with pytest.raises(nc.Error, match="missing input"):
        model({"a": a})


def test_an_address_is_read_as_numpy_gives_it():
    for array in (BASE, BASE[7::-2], np.array(1.0), np.empty((0, 3))):
        assert address_of(array) == array.ctypes.data
