"""Whose code is running: the library's, or the user's and at which line."""

import os
import sys
import traceback
import warnings
from contextvars import ContextVar
from types import FrameType

import numpy as np

from narrowcast.errors import Error
from narrowcast.support import package

in_body = ContextVar("in_body", default=False)
"""Whether the body of an operation is being traced. There, nothing is a view or is written to."""

_OUR_FOLDER = package.FOLDER + os.sep
_LIBRARY_FOLDERS = (_OUR_FOLDER, os.path.dirname(np.__file__) + os.sep)


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OUR_FOLDER)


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
