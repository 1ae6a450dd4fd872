"""Standard output and standard error, either of which may be full or closed.

Invariant: results that cannot be written are an error. A message that cannot be written is lost,
and changes no exit status.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from narrowcast.errors import FileError


class _Guarded:
    """Typer and Rich each end the process with status 1 if they meet a broken pipe."""

    def __init__(self, stream: Any, *, has_results: bool) -> None:
        self._stream, self._has_results = stream, has_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """It is flushed at once, so that a failure comes while it can still be reported."""
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:  # Python would flush it again as it exits.
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._has_results:
                raise FileError(f"cannot write to standard output: {error.strerror}") from None
        return len(text)


@contextmanager
def guarded_errors() -> Iterator[None]:
    with redirect_stderr(_Guarded(sys.stderr or io.StringIO(), has_results=False)):
        yield


@contextmanager
def guarded_output() -> Iterator[None]:
    if sys.stdout is None:
        raise FileError("cannot write to standard output: it is closed")
    with redirect_stdout(_Guarded(sys.stdout, has_results=True)):
        yield
