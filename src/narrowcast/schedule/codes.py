"""What a kernel knows of a product's codes: how they are packed, and the rule for their values.

Like a kernel's body, this holds no size of a matrix and no value, so layers share their code.
"""

import math
from typing import NamedTuple

from narrowcast.formats import FLOAT32, DType, kind
from narrowcast.formats.dtypes import INT8, bit_width
from narrowcast.ir import Graph, Node, order
from narrowcast.ir.contraction import decoding_of
from narrowcast.schedule.bodies import Instruction, KernelBody

WORD_BITS = 32


class Affine(NamedTuple):
    """The positions in a rule that is `(code - zero) * scale`, for unsigned codes in float32."""

    zero: int
    scale: int


class Codes(NamedTuple):
    size: int
    """The terms of a block."""
    rule: KernelBody
    """It starts with an `input` for the code, then one for each parameter."""
    affine: Affine | None
    """Set if `a` is int8 codes times one float32 scale for each block, and the rule is affine."""

    @property
    def dtype(self) -> DType:
        return self.rule[0].dtype

    @property
    def parameters(self) -> list[DType]:
        return [each.dtype for each in self.rule[1:] if each.op == "input"]

    @property
    def bits(self) -> int:
        """What a code takes in memory: 2, 4 or 8."""
        return max(2, 1 << (bit_width(self.dtype) - 1).bit_length())

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def run(self) -> int:
        """The most terms that are always in one block, and in one of the written order too."""
        return math.gcd(self.size, order.PRODUCT_BLOCK)

    def fills(self, depth: int) -> bool:
        """Whether no word of codes straddles two blocks, or the end of the summed axis."""
        return self.size % self.per_word == 0 and depth % self.per_word == 0


def codes_of(dot: Node) -> Codes | None:
    if not (decoding := decoding_of(dot)):
        return None
    rule = decoding.b
    nodes = [*rule.inputs, *(node for node in rule.nodes if node.op != "input")]
    body = tuple(
        Instruction(
            node.op,
            node.dtype,
            tuple(map(nodes.index, node.inputs)),
            tuple(node.attributes.items()) if node.inputs else (),
            None,
        )
        for node in nodes
    )
    terms = _affine_terms(rule) if decoding.a and _is_scaled(decoding.a) else None
    return Codes(decoding.size, body, Affine(*map(nodes.index, terms)) if terms else None)


def _is_scaled(rule: Graph) -> bool:
    if [x.dtype for x in rule.inputs] != [INT8, FLOAT32]:
        return False
    (code, scale), (value,) = rule.inputs, rule.outputs
    if not _is_plain(value, "multiply"):
        return False
    return _cast_of(value.inputs[0]) is code and value.inputs[1] is scale


def _affine_terms(rule: Graph) -> tuple[Node, Node] | None:
    code, (value,) = rule.inputs[0], rule.outputs
    if not (_is_plain(value, "multiply") and _is_plain(value.inputs[0], "subtract")):
        return None
    (steps, zero), scale = value.inputs[0].inputs, value.inputs[1]
    is_unsigned = kind(code.dtype) == "u" and _cast_of(steps) is code
    is_shared = all((_cast_of(x) or x) in rule.inputs[1:] for x in (zero, scale))
    return (zero, scale) if is_unsigned and is_shared else None


def _is_plain(node: Node, op: str) -> bool:
    return node.op == op and node.dtype == FLOAT32 and node.attributes.keys() <= {"dtype"}


def _cast_of(node: Node) -> Node | None:
    return node.inputs[0] if _is_plain(node, "cast") else None
