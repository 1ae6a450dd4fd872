"""Nothing that a function reads from outside its arguments is ever stale."""

import collections
import concurrent.futures
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import pickle
import random
import sys
import threading
import types

import numpy as np
import pytest
import tools
from api.compiling.ways import WAYS, compiled, counted
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.api.surroundings import replacing

X = np.float32([[1, 2], [3, 5]])
MODULES = {
    each.__name__: each
    for each in (collections, contextvars, copy, dataclasses, enum, functools, threading, types)
}


def script(source):
    """The globals of a module that has run `source`, in which `; ` ends a line."""
    names = {"np": np, "nc": nc, "X": X, **MODULES}
    exec(source.replace("; ", "\n"), names)
    return names


def assert_follows(function, run, changes):
    """The first two calls take the long way and the shortcut."""
    assert run(X).tolist() == run(X).tolist() == function(X).tolist()
    for change in changes:
        before = function(X).tolist()
        change()
        assert before != function(X).tolist() == run(X).tolist() == run(X).tolist()


PLACES = [
    ("v = {0}; f = lambda x: x * v", "v"),
    ("v = {0}; g = lambda: v; f = lambda x: [x * g() for _ in 'a'][0]", "v"),
    ("f = (lambda v: lambda x: x * v)({0})", "f.__closure__[0].cell_contents"),
    ("d = dict(v={0}); f = lambda x: x * d['v']", "d['v']"),
    ("d = dict(v={0}); f = lambda x: [x * v for v in d.values()][0]", "d['v']"),
    ("d = [(1, [{0}])]; f = lambda x: x * d[0][1][-1]", "d[0][1][0]"),
    ("d = collections.OrderedDict(v={0}); f = lambda x: x * d.get('v')", "d['v']"),
    ("d = collections.UserDict(v={0}); f = lambda x: x * d['v']", "d['v']"),
    ("d = collections.deque([{0}]); f = lambda x: x * d[0]", "d[0]"),
    ("o = types.SimpleNamespace(v={0}); f = lambda x: x * o.v", "o.v"),
    ("o = threading.local(); o.v = {0}; f = lambda x: x * o.v", "o.v"),
    ("m = types.ModuleType('m'); m.v = {0}; f = lambda x: x * m.v", "m.v"),
    ("class A: v = {0}; o = A(); f = lambda x: x * o.v", "A.v"),
    ("class A: v = {0}; o = A(); f = lambda x: x * o.v", "o.v"),
    ("class A: __slots__ = 'v'; o = A(); o.v = {0}; f = lambda x: x * (lambda p: p.v)(o)", "o.v"),
    ("class A: __call__ = lambda s, x: x * s.v; f = A(); f.v = {0}", "f.v"),
    ("class A: w = property(lambda s: s.v); o = A(); o.v = {0}; f = lambda x: x * o.w", "o.v"),
    ("class A: m = lambda s, x: x * s.v; class B(A): pass; o = B(); o.v = {0}; f = o.m", "o.v"),
    ("v = {0}; class A: m = staticmethod(lambda: v); f = lambda x: x * A().m()", "v"),
    ("class A: pass; o = A(); o.v = {0}; n = 'v'; f = lambda x: x * getattr(o, n)", "o.v"),
    ("v = {0}; f = lambda x: x * globals()['v']", "v"),
    ("f = lambda x, *, v={0}: x * v", "f.__kwdefaults__['v']"),
    ("f = lambda x: x * f.v; f.v = {0}", "f.v"),
    ("f = functools.partial(lambda x, v: x * v, v={0})", "f.keywords['v']"),
    ("d = [{0}]; f = functools.partial(lambda d, x: x * d[0], d)", "d[0]"),
    ("v = {0}; g = nc.jit(lambda x: x * v); f = lambda x: g(x)", "v"),
    ("v = {0}; g = nc.grad(lambda x: (x * v).sum()); f = lambda x: g(x)", "v"),
]


@pytest.mark.parametrize(("source", "place"), PLACES)
def test_a_number_in_any_place(source, place):
    names = script(source.format(2.0))
    changes = [functools.partial(exec, f"{place} = {value}", names) for value in ("3.0", "2")]
    assert_follows(names["f"], nc.jit(names["f"], device="reference"), changes)


@pytest.mark.parametrize(("source", "place"), PLACES)
def test_an_array_in_any_place(source, place):
    names = script(source.format("X + 1"))
    statements = [f"{place}[0] += 1", f"{place} = X * 7", f"{place}[1] = 0", f"{place} = X[0] + 0"]
    changes = [functools.partial(exec, statement, names) for statement in statements]
    assert_follows(names["f"], nc.jit(names["f"]), changes)


