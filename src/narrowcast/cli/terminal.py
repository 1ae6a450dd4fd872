"""What a command says beside its results, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from narrowcast.analysis.cluster.workers import Progress
from narrowcast.support.text import printable

_LOG_SECONDS = 5


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def progress(message: str) -> None:
    """For someone who is watching."""
    if sys.stderr.isatty():
        say(message)


@contextmanager
def progress_shown(*, in_one_line: bool = False) -> Iterator[Progress]:
    """The steps of a long job. A terminal gets each, and a log enough to show that it is alive."""
    if not sys.stderr.isatty():
        yield (log := _Log())
        log.flush()
    elif in_one_line:
        with Console(stderr=True).status("compiling") as status:
            yield lambda message: status.update(Text(message))
    else:
        yield say


class _Log:
    """The first step of each kind, and then one every few seconds.

    The very first waits until it is over, so that bad input still ends in a single message.
    """

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._waiting: str | None = None
        self._said = time.monotonic()

    def __call__(self, message: str) -> None:
        self.flush()
        kind = message.partition(" ")[0]
        if not self._kinds:
            self._waiting = message
        elif kind not in self._kinds or time.monotonic() - self._said > _LOG_SECONDS:
            say(message)
            self._said = time.monotonic()
        self._kinds.add(kind)

    def flush(self) -> None:
        if self._waiting:
            say(self._waiting)
        self._waiting = None
