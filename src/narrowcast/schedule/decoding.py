"""Find the codes behind a product's operand, and move their decoding into its prologue.

An operand has codes if it is an elementwise function of one array of up to 8 bits, and of arrays
that are constant along each block of the summed axis. The function is kept as it was written, with
every rounding, so it does not matter which operations wrote it, and no bit changes.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from narrowcast.formats import BOOL, Format, storage
from narrowcast.ir import BUNDLES, ELEMENTWISE, Graph, Node, ancestors, make, placeholder, retyped
from narrowcast.ir.contraction import Decoding, decoding_of
from narrowcast.ir.order import PRODUCT_BLOCK
from narrowcast.ir.sizes import has_sizes, length_of, span

MOST_NODES = 64
"""In a decoding, with its views. A longer one is better done once than on every call."""


class _Role(IntEnum):
    """What an axis counts: terms, as one axis or as two, or else a product's rows or columns."""

    TERM = 0
    BLOCK = 1
    WITHIN = 2
    LINE = 3


_Roles = tuple[_Role, ...]
"""One for each axis of a node whose size is not 1."""


class _NotCoded(Exception):
    pass


class _Coded(NamedTuple):
    """An operand as its rule and that rule's arguments, which have the summed axis first."""

    size: int
    rule: Graph
    arguments: list[Node]


def decoding_forms(dot: Node) -> Iterator[Node]:
    """A product by a constant matrix, as products of codes: of both operands', then of its own."""
    a, b = dot.inputs
    if len(b.shape) != 2 or has_sizes(b.shape) or 1 in b.shape or not isinstance(dot.dtype, Format):
        return
    weights = _coded(b, summed=0)
    if weights is None or not all(map(_is_storable, ancestors([b]))):
        return
    size, rule, (codes, *parameters) = weights

    def product(a: Node, of_a: list[Node], a_rule: Graph | None) -> Node:
        attributes = {**dot.attributes, "prologue": Decoding(size, a_rule, rule)}
        return make("dot", a, codes, *of_a, *parameters, source=dot.source, **attributes)

    # Codes that meet as codes are never rounded as values, which only their own operation allows.
    is_own = dot.source is not None and rule.outputs[0].source == dot.source
    if is_own and (rows := _coded(a, summed=1)) and rows.size == size:
        first, *others = (make("transpose", x, axes=(1, 0)) for x in rows.arguments)
        yield product(first, others, rows.rule)
    yield product(a, [], None)


def _is_storable(node: Node) -> bool:
    """Whether the weight store can compute it: for all sizes at once, and with no error."""
    return node.op not in (*BUNDLES, "check_index") and not has_sizes(
        (node.shape, *node.attributes.values())
    )


def coded_weights(graph: Graph) -> set[Node]:
    """What the weight store must hold, so that each product's codes and parameters view it."""
    weights = set()
    for dot in graph.nodes:
        if decoding := decoding_of(dot):
            for node in (dot.inputs[1], *decoding.parameters(dot.inputs[2:])[1]):
                for views in (("slice", "broadcast", "transpose"), ("reshape",)):
                    while node.op in views:
                        node = node.inputs[0]
                weights.add(node)
    return weights