@pytest.mark.parametrize(
    "statements",
    [
        "from settings import K",
        "from settings import other, K as k;  K = k",
        "from settings import K;  (lambda: K)()",
        "import settings;  K = settings.K",
        "K = 1;  match 2:;   case module.K as K: pass",
    ],
)
def test_a_name_that_the_function_imports(statements, monkeypatch):
    module = types.ModuleType("settings")
    module.K, module.other = 2, 0
    monkeypatch.setitem(sys.modules, "settings", module)
    names = script(f"def f(x):;  {statements};  return x * K")
    names["module"] = module
    assert_follows(names["f"], nc.jit(names["f"]), [lambda: setattr(module, "K", 5)])


ONLY_BY_THE_PROGRAM = [
    *("x @ w", "w - x", "np.maximum(w, x) / w.shape[0] * len(w)", "x @ w.T + w[1]", "x * 0 + w"),
    *("np.concatenate([w, x])", "w.reshape(-1)[::3] * x", "nc.asarray(w)[(x > 2).astype(int)]"),
    *("sum(x * row for row in w)", "x * w if isinstance(w, np.ndarray | nc.Array) else x"),
]
BY_NUMPY_TOO = [
    *("x @ (2 * w)", "x @ w + x * w.sum()", "x * np.sqrt(w)", "x * float(w[0, 0])", "x * (X * w)"),
    *("x if w[0, 0] > 2 else -x", "x * np.asarray(w)", "x * np.array([w, w])", "x * w[[1, 0]]"),
    *("x * nc.asarray(w, 'f64')", "x * w.tolist()", "x * copy.copy(w)", "x * w.T.ravel()[2:]"),
    *("x * np.dot(X, w)", "x * np.linalg.inv(np.array(w))"),
]


@pytest.mark.parametrize("make", [np.array, lambda values: nc.asarray(values.copy())])
@pytest.mark.parametrize("expression", ONLY_BY_THE_PROGRAM + BY_NUMPY_TOO)
def test_any_use_of_a_writable_array(expression, make):
    names = script("")
    function = eval(f"lambda x: {expression}", names)
    names["w"] = original = make(X + np.eye(2, dtype=X.dtype))
    run, traces = counted(function)

    def write():
        assert names["w"] is original
        original[...] = X * X + 2

    changes = [write, lambda: names.update(w=make(X / 4))]
    assert_follows(lambda x: function(nc.asarray(x)), run, changes)
    assert len(traces) == (1 if expression in ONLY_BY_THE_PROGRAM else 3)


@pytest.mark.parametrize("way", WAYS)
def test_under_every_transformation(way, device):
    w, rate = X + 1, [2.0]

    def function(x):
        return x @ w * rate[0] + w.T

    run = compiled(way, function, device)
    assert_follows(function, run, [lambda: w.fill(3), lambda: rate.insert(0, 4.0)])


def test_new_containers_of_new_arrays_need_no_new_trace():
    state = types.SimpleNamespace(layers=[(X + 1, {"bias": X[0] + 0})], step=0)

    def function(x):
        for w, extra in state.layers:
            x = x @ w + extra["bias"]
        return x

    def train():
        state.layers = [(w + 1, {"bias": extra["bias"] * 2}) for w, extra in state.layers]
        state.step += 1

    run, traces = counted(function)
    assert_follows(function, run, [train] * 3)
    assert len(traces) == 1


def test_two_names_for_one_array_may_part():
    names = script("a = b = X + 1; f = lambda x: x * a + b + (a is b)")
    changes = [lambda: names.update(b=names["a"].copy()), lambda: names.update(b=X + 0)]
    assert_follows(names["f"], nc.jit(names["f"]), changes)


def test_a_static_argument():
    @dataclasses.dataclass(unsafe_hash=True, repr=False)
    class Layer:
        scale: float = dataclasses.field(compare=False)
        w: np.ndarray = dataclasses.field(compare=False)

        def __repr__(self):
            return "Layer"

        def shifted(self, x):
            return x + self.w

        @nc.jit(static_argnames="self")
        def apply(self, x):
            return self.shifted(x) * self.scale

    first, second = Layer(2, X + 0), Layer(2, X * 5)
    for _ in range(2):
        for layer in (first, first, second, second):
            assert layer.apply(X).tolist() == ((X + layer.w) * layer.scale).tolist()
        first.scale, second.w[0] = 3, 9


