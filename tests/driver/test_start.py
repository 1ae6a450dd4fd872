"""What a new process imports, and what a forked one inherits."""

import subprocess
import sys

import pytest

FORKS = """
import faulthandler, itertools, os, signal, sys, threading, time, warnings
import numpy as np, narrowcast as nc

warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of forking with threads.
function = nc.jit(lambda x, k: x * k + 1, static_argnames="k")
done = threading.Event()

def check(k):
    assert function(np.arange(3), k).tolist() == [1, k + 1, 2 * k + 1]

def compile_for_ever():
    for k in itertools.takewhile(lambda _: not done.is_set(), itertools.count(100)):
        check(k)

def fork_and_compile(k):
    if (child := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(60)
        check(k)
        os._exit(0)
    return child

def finish(children):
    done.set()
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)
"""

AT_ANY_TIME = """
sys.setswitchinterval(1e-5)
threading.Thread(target=compile_for_ever).start()
finish([time.sleep(k / 2000) or fork_and_compile(k) for k in range(2, 14)])
"""

INSIDE_A_CACHED_PROPERTY = """
from narrowcast.ir import graph
ancestors, inside = graph.ancestors, threading.Event()

def stalled(*args):
    if threading.current_thread() is not threading.main_thread():
        inside.set()
        done.wait()
    return ancestors(*args)

graph.ancestors = stalled
threading.Thread(target=check, args=[7]).start()
inside.wait()
finish([fork_and_compile(2)])
"""


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("when", [AT_ANY_TIME, INSIDE_A_CACHED_PROPERTY], ids=["any", "property"])
def test_a_fork_while_another_thread_compiles(when):
    run(FORKS + when)


def test_importing_needs_only_light_packages():
    script = """
import sys, numpy
before = set(sys.modules)
import narrowcast
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert set(run(script).split()) <= {"llvmlite", "narrowcast", "numpy", "platformdirs"}


def test_importing_leaves_the_other_back_ends_for_later():
    names = run("import sys, narrowcast; print(*sys.modules)").split()
    later = tuple(f"narrowcast.backends.{name}" for name in ("gpu", "stablehlo", "cpu.export"))
    assert [name for name in names if name.startswith(later)] == []


def test_compiling_leaves_the_garbage_collector_alone():
    script = """
import gc, numpy as np, narrowcast as nc
from unittest import mock
with mock.patch.multiple(gc, disable=None, enable=None, freeze=None, set_threshold=None):
    nc.jit(lambda x: x @ x)(np.ones((2, 2)))
"""
    run(script)


def test_a_format_by_name_needs_ml_dtypes_only_for_numpy():
    script = """
import sys, numpy as np, narrowcast as nc
x = nc.asarray(np.arange(6).reshape(2, 3), "bf16")
loss = lambda x: np.mean(nc.softmax(x @ x.T) * (x[:, :2] > 1))
print(nc.jit(nc.grad(loss))(x), nc.narrow(loss, "e4m3fn")(np.ones((2, 3))), x.astype(np.int8))
assert "ml_dtypes" not in sys.modules
assert {np.asarray(x).dtype: "found"}[x.dtype] == "found"
"""
    run(script)
