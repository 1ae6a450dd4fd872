"""Where hooks must cast, so that some submodules compute in float32 and the rest narrow.

A hook casts every float that enters or leaves a submodule. So each value is followed from where it
is made to where it is read, and gets a cast at one of the borders between. If no border can take
one without rounding a value that has to stay wide, the reader becomes wide too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from narrowcast.formats import Format
from narrowcast.frontends.torch.capture.places import Visit
from narrowcast.frontends.torch.read.module_graph import Reading
from narrowcast.ir import Node, Source, ancestors
from narrowcast.ir.traits import computes, product_work

Visits = tuple[Visit, ...]


class Border(NamedTuple):
    path: str
    side: Literal["takes", "gives"]


class Route(NamedTuple):
    """The way of one value to an operation that computes with it."""

    makers: frozenset[str]
    """The submodule that computes it, or those that own it. An input has none."""
    is_weight: bool
    is_half: bool
    """Whether it is narrow when nothing is repaired."""
    borders: tuple[Border, ...]
    reader: str
    is_read_narrow: bool


@dataclass
class Flow:
    """What is known of a module from its samples."""

    routes: set[Route] = field(default_factory=set)
    products: set[str] = field(default_factory=set)
    """The submodules that multiply matrices themselves."""
    children: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The submodules that each one calls."""

    def add(self, reading: Reading, owners: Mapping[Node, frozenset[str]]) -> None:
        """`owners` has the submodules that hold each weight."""
        arriving: dict[Node, list[tuple[Route, Visits | None]]] = {}
        for node in ancestors(reading.outputs):
            is_half, source = node in reading.halves, node.source if node.op == "call" else None
            if node.op in ("input", "const"):
                route = Route(
                    owners.get(node, frozenset()), node.op == "const", is_half, (), "", False
                )
                arriving[node] = [(route, None if route.is_weight else ())] * _is_float(node)
            elif source is None:
                found = (x for operand in node.inputs for x in arriving[operand])
                is_start = node.op == "result" and computes(node.inputs[0])
                arriving[node] = [
                    (x._replace(is_half=is_half or (x.is_half and not is_start)), at)
                    for x, at in found
                ] * _is_float(node)
            else:
                arriving[node] = self._through(
                    node, source, reading.places[source.id].visits, arriving
                )

    def _through(
        self,
        node: Node,
        source: Source,
        visits: Visits,
        arriving: Mapping[Node, list[tuple[Route, Visits | None]]],
    ) -> list[tuple[Route, Visits | None]]:
        path = visits[-1].path if visits else ""
        for caller, called in pairwise(visits):
            self.children[caller.path].add(called.path)
        routes = {
            route._replace(
                borders=(*route.borders, *_between(visits if at is None else at, visits))
            )
            for operand in node.inputs
            for route, at in arriving[operand]
        }
        if not computes(node):
            return [(route, visits) for route in routes]
        is_narrow = source.typing != "wide"
        self.routes |= {x._replace(reader=path, is_read_narrow=is_narrow) for x in routes}
        self.products.update([path] * bool(product_work(node["composite"])))
        return [(Route(frozenset([path]), False, False, (), "", False), visits)]


def _is_float(node: Node) -> bool:
    return isinstance(node.dtype, Format)


def _between(start: Visits, end: Visits) -> Iterator[Border]:
    shared = sum(a == b for a, b in zip(start, end, strict=False))
    yield from (Border(x.path, "gives") for x in reversed(start[shared:]))
    yield from (Border(x.path, "takes") for x in end[shared:])


class Hooks(NamedTuple):
    wide: frozenset[str]
    """The submodules whose own operations and tensors are in float32."""
    widening: frozenset[Border]
    rounding: frozenset[Border]


def planned(flow: Flow, paths: Iterable[str], tables: Set[str], *, autocast: bool) -> Hooks:
    """`tables` hold embeddings that stay narrow although their rows are read wide.

    Autocast rounds what a product reads, and all else may be promoted, so no hook need round there.
    """
    wide = set(paths)
    while True:
        if not autocast:
            wide |= _owners(flow, wide, tables)
        widening = {
            x.borders[-1]
            for x in flow.routes
            if x.reader in wide and x.borders and not _starts_wide(x, wide)
        }
        rounding, stuck = (set(), set()) if autocast else _rounding(flow, wide, widening)
        if not stuck:
            return Hooks(frozenset(wide), frozenset(widening), frozenset(rounding))
        wide |= stuck


def _owners(flow: Flow, wide: Set[str], tables: Set[str]) -> set[str]:
    """Of the weights that wide submodules read or share."""
    found = set(wide)
    weights = [x for x in flow.routes if x.is_weight]

    def is_wide(route: Route) -> bool:
        is_looked_up = route.borders and route.borders[0].path in tables
        return bool(route.makers & found) or (route.reader in found and not is_looked_up)

    while more := {owner for x in weights if is_wide(x) for owner in x.makers} - found:
        found |= more
    return found


def _starts_wide(route: Route, wide: Set[str]) -> bool:
    is_input = not (route.makers or route.is_weight)
    return is_input or not route.is_half or not route.makers.isdisjoint(wide)


def _rounding(flow: Flow, wide: Set[str], widening: Set[Border]) -> tuple[set[Border], set[str]]:
    """The borders that round, and the readers for which there is none."""
    exact = (x for x in flow.routes if x.reader in wide or not x.is_half)
    barred = widening | {y for x in exact if _starts_wide(x, wide) for y in x.borders}
    rounding, stuck = set[Border](), set[str]()
    for route in sorted(flow.routes, key=lambda x: (len(x.borders), x.borders)):
        if route.reader in wide or not (route.is_half and route.is_read_narrow):
            continue
        last = max((at for at, x in enumerate(route.borders) if x in widening), default=-1)
        if last < 0 and not _starts_wide(route, wide):
            continue
        free = [x for x in route.borders[last + 1 :] if x not in barred]
        if not free:
            stuck.add(route.reader)
        elif rounding.isdisjoint(free):
            # `generate` calls an encoder by itself, so an input is rounded only where it is read.
            rounding.add(free[0 if route.makers else -1])
    return rounding, stuck
