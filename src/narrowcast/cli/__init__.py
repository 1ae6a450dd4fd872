"""The command line.

Invariant: exit status 1 means a missed tolerance and nothing else. Any other failure is 2, and a
signal that stops the command is 128 plus its number. This module imports nothing slow, since
Ctrl-C may come at any time.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

FAILED, INTERRUPTED = 2, 128 + signal.SIGINT

_STOPPING = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, x)]


def guard_start() -> None:
    """If this process is the command, keep its exit statuses while the package is imported.

    Python does that before it calls `main`, so only the package itself can call this in time.
    """
    program = next(iter(sys.argv), "")
    if program == "-m":  # Python has yet to find the module that it was asked to run.
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    if os.path.basename(program) not in ("narrowcast", "narrowcast.exe"):
        return
    sys.excepthook = _fail_at_once
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # Nothing needs undoing yet, and an extension module may turn an exception into another.
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))


def _fail_at_once(*error: Any) -> None:
    with suppress(OSError):
        sys.__excepthook__(*error)
    os._exit(FAILED)


def main(arguments: list[str] | None = None) -> None:
    with _stopping_tidily():
        from narrowcast.cli.app import dispatch

        sys.exit(dispatch(arguments))


@contextmanager
def _stopping_tidily() -> Iterator[None]:
    """Each signal unwinds the stack as Ctrl-C does, which removes whatever is half written."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT or len(received) == 1:  # `timeout` sends its signal twice.
            raise KeyboardInterrupt

    heeded = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # Whatever has become of the exception meanwhile.
            sys.exit(128 + received[0])