def test_code_that_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "some_helpers.py").write_text("scale = 2\ndef scaled(x): return x * scale\n")
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        from some_helpers import scaled

        return scaled(x)

    def change(name, value):
        return lambda: setattr(sys.modules["some_helpers"], name, value)

    def reload():
        sys.modules["some_helpers"].scaled.__code__ = (lambda x: x + 1).__code__

    changes = [change("scale", 3), reload, change("scaled", np.negative)]
    assert_follows(function, nc.jit(function), changes)
    del sys.modules["some_helpers"]


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("v = 0.0; f = lambda x: np.copysign(x, v)", "v = -0.0"),
        ("v = np.float32(2); f = lambda x: x * v", "v = np.float32(3)"),
        ("E = enum.Enum('E', 'a b'); v = E.a; f = lambda x: x * v.value", "v = E.b"),
        ("v = 1; class E(int): m = lambda _: v; e = [E()]; f = lambda x: x * max(e).m()", "v = 2"),
        ("s = set(); f = lambda x: x + len(s)", "s.add(1)"),
        ("b = bytearray(1); f = lambda x: x + b[0]", "b[0] = 1"),
        ("v = contextvars.ContextVar('v'); v.set(1); f = lambda x: x * v.get()", "v.set(2)"),
        ("w = X + 0; v = np.broadcast_to(w[0], (2, 2)); f = lambda x: x * v", "w[0] = 9"),
        ("w = X + 0; f = lambda x: x.sum(0) + w[0]", "w.shape = 4"),
        ("w = X.astype('>f4'); f = lambda x: x * w", "w[0] = 9"),
        ("w = np.array([1, 0]); f = lambda x: x[w]", "w[0] = 0"),
        ("w = np.array([True, False]); f = lambda x: x[w]", "w[1] = True"),
        ("w = X + 0; f = lambda x: x * w if type(w) is np.ndarray else x", "w[0] = 9"),
        ("w = X + 0; f = lambda x: x * np.ndarray.sum(w)", "w[0] = 9"),
        ("p = np.polynomial.Polynomial([1, 2]); f = lambda x: x * p(2.0)", "p.coef[0] = 9"),
        ("q = nc.quantize(X, 'mxint8'); f = lambda x: x * q.dequantize()", "q.elements[0] = 0"),
        ("class A: pass; o = A(); f = lambda x: x * getattr(o, 'v', 1)", "o.v = 2"),
        ("f = lambda x: x * abs(-2)", "abs = lambda n: 3"),
    ],
)
def test_other_changes(source, change):
    names = script(source)
    assert_follows(names["f"], nc.jit(names["f"]), [functools.partial(exec, change, names)])


def test_a_tensor_of_another_library():
    tensor = tools.module("torch").ones(2)
    run = nc.jit(lambda x: x * tensor)
    assert_follows(lambda x: x * tensor.numpy(), run, [lambda: tensor.add_(1)])


def test_an_array_that_gives_a_model_its_shape():
    inputs = {"x": ("float32", [2, 2]), "shape": ("int64", [2])}
    model = nc.onnx.load(model_of([node("Reshape", "x shape", "y")], inputs))
    shape = np.array([1, 4])

    def function(x):
        return model({"x": x, "shape": shape})["y"]

    assert_follows(function, nc.jit(function), [lambda: np.copyto(shape, [4, 1])])


@pytest.mark.parametrize(
    "source",
    [
        "n = 0; def f(x):; \tglobal n; \tn += 1; \treturn x * n",
        "w = X + 0; def f(x):; \ty = x * w; \tw[0] += 1; \treturn y + w",
        "w = X + 0; v = w[0]; def f(x):; \ty = x * w; \tv[:] += 1; \treturn y + w",
        "g = np.random.default_rng(0); f = lambda x: x + g.integers(99, size=2)",
        "np.random.seed(0); f = lambda x: x + np.random.randint(99)",
        "import random; random.seed(0); f = lambda x: x + random.randrange(99)",
        "c = iter(range(9)); f = lambda x: x + next(c)",
    ],
)
def test_a_function_that_changes_what_it_reads_is_traced_at_each_call(source):
    def results(wrap):
        run = wrap(script(source)["f"])
        return [run(X).tolist() for _ in range(4)]

    assert results(nc.jit) == results(lambda function: function)
    for repeated in (nc.vmap, lambda f: lambda x: nc.fori_loop(0, 2, lambda i, x: f(x), x)):
        with pytest.raises(nc.Error, match=r"test_surroundings.py:\d+: .*traced once.* pass|Pass"):
            results(repeated)


@pytest.mark.parametrize(
    "update",
    ["s.w = s.w - x", "s.total += x.sum()", "s.all = {k: w - x for k, w in s.all.items()}"],
)
def test_a_traced_value_cannot_update_what_is_outside(update):
    names = script(f"s = types.SimpleNamespace(w=X, total=0, all=dict(a=X)); def f(x): {update}")
    before = dict(vars(names["s"]))
    for run in (nc.jit(names["f"]), nc.grad(lambda x: names["f"](x) or x.sum())):
        with pytest.raises(nc.Error, match=r"stores it in '\w+', outside itself. Return the"):
            run(X)
        assert all(getattr(names["s"], name) is value for name, value in before.items())


