"""Tracing: running a Python function on stand-ins for arrays, to record it as a graph."""

from narrowcast.trace.operand import Operand, implements
from narrowcast.trace.operation import Form, Indices, Operation, operation
from narrowcast.trace.tracer import Tracer, active_trace, lift, splice, trace_nested, tracing
from narrowcast.trace.values import Stored, stored

__all__ = [
    "Form",
    "Indices",
    "Operand",
    "Operation",
    "Stored",
    "Tracer",
    "active_trace",
    "implements",
    "lift",
    "operation",
    "splice",
    "stored",
    "trace_nested",
    "tracing",
]
