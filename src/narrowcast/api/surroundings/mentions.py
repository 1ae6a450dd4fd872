"""What a function's code may read, found in its bytecode.

A mention is a name, and the attributes and constant keys that follow it, as in
`model.params["w"]`. Nothing here follows a value through a local variable, so an attribute counts
as mentioned whatever object it belongs to.
"""

import dis
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

Hop = tuple[Callable[[Any, Any], Any], Any]
"""`getattr` and a name, or `operator.getitem` and a key."""


class Mention(NamedTuple):
    name: str
    steps: tuple[Hop, ...] = ()
    is_target: bool = False
    """Whether it is part of what a statement assigns to, as `count` is in `count += 1`."""


class Mentions(NamedTuple):
    globals: list[Mention]
    cells: list[Mention]
    attributes: list[Mention]
    imports: list[str]
    """The names of modules, with a leading dot for each level of a relative import."""
    identities: list[bool]
    """The constant in each `is True`, `is not False` or `case True`."""


_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


@lru_cache(maxsize=2048)
def mentions_in(code: CodeType) -> Mentions:
    """Those of the functions, classes and comprehensions that it defines are included."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    stores = {_start(x): x for x in instructions if x.opname.startswith("STORE_") and _start(x)}
    found = Mentions([], [], [], [], [])
    for at, instruction in enumerate(instructions):
        name, is_load = instruction.argval, instruction.opname.startswith("LOAD_")
        if instruction.opname in _ATTRIBUTES:
            group = found.attributes
        elif is_load and instruction.opcode in dis.hasname:
            group = found.globals
        elif is_load and instruction.opname.endswith("DEREF"):
            group = found.cells
        else:
            if instruction.opname == "IMPORT_NAME":
                found.imports.append("." * instructions[at - 2].argval + name)
            if instruction.opname == "IS_OP":
                operands = (x.argval for x in instructions[at - 2 : at] if x.opname in _CONSTANTS)
                found.identities.extend(x for x in operands if isinstance(x, bool))
            found.attributes.extend(map(Mention, _implied(instruction, instructions[at - 1])))
            continue
        steps = tuple(_steps(instructions, at + 1))
        group.append(Mention(name, steps, _leads_to(instruction, stores.get(_start(instruction)))))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for ours, theirs in zip(found, mentions_in(inner), strict=True):
                ours.extend(theirs)  # type: ignore[attr-defined]
    return found


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    where = instruction.positions
    return (where.lineno, where.col_offset) if where and where.col_offset is not None else None


def _leads_to(read: dis.Instruction, store: dis.Instruction | None) -> bool:
    """Whether `read` is of the target of a `store` that starts where it does.

    `from module import K` and `case module.K as k` start there too, and only read.
    """
    if store is None or read.opname == "IMPORT_FROM":
        return False
    is_part = store.opname in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
    return is_part or (read.opname not in _ATTRIBUTES and read.argval == store.argval)


def _steps(instructions: Sequence[dis.Instruction], at: int) -> Iterator[Hop]:
    while at + 1 < len(instructions) and not instructions[at].is_jump_target:
        first, second = instructions[at : at + 2]
        is_subscript = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield getattr, first.argval
            at += 1
        elif first.opname in _CONSTANTS and is_subscript and not second.is_jump_target:
            yield operator.getitem, first.argval
            at += 2
        else:
            return


def _implied(instruction: dis.Instruction, previous: dis.Instruction) -> list[str]:
    """The attributes that an instruction reads without naming them."""
    if instruction.opname == "MATCH_CLASS":
        return ["__dict__"]
    is_equality = instruction.opname == "COMPARE_OP" and instruction.argval in ("==", "!=")
    compares = instruction.opname == "CONTAINS_OP" or is_equality
    return ["__eq__"] if compares and previous.opname not in _CONSTANTS else []
