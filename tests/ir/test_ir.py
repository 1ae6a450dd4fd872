"""The verifier, the printer, and the loop and branch steps of a program."""

from dataclasses import replace

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.backends.weights import WeightStore
from narrowcast.driver.pipeline import compile_graph
from narrowcast.errors import CompilerError
from narrowcast.formats import BFLOAT16, BOOL, FLOAT32, INT64
from narrowcast.ir import Graph, constant, make, placeholder, print_graph, results, verify
from narrowcast.schedule.access import row_major


def run(graph, device, *arguments):
    strides = [row_major(node.shape) for node in graph.inputs]
    runnable = compile_graph(graph, strides, device, WeightStore())
    return [output.tolist() for output in runnable([np.asarray(x) for x in arguments])]


def integer(value):
    return constant(np.array(value, np.int64), INT64)


def test_primitives_neither_promote_nor_broadcast():
    x = placeholder(BFLOAT16, (3,))
    for other in (placeholder(FLOAT32, (3,)), placeholder(BFLOAT16, ())):
        with pytest.raises(CompilerError, match="operands of one type"):
            make("add", x, other)


def test_the_verifier_finds_broken_graphs():
    x, stranger = placeholder(FLOAT32, (3,)), placeholder(FLOAT32, (3,))
    total = make("add", x, stranger)
    verify(Graph((x, stranger), (total,)))
    with pytest.raises(CompilerError, match="not an input"):
        verify(Graph((x,), (total,)))
    with pytest.raises(CompilerError, match="distinct"):
        verify(Graph((x, x), (x,)))
    with pytest.raises(CompilerError, match=r"expected add to give float32\[3\]"):
        verify(Graph((x, stranger), (replace(total, shape=(4,)),)))
    open_branch = Graph((), (stranger,))
    flag = placeholder(BOOL, ())
    branch = make("cond", flag, if_true=open_branch, if_false=open_branch)
    with pytest.raises(CompilerError, match="not an input"):
        verify(Graph((flag,), results(branch)))


def test_the_printer():
    x = placeholder(BFLOAT16, (2, 3))
    with nc.math_mode("pedantic"):
        total = make("reduce", x, combine="add", accumulator=FLOAT32)
    assert print_graph(Graph((x,), (total, integer(7)))).splitlines() == [
        "graph(%0: bfloat16[2, 3]):",
        "  %1: float32[2] = reduce(%0, combine=add, accumulator=float32, mode=pedantic)",
        "  %2: int64[] = const(7)",
        "  return %1, %2",
    ]


def fibonacci(trips):
    """Steps (a, b) to (b, a + b) while b[0] < limit, and stacks each a."""
    trip, limit = placeholder(INT64, ()), placeholder(INT64, ())
    a, b = placeholder(INT64, (2000,)), placeholder(INT64, (2000,))
    total = make("add", a, b)
    first = make("reshape", make("slice", total, ranges=(range(1),)), shape=())
    rows = (make("slice", a, ranges=(range(2),)),) if trips else ()
    body = Graph((trip, a, b, limit), (make("less", first, limit), b, total, *rows))
    go, start, bound = placeholder(BOOL, ()), placeholder(INT64, (2000,)), placeholder(INT64, ())
    loop = make("loop", go, start, start, bound, body=body, carries=2, scanned=0, trips=trips)
    return Graph((go, start, bound), results(loop))


def test_a_loop_runs_until_its_condition_fails(device):
    start = np.arange(1, 2001)
    assert run(fibonacci(None), device, True, start, 100) == [list(start * 89), list(start * 144)]
    assert run(fibonacci(None), device, False, start, 100) == [list(start)] * 2


def test_a_counted_loop_stacks_its_rows(device):
    start = np.arange(1, 2001)
    assert run(fibonacci(4), device, True, start, 100)[2] == [[1, 2], [1, 2], [2, 4], [3, 6]]
    assert run(fibonacci(4), device, True, start, 3)[2] == [[1, 2], [1, 2], [0, 0], [0, 0]]


def test_a_branch_that_is_not_taken_does_not_run(device):
    def branch(build):
        operand = placeholder(INT64, ())
        return Graph((operand,), (build(operand),))

    flag, index = placeholder(BOOL, ()), placeholder(INT64, ())
    checked, negated = (
        branch(lambda x: make("check_index", x, size=3)),
        branch(lambda x: make("negate", x)),
    )
    graph = Graph(
        (flag, index), results(make("cond", flag, index, if_true=checked, if_false=negated))
    )
    assert run(graph, device, True, -1) == [2]
    assert run(graph, device, False, 9) == [-9]
    with pytest.raises(IndexError, match="index 9 is out of range"):
        run(graph, device, True, 9)
