"""Whose code is running, the library's or the user's, and the errors that name the user's line."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

import numpy as np

from narrowcast.errors import Error, TraceError, refusals
from narrowcast.support import package

in_body = ContextVar("in_body", default=False)
"""Whether the body of an operation is being traced. There, nothing is a view or is written to."""

_LIBRARY_FOLDERS = (package.PREFIX, os.path.dirname(np.__file__) + os.sep)


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(package.PREFIX)


def is_users(frame: FrameType) -> bool:
    """Whether it is outside narrowcast and NumPy."""
    return not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)


def user_line() -> str:
    """The `file:line` of the innermost caller outside narrowcast and NumPy."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def raising_line(error: BaseException) -> str:
    """What `user_line` was when `error` was raised."""
    places = reversed(list(traceback.walk_tb(error.__traceback__)))
    lines = (f"{os.path.basename(x.f_code.co_filename)}:{at}" for x, at in places if is_users(x))
    return next(lines, user_line())


def warn(message: str) -> None:
    """Warn at the line of the innermost caller outside narrowcast."""
    frame, level = sys._getframe(), 1
    while frame.f_back and is_ours(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def locate(error: Error, call: str) -> None:
    """Make `error` name the call and the user's line, unless it has the line already."""
    message, line = str(error), user_line()
    if line not in message and not in_body.get():
        error.args = (f"{call} at {line}: {message.removeprefix(f'{call}: ')}",)


@contextmanager
def refusals_surfaced() -> Iterator[None]:
    """Around a trace. One inside another leaves its refusals to the outer one.

    A refusal must reach the user, since plain Python would have gone on where it was raised. A
    function that catches one takes a branch that it never takes on real values, so its trace fails.
    """
    raised: list[Error] = []
    token = refusals.set(refusals.get(raised))
    try:
        yield
    except TypeError as error:
        if isinstance(error, Error) or "Tracer" not in str(error):
            raise
        raise TraceError(  # Code in C has refused a tracer by its type, without asking it.
            f"{raising_line(error)}: expected a concrete value; got a traced one: {error}. "
            "Write it with operators or NumPy's functions, or name the argument in static_argnames"
        ) from error
    finally:
        refusals.reset(token)
    for refusal in raised:
        # A traceback starts at the frame that caught it.
        if refusal.__traceback__ and not is_ours(refusal.__traceback__.tb_frame):
            raise TraceError(
                f"{refusal}. The function caught this error, which plain Python would not raise"
            ) from refusal
