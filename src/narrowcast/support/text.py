"""What every report needs to be brief: short phrases, safe names, and repeats taken together."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Member = TypeVar("Member")


def described(error: float | None, failure: str | None = None) -> str:
    return failure or "Inf or NaN" if error is None else f"error {error:.3g}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def most_common(names: Iterable[str], shown: int = 6) -> str:
    """Such as "3 Add, 2 Mul and 1 more"."""
    counts = Counter(names).most_common()
    rest = sum(count for _, count in counts[shown:])
    listed = ", ".join(f"{count} {name}" for name, count in counts[:shown])
    return f"{listed} and {rest} more" if rest else listed


def printable(text: str) -> str:
    """`text` with control characters escaped, since names in a model can hold anything."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def grouped_by(members: Iterable[Member], key: Callable[[Member], Hashable]) -> list[list[Member]]:
    groups: dict[Hashable, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return list(groups.values())