def test_a_branch_may_draw_and_may_not_write():
    w, generator = X + 0, random.Random(0)
    noisy = nc.jit(lambda x: nc.cond(True, lambda: x + generator.random(), lambda: x))
    assert noisy(X).tolist() != noisy(X).tolist()
    with pytest.raises(nc.Error, match="changes an array or a number outside itself"):
        nc.cond(False, lambda: w.fill(0), lambda: None)


def test_what_is_not_read_causes_no_trace():
    @dataclasses.dataclass
    class Trainer:
        rate: float = 2.0
        steps: int = 0
        traces: int = 0

        def scaled(self, x):
            nonlocal count
            self.traces += 1
            count += 1
            tally[0] += 1
            logging.getLogger("x").warning("tracing")
            log.warning("tracing")
            return x * self.rate * options["scale"] + (generator.random() if self.rate > 5 else 0)

    trainer, count, tally, options = Trainer(), 0, [0], {"scale": 1, "epoch": 0}
    log, generator = logging.getLogger(__name__), np.random.default_rng(0)
    run = nc.jit(trainer.scaled)
    for step in range(3):
        trainer.steps = options["epoch"] = step
        trainer.rate = float("2")
        generator.random()
        assert run(X).tolist() == (X * 2).tolist()
    assert (trainer.traces, count, tally) == (1, 1, [1])


def test_a_read_only_array_is_a_constant_and_is_packed_once():
    w = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    product = nc.jit(lambda x: x @ w)

    def weights_after_calls():
        for rows in (40, 50):
            assert product(np.eye(rows, 64, dtype=np.float32)).tolist() == w[:rows].tolist()
        return len(product._programs.weights)

    assert weights_after_calls() == 0
    w.flags.writeable = False
    assert weights_after_calls() == 1
    w.flags.writeable = True
    w[0] = 7
    assert weights_after_calls() == 0


def test_a_writable_array_is_still_a_weight():
    mask, w = np.float32([0, -1e9]), np.ones((2, 2), np.float32)

    def function(x):
        return (x @ w + mask) * 0.5

    narrowed = nc.narrow(function, "f16")
    for masked in (1, 0):
        mask[:] = -1e9 * (np.arange(2) == masked)
        assert narrowed(X * 0)[0, masked].item() == -65504 / 2
    assert nc.sweep(function, X, ["f16"])["f16"].weight_bytes == 12
    assert [finding.kind for finding in nc.verify(function, X, "f16").findings] == ["constant"]
    assert len(nc.jit(function).trace(X)[1]) == 1


def test_every_array_is_back_in_its_place():
    class Layer:
        def __init__(self):
            self.pair, self.log = (X + 0, X + 1), []

        @functools.cached_property
        def turned(self):
            return self.pair[0].T

        def __call__(self, x, fails=False):
            self.last = self.pair[1]
            self.log.append(self.last)
            return x @ self.turned if not fails else 1 / 0

    layer = Layer()
    pair = layer.pair
    assert_follows(layer, nc.jit(layer), [lambda: pair[0].fill(2)])
    fresh = Layer()
    nc.jit(fresh)(X)
    assert {type(x) for x in (fresh.turned, fresh.last, *fresh.log)} == {np.ndarray}
    with pytest.raises(ZeroDivisionError):
        nc.jit(layer, static_argnames="fails")(X, True)
    assert layer.pair is pair


def test_threads_trace_and_read_at_once():
    w, start = X + 1, threading.Barrier(4)
    run, traces = counted(lambda x: x[: len(x)] @ w)  # `len` fixes the size.

    def work(rows):
        start.wait()
        x = np.ones((rows, 2), np.float32)
        return run(x).tolist() == (x @ pickle.loads(pickle.dumps(original))).tolist()

    original = w
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            assert all(pool.map(work, range(1, 5)))
            w += 1
    assert w is original and len(traces) == 4


def test_a_trace_may_wait_for_another_threads(monkeypatch):
    monkeypatch.setattr(replacing, "PATIENCE", 0.01)
    w = X + 1

    def function(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return x * w + pool.submit(nc.jit(lambda x: x @ w), X).result()

    assert_follows(function, nc.jit(function), [lambda: w.fill(2)])


def test_a_long_chain_of_objects():
    chain = None
    for _ in itertools.repeat(None, 3 * sys.getrecursionlimit()):
        chain = [chain]
    assert nc.jit(lambda x: x * len(chain))(X).tolist() == X.tolist()


def test_a_proxy_whose_attributes_are_no_dict():
    class Proxy:
        __slots__ = ()
        scale = 2.0

        def __getattr__(self, name):
            return len

    proxy = Proxy()
    assert nc.jit(lambda x: x * proxy.scale)(np.float32(3)) == 6
