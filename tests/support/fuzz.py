"""Damage ONNX's node tests, format names and decimal text, and see what narrowcast makes of them.

Each trial must give a result or a narrowcast `Error`. A seed decides all of one trial:

    export PYTHONPATH=tests/helpers
    python tests/support/fuzz.py KIND FIRST_SEED COUNT [--device cpu] [--seconds S]

It prints a line for each fault and each long run, and then the counts as JSON.
"""

import argparse
import faulthandler
import json
import random
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from node_cases import cases
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import narrowcast as nc
from narrowcast.errors import CompilerError
from narrowcast.frontends.onnx.operators import repetition
from narrowcast.support import limits

ADDRESS_SPACE, FREE_MEMORY, SECONDS_A_TRIAL = 3 * 2**30, 2**26, 3
LARGE = [10**5, 2**31]
INTEGERS = [*range(-3, 9), 17, 64, 65, 1000, 10**5, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 3.0, 1e-40, 1e5, 1e30, np.inf, -np.inf, np.nan]
TYPES = [x for x in TensorProto.DataType.values() if x not in (0, TensorProto.STRING)]


@cache
def small_cases():
    """Half of the cases are functions written out, which are long and much alike."""
    return [x for x in cases().values() if len(x.model) < 3000 and "expanded" not in x.name]


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from graphs_in(attribute.g)


def any_node(rng, model):
    return rng.choice([node for graph in graphs_in(model.graph) for node in graph.node])


def change_attribute(rng, model, feeds):
    """Give a wild value to any attribute of the operator, whether it was set or not."""
    node = any_node(rng, model)
    known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    if not known:
        return
    name = rng.choice(sorted(known))
    old = next((each for each in node.attribute if each.name == name), AttributeProto())
    integers = list(old.ints) or [1] * rng.randrange(1, 5)
    integers[rng.randrange(len(integers))] = rng.choice(INTEGERS)
    value = {
        "INT": rng.choice(INTEGERS),
        "INTS": integers + [1] * (rng.random() < 0.1),
        "FLOAT": rng.choice(FLOATS),
        "FLOATS": rng.choices(FLOATS, k=rng.randrange(1, 4)),
        "STRING": rng.choice([b"", b"\xff", b"none", b"SAME_LOWER", b"cubic", old.s[:-1]]),
    }.get(known[name].type.name)
    if old.name:
        node.attribute.remove(old)
    if value is not None:
        node.attribute.append(helper.make_attribute(name, value))


def changing_an_input(change):
    def mutate(rng, model, feeds):
        if feeds:
            name = rng.choice(sorted(feeds))
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                feeds[name] = np.asarray(change(rng, feeds[name]))

    return mutate


@changing_an_input
def change_values(rng, array):
    flat = array.flatten()
    if flat.size:
        wild = np.array(rng.choice(INTEGERS if array.dtype.kind in "iub" else FLOATS))
        flat[rng.choice([rng.randrange(flat.size), slice(None)])] = wild.astype(array.dtype)
    return flat.reshape(array.shape)


@changing_an_input
def change_shape(rng, array):
    shape, at = list(array.shape), rng.randrange(array.ndim + 1)
    shape[at : at + rng.randrange(2)] = rng.choice([[], [0], [1], [2], [3], [7]])
    return np.resize(array, shape)


@changing_an_input
def change_type(rng, array):
    return array.real.astype(np.float64).astype(helper.tensor_dtype_to_np_dtype(rng.choice(TYPES)))


def stretch(model, feeds, old, new):
    """Make every input's axes of size `old` as long as `new`, in a few bytes."""
    for name in [name for name, array in feeds.items() if old in array.shape]:
        array = feeds.pop(name)
        shape = np.array([new if size == old else size for size in array.shape])
        model.graph.initializer.append(numpy_helper.from_array(shape, f"{name}.shape"))
        value = numpy_helper.from_array(np.resize(array, 1))
        made = helper.make_node("ConstantOfShape", [f"{name}.shape"], [name], value=value)
        model.graph.node.insert(0, made)


def change_size(rng, model, feeds):
    stretch(model, feeds, rng.randrange(1, 6), rng.choice(LARGE))


def change_wiring(rng, model, feeds):
    nodes = [node for graph in graphs_in(model.graph) for node in graph.node]
    names = ["", *(name for node in nodes for name in (*node.input, *node.output))]
    node = rng.choice(nodes)
    ends = rng.choice([node.input, node.input, node.output])
    at = rng.randrange(len(ends) + 1)
    ends[:] = [*ends[:at], *rng.choices(names, k=rng.randrange(3)), *ends[at + rng.randrange(2) :]]


def change_operator(rng, model, feeds):
    if rng.random() < 0.5:
        any_node(rng, model).op_type = rng.choice(small_cases()).proto.graph.node[0].op_type
    else:
        model.opset_import[0].version = rng.randrange(onnx.defs.onnx_opset_version() + 2)


MUTATIONS = [
    *[change_attribute, change_shape, change_values] * 2,
    *[change_type, change_size, change_wiring, change_operator],
]


def opened(case):
    model = case.proto
    return model, dict(zip((x.name for x in model.graph.input), case.inputs, strict=True))


def declare(rng, model, feeds):
    """Make the model agree with its feeds, and take some of them in as constants."""
    del model.graph.input[:]
    for name, array in feeds.items():
        tensor = numpy_helper.from_array(array, name)
        if rng.random() < 0.4:
            model.graph.initializer.append(tensor)
        else:
            declared = helper.make_tensor_value_info(name, tensor.data_type, array.shape)
            model.graph.input.append(declared)


