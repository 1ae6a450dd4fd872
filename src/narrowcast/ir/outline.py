"""A program reduced to who reads whom: all that is known of it before shapes are bound."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from narrowcast.ir.graph import Source


class Step(NamedTuple):
    source: Source | None
    data: tuple[Hashable, ...]
    """The values that it computes with or moves."""
    positions: tuple[Hashable, ...]
    """The values that it reads only as shapes, indices or sizes."""
    results: tuple[Hashable, ...]


class Outline(NamedTuple):
    steps: Sequence[Step]
    """In order of evaluation."""
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
