"""The engines that a written file must load in, and what `engines.txt` says that each one takes.

A file that names no engine is for all that have its format. An engine that lacks an operator
altogether then has no say in that operator's type, since it cannot load the original either.
"""

import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from onnx import NodeProto

from narrowcast.formats import Format, as_format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.dtypes import bit_width
from narrowcast.frontends.onnx.read.functions import domain_name
from narrowcast.transforms.precision.engines import ENGINES, Engine

TABLE = Path(__file__).with_name("engines.txt")

Support = Mapping[Format, list[range]]
"""The opsets at which one engine takes one operator, for each type."""


class Engines:
    def __init__(self, fmt: Format, chosen: Engine | None) -> None:
        self._chosen = chosen
        self._names = having(fmt) if chosen is None else [chosen.name]

    def lacking(self, row: str, fmt: Format, opset: int) -> list[str]:
        """Those that do not take an operator in `fmt` at this opset."""
        cells = _table().get(row, {})
        have_a_say = (name for name in self._names if cells.get(name) or self._chosen)
        return [
            name
            for name in have_a_say
            if not any(opset in opsets for opsets in cells.get(name, {}).get(fmt, ()))
        ]


def having(fmt: Format) -> list[str]:
    """The engines that multiply matrices in `fmt`, or quantize to it if it has 8 bits."""
    cells = _table()["QuantizeLinear" if fmt.bits == 8 else "MatMul"]
    return [name for name in ENGINES if fmt in cells[name]]


def having_blocks(fmt: Format, operands: BlockFormat) -> list[str]:
    """The engines that run QuantizeLinear by blocks, with scales that the graph computes.

    No registry says this. onnxruntime has no such kernel for 4-bit floats. Its CUDA provider loads
    the others, but has blocks only for int4. TensorRT wants operators of its own.
    """
    has_bytes = bit_width(operands.element) == 8
    return [name for name in having(fmt) if has_bytes and ENGINES[name].runs_block_operands]


def is_listed(row: str) -> bool:
    return row in _table()


def row_of(node: NodeProto) -> str:
    """A node's operator, with an attribute and its value if the table makes that an exception."""
    operator = row_name(domain_name(node.domain), node.op_type)
    exceptions = (f"{operator} {x.name}={x.i or x.s.decode('latin-1')}" for x in node.attribute)
    return next(filter(is_listed, exceptions), operator)


def row_name(domain: str, op: str) -> str:
    return f"{domain}.{op}" if domain else op


def read_rows() -> dict[str, dict[str, str]]:
    """The text of each cell, by its row and its engine."""
    lines = (line for line in TABLE.read_text().splitlines() if not line.startswith("#"))
    (_, *engines), *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return {name: dict(zip(engines, cells, strict=True)) for name, *cells in rows}


@cache
def _table() -> dict[str, dict[str, Support]]:
    return {
        row: {name: _cell(x) for name, x in cells.items()} for row, cells in read_rows().items()
    }


def _cell(text: str) -> Support:
    entries = (entry.partition(":") for entry in text.split())
    return {as_format(fmt): list(map(_opsets, ranges.split(","))) for fmt, _, ranges in entries}


def _opsets(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first or 0), int(last) + 1 if last else sys.maxsize)