def structure(seed, device):
    rng = random.Random(seed)
    model, feeds = opened(rng.choice(small_cases()))
    for mutate in rng.choices(MUTATIONS, k=rng.choice([1, 1, 2, 3])):
        mutate(rng, model, feeds)
    declare(rng, model, feeds)
    loaded = nc.onnx.load(model, device=device)
    (nc.narrow(loaded, "bf16") if rng.random() < 0.2 else loaded)(feeds)


def set_attribute(model, feeds, name, kind, size):
    node = model.graph.node[0]
    old = next((each for each in node.attribute if each.name == name), AttributeProto())
    if old.name:
        node.attribute.remove(old)
    value = size if kind == "INT" else [size] * (len(old.ints) or 2)
    node.attribute.append(helper.make_attribute(name, value))


def fill(model, feeds, name, size):
    with np.errstate(all="ignore"):
        feeds[name] = np.full(feeds[name].shape, size).astype(feeds[name].dtype)


@cache
def extremes():
    """For each operator: every integer attribute, short input and size in turn, made large."""
    found = {}
    for case in small_cases():
        model, feeds = opened(case)
        op = model.graph.node[0].op_type
        known = onnx.defs.get_schema(op).attributes if onnx.defs.has(op) else {}
        kinds = {name: each.type.name for name, each in known.items()}
        edits = [(set_attribute, *pair) for pair in kinds.items() if pair[1].startswith("INT")]
        edits += [(fill, name) for name, array in feeds.items() if array.ndim < 2]
        edits += [(stretch, old) for array in feeds.values() for old in array.shape if old < 6]
        for edit in edits:
            found.setdefault((op, *edit), case)
    return [(case, *edit, size) for (_, *edit), case in found.items() for size in LARGE]


def extreme(seed, device):
    case, edit, *arguments = extremes()[seed % len(extremes())]
    model, feeds = opened(case)
    edit(model, feeds, *arguments)
    declare(random.Random(seed), model, feeds)
    nc.onnx.load(model, device=device)(feeds)


def damaged(rng, whole, alphabet):
    pieces = list(whole)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(pieces) + 1)
        removed, added = rng.choice([(1, 1)] * 6 + [(1, 0), (0, 1), (len(pieces), 0)])
        pieces[at : at + removed] = rng.choices(alphabet, k=added)
    return pieces


def file(seed, device):
    rng = random.Random(seed)
    model, feeds = opened(rng.choice(small_cases()))
    declare(rng, model, feeds)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as written:
        data = damaged(rng, model.SerializeToString(), [*range(256), *range(24)] + [0, 1, 2] * 20)
        Path(written.name).write_bytes(bytes(data))
        nc.onnx.load(written.name, device=device)(feeds)


NAMES = ["bf16", "e5m4", "e11m52", "float8_e4m3fn", "binary8p4se", "binary63p53uf", "e8m0fnu"]
NUMBERS = ["-1.5e-3", "1_000", "inf", "nan", "4.9e-324", "1.7976931348623158e308", ".5", "255"]
LETTERS = [*"0123456789" * 4, *"emps_+-., \0\n\u0661\xb2\u0130\ud800", "9" * 30, "0" * 5000]


def text(seed, device):
    rng = random.Random(seed)
    name, number = rng.choice([*NAMES, "int8", "uint64", "int4", "bool"]), rng.choice(NUMBERS)
    if rng.random() < 0.5:
        name = "".join(damaged(rng, name, LETTERS))
    else:
        number = "".join(damaged(rng, number, LETTERS))
    array = nc.asarray(number, name)
    if isinstance(array.dtype, nc.Format):
        nc.finfo(name)
    again = nc.asarray(str(array), name) if array.dtype != bool else array
    assert repr(again) == repr(array), "what was printed does not read back"


class Overdue(BaseException):
    pass


def interrupt(*_):
    raise Overdue


def outcome(trial, seed, device):
    """A valid model may ask for years of work, so only importing and compiling must end soon."""
    try:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_A_TRIAL)
        trial(seed, device)
    except (Exception, Overdue) as error:
        # Without a limit on its address space, the process would have been granted that memory.
        unasked = isinstance(error.__context__, MemoryError) and "constants" in str(error)
        if isinstance(error, nc.Error) and not (isinstance(error, CompilerError) or unasked):
            return "refused"
        frames = traceback.extract_tb((error.__context__ if unasked else error).__traceback__)
        verdict = "long" if isinstance(error, Overdue) and is_running(frames) else "fault"
        ours = [x for x in frames if "narrowcast" in Path(x.filename).parts] or frames
        shown = [x for x in ours if "operators" in x.filename][-1:] + ours[-2:]
        where = " > ".join(f"{Path(x.filename).name}:{x.lineno}" for x in shown)
        print(f"{verdict} at seed {seed}: {where}: {error!r:.200}", flush=True)
        return verdict
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "ran"


def is_running(frames):
    files = {Path(frame.filename).name for frame in frames}
    return not files.isdisjoint(["executable.py", "interpreter.py"])


def main():
    trials = {trial.__name__: trial for trial in (structure, extreme, file, text)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=trials)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--device", default="reference")
    parser.add_argument("--seconds", type=float, default=np.inf)
    options, counts = parser.parse_args(), Counter()
    extremes()  # Not in the time of the first trial.
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    limits.free_memory = lambda: FREE_MEMORY
    repetition.MOST_UNROLLED = 100  # Reaching the real limit takes longer than a trial may.
    faulthandler.enable()
    warnings.simplefilter("ignore", RuntimeWarning)
    signal.signal(signal.SIGPROF, interrupt)
    for seed in range(options.first, options.first + options.count):
        if time.process_time() < options.seconds:
            counts[outcome(trials[options.kind], seed, options.device)] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
