"""How much memory and work may be asked for.

Linux grants more memory than it has, and kills the process that then writes to it. So whatever
allocates by a size that a model or a caller chose asks here first.
"""

import math
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from narrowcast.errors import AllocationError, LimitError

MOST_UNROLLED = 10_000
"""What one node may be written out as: a loop's trips, a sequence's pieces, a filter's taps."""

_SYSTEM = Path("/")
_GROUP_FILES = {
    # By the controller's name in /proc/self/cgroup, which version 2 leaves empty.
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}

_unspent: float = 0
"""What may still be taken before the next look. A race between threads only moves that look."""


def require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"expected at most {limit:,} {what}; got more")


def require_memory(nbytes: int, purpose: object) -> None:
    """Raise `AllocationError` unless this many more bytes can be filled."""
    global _unspent
    if nbytes > _unspent:
        free = free_memory()
        if nbytes > free:
            raise AllocationError(
                f"cannot allocate {nbytes:,} bytes for {purpose}; {free:,} bytes of memory are free"
            )
        _unspent = nbytes + (free - nbytes) / 8  # A look costs up to a millisecond.
    _unspent -= nbytes


def require_numbers(count: int, purpose: object) -> None:
    """The same for computing on so many numbers in NumPy: as float64, with several temporaries."""
    require_memory(64 * count, purpose)


def free_memory() -> float:
    """Bytes, within the machine and every control group. Only Linux says; elsewhere it is Inf."""
    free = [math.inf]
    with suppress(OSError):
        machine = _figures(_SYSTEM / "proc/meminfo")
        free.append(1024 * (machine["MemAvailable"] + machine["SwapFree"]))
    for folder, (limit, used, prefix) in _control_groups():
        with suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
            room = int((folder / limit).read_text()) - int((folder / used).read_text())
            if room < min(free):  # Cached files count as used, but give way.
                figures = _figures(folder / "memory.stat")
                cached = (figures.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                free.append(max(room + sum(cached), 0))
    return min(free)


@cache
def _control_groups() -> list[tuple[Path, tuple[str, str, str]]]:
    """This process's groups and those above them. A container sees its own as the topmost."""
    groups = []
    with suppress(OSError):
        for line in (_SYSTEM / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if files := _GROUP_FILES.get(controller):
                top, own = _SYSTEM / "sys/fs/cgroup" / controller, Path(name.lstrip("/"))
                groups += [(top / each, files) for each in (own, *own.parents)]
    return [(folder, files) for folder, files in groups if (folder / files[0]).exists()]


def _figures(path: Path) -> dict[str, int]:
    return {name: int(x) for name, x in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.M)}
