"""Let Ctrl-C end a long run at once.

Python acts on a signal only in its main thread, and only between calls of native code. So a long
run moves to a thread of its own, and the main thread waits where it can be interrupted.
"""

import threading
from collections.abc import Callable, MutableSequence, Sequence

from narrowcast.backends.cpu.schedule.kernels import Frame
from narrowcast.backends.cpu.schedule.launches import CpuLaunch, CpuStep
from narrowcast.schedule.stages import LoopStep

LONG_RUN = 2**33
"""Operations: tens of milliseconds at the least, so that starting a thread costs nothing."""
_CANCELLED = -1


def operations_between_pauses(steps: Sequence[CpuStep], trips: int) -> int:
    """The runner returns to Python by itself after `trips` trips of its loops."""
    total = 0
    for step in steps:
        if isinstance(step, CpuLaunch):
            total += sum(call.operations for call in step.calls)
        elif isinstance(step, LoopStep):
            total += trips * operations_between_pauses(step.inner, 1)
        else:
            total += operations_between_pauses(step.inner, trips)
    return total


def run_interruptibly(run: Callable[[], None], frame: MutableSequence[int], memory: object) -> None:
    """An interrupted run stops after its current tasks, and holds on to `memory` until then."""
    if threading.current_thread() is not threading.main_thread():
        run()
        return
    finished, errors = threading.Event(), list[BaseException]()

    def work(_: object) -> None:
        try:
            run()
        except BaseException as error:
            errors.append(error)
        finished.set()

    try:
        threading.Thread(target=work, args=(memory,), daemon=True).start()
        finished.wait()
    except BaseException:
        frame[Frame.STATUS] = _CANCELLED
        raise
    if errors:
        raise errors[0]
