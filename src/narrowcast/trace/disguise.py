"""How a tracer answers a user's questions about its type: as the value that it stands for would.

`isinstance` reads `Tracer.__class__`. Here are the questions that go around it: `hasattr`, the
abstract base classes, and `type(x) == int`. Each gets plain Python's answer, or is refused.
"""

import dis
import inspect
import sys
from types import FrameType
from typing import Any

import numpy as np

from narrowcast.errors import OperandTypeError, TraceError
from narrowcast.trace.context import is_ours, is_users, user_line

_STOOD_FOR = (int, float, np.generic, np.ndarray)
_PUBLIC = {name for kind in _STOOD_FOR for name in dir(kind) if not name.startswith("_")}
_OF_CONTAINERS = ("__len__", "__iter__", "__contains__", "__getitem__", "__setitem__")


class ScalarAttributeError(OperandTypeError, AttributeError):
    """An attribute that the value would lack in plain Python too."""


class Disguised(type):
    """The type of `Tracer`."""

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        for name in (*_PUBLIC, *_OF_CONTAINERS, "__index__"):
            setattr(cls, name, _attribute(name, inspect.getattr_static(cls, name, None)))

    @property  # type: ignore[misc]
    def __mro__(cls) -> tuple[type, ...]:
        """`Iterable` and its kin look here for methods. Finding none, they go by `__class__`."""
        return ()

    def __eq__(cls, other: object) -> bool:
        if isinstance(other, type) and issubclass(other, _STOOD_FOR) and is_users(_caller()):
            raise TraceError(
                f"{user_line()}: type(x) needs a concrete value; got a traced one. "
                f"Write isinstance(x, {other.__name__})"
            )
        return cls is other

    __hash__ = type.__hash__


def _attribute(name: str, member: Any) -> property:
    """`member`, which is None if tracers have nothing of this name."""

    def of_tracers(tracer: Any) -> Any:
        # `i.astype(...)` works on a loop's index, although `hasattr` says what it does of an int.
        is_asked = tracer._scalar and _is_calling(_caller())
        if is_asked and not _has(kind := tracer._plain_type(), name):
            raise _absent(kind, name)
        return member.__get__(tracer)

    def of_values(tracer: Any) -> Any:
        if is_ours(_caller()) or not _has(tracer._plain_type(), name):
            raise _absent(tracer._plain_type(), name)
        tracer._refuse(f".{name}", "Write it with operators or NumPy's functions")

    return property(of_values if member is None else of_tracers, getattr(member, "fset", None))


def _has(kind: type, name: str) -> bool:
    """Python would iterate over a NumPy scalar by its `__getitem__`, so that does not count."""
    return hasattr(kind, "__len__" if name in _OF_CONTAINERS else name)


def _absent(kind: type, name: str) -> ScalarAttributeError:
    return ScalarAttributeError(
        f"{user_line()}: expected a value with .{name}; got {kind.__name__}"
    )


def _caller() -> FrameType:
    return sys._getframe(2)


def _is_calling(frame: FrameType) -> bool:
    """Whether a user's code is in a built-in such as `hasattr`, rather than at `x.name`."""
    return is_users(frame) and "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