def _coded(matrix: Node, summed: int) -> _Coded | None:
    search = _Search()
    roles = (_Role.LINE, _Role.TERM) if summed else (_Role.TERM, _Role.LINE)
    try:
        value = search.value(matrix, _kept(roles, matrix))
    except _NotCoded:
        return None
    codes = [leaf for leaf in search.leaves if _is_per_term(leaf[1])]
    leaves = [*codes, *(leaf for leaf in search.leaves if leaf not in codes)]
    rule = Graph(tuple(search.leaves[leaf] for leaf in leaves), (value,))
    if len(codes) != 1 or len(search.sizes) > 1 or all(x.op != "multiply" for x in rule.nodes):
        return None
    if any(x.op != "cast" and rule.inputs[0] in x.inputs for x in rule.nodes):
        return None  # Kernels hold a code in a wider integer, which only a cast takes.
    size = search.sizes.pop() if search.sizes else PRODUCT_BLOCK
    depth, lines = matrix.shape[summed], matrix.shape[1 - summed]
    heights = [depth, *[-(-depth // size)] * (len(leaves) - 1)]
    pairs = zip(leaves, heights, strict=True)
    return _Coded(size, rule, [_as_matrix(*leaf, height, lines) for leaf, height in pairs])


class _Search:
    """Follows one element of an operand back through the nodes that make it."""

    def __init__(self) -> None:
        self.leaves: dict[tuple[Node, _Roles], Node] = {}
        self.sizes: set[int] = set()
        self._values: dict[tuple[Node, _Roles], Node] = {}
        self._visited = 0

    def value(self, node: Node, roles: _Roles) -> Node:
        """`node` as a single number of the rule."""
        if (node, roles) not in self._values:
            self._visited += 1
            if self._visited > MOST_NODES:
                raise _NotCoded
            self._values[node, roles] = self._new_value(node, roles)
        return self._values[node, roles]

    def _new_value(self, node: Node, roles: _Roles) -> Node:
        is_per_term = _is_per_term(roles)
        is_small = node.dtype != BOOL and storage(node.dtype).itemsize == 1
        is_code = is_per_term and is_small and node.op != "broadcast"
        if is_code and (_Role.WITHIN not in roles or _block_axis(roles) is not None):
            return self.leaves.setdefault((node, roles), placeholder(node.dtype, ()))
        if (earlier := self._behind_view(node, roles)) is not None:
            return self.value(node.inputs[0], earlier)
        if node.op in ELEMENTWISE and (is_per_term or _is_stored_smaller(node)):
            return retyped(node, *(self.value(operand, roles) for operand in node.inputs))
        if is_per_term:
            raise _NotCoded
        return self.leaves.setdefault((node, roles), placeholder(node.dtype, ()))

    def _behind_view(self, node: Node, roles: _Roles) -> _Roles | None:
        """The roles of the operand of a view, if it keeps blocks and lines apart."""
        axes = dict(zip(_long_axes(node), roles, strict=True))
        match node.op:
            case "transpose":
                return tuple(axes[at] for at in sorted(axes, key=node["axes"].__getitem__))
            case "broadcast":
                added = len(node.shape) - len(node.inputs[0].shape)
                return tuple(axes[at + added] for at in _long_axes(node.inputs[0]))
            case "slice":  # A ragged last block is cut short.
                whole = zip(node["ranges"], node.inputs[0].shape, strict=True)
                cuts = {
                    at: picked
                    for at, (picked, size) in enumerate(whole)
                    if length_of(picked) != size
                }
                starts = all((picked.start, picked.step) == (0, 1) for picked in node["ranges"])
                return roles if starts and all(axes.get(at) is _Role.TERM for at in cuts) else None
            case "reshape":
                return self._behind_reshape(roles, _long_sizes(node), _long_sizes(node.inputs[0]))
        return None

    def _behind_reshape(self, roles: _Roles, sizes: list[int], earlier: list[int]) -> _Roles | None:
        if sizes == earlier:
            return roles
        if _Role.TERM in roles and _is_joined(earlier, sizes, at := roles.index(_Role.TERM)):
            self.sizes.add(earlier[at + 1])
            return (*roles[:at], _Role.BLOCK, _Role.WITHIN, *roles[at + 1 :])
        if (block := _block_axis(roles)) is not None and _is_joined(sizes, earlier, block):
            return (*roles[:block], _Role.TERM, *roles[block + 2 :])
        return None


def _is_per_term(roles: _Roles) -> bool:
    return _Role.TERM in roles or _Role.WITHIN in roles


def _block_axis(roles: _Roles) -> int | None:
    """Where the blocks are, if the axis after that runs within them."""
    pairs = (at for at in range(len(roles)) if roles[at : at + 2] == (_Role.BLOCK, _Role.WITHIN))
    return next(pairs, None)


def _is_joined(split: list[int], joined: list[int], at: int) -> bool:
    """Whether two axes from `at` on have become one."""
    return len(split) == len(joined) + 1 and joined == [
        *split[:at],
        math.prod(split[at : at + 2]),
        *split[at + 2 :],
    ]


def _is_stored_smaller(parameter: Node) -> bool:
    """Whether a parameter is a widened one, perhaps times a single number."""
    if parameter.op == "multiply":
        array, factor = parameter.inputs
        is_single = factor.op == "broadcast" and not factor.inputs[0].shape
        return is_single and _is_stored_smaller(array)
    if parameter.op != "cast" or len(parameter.inputs) > 1:
        return False
    return storage(parameter.inputs[0].dtype).itemsize < storage(parameter.dtype).itemsize


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if size != 1]


def _long_sizes(node: Node) -> list[int]:
    return [size for size in node.shape if size != 1]


def _kept(roles: _Roles, node: Node) -> _Roles:
    return tuple(roles[axis] for axis in _long_axes(node))


def _as_matrix(leaf: Node, roles: _Roles, height: int, lines: int) -> Node:
    """A view of codes or of a parameter, with a row for each term or for each block."""
    sizes = dict(zip(roles, _long_sizes(leaf), strict=True))
    breadth = sizes.pop(_Role.LINE, 1)
    length = math.prod(sizes.values())
    if roles[:1] == (_Role.LINE,):
        matrix = make("transpose", make("reshape", leaf, shape=(breadth, length)), axes=(1, 0))
    else:
        matrix = make("reshape", leaf, shape=(length, breadth))
    if length > height:
        matrix = make("slice", matrix, ranges=(span(height), span(breadth)))
    return make("broadcast", matrix, shape=(height, lines))
