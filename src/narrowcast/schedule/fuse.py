"""Fusion: a graph becomes stages that read and write buffers.

Walking forward, each node becomes a term. A view changes the accesses inside its operand's term,
and moves no data. Where `placement` asks for a buffer, the term is stored by a stage, and its
readers see a load.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast.formats import BOOL, INT64, DType
from narrowcast.formats.dtypes import UINT8, UINT16
from narrowcast.ir import ELEMENTWISE, Graph, Node, Shape, Source, ancestors, order
from narrowcast.ir.primitives import is_in_place, result_types
from narrowcast.schedule.access import Access, Buffer, Strides, row_major, whole
from narrowcast.schedule.decoding import coded_weights
from narrowcast.schedule.placement import (
    find_buffered,
    find_nested,
    find_packed,
    find_wanted,
    find_weights,
    is_free,
)
from narrowcast.schedule.products import MethodChoice, PlannedGraph
from narrowcast.schedule.stages import (
    BranchStep,
    DotStage,
    LoopStep,
    MapStage,
    ReduceStage,
    SortStage,
    StageStep,
)
from narrowcast.schedule.terms import Term, counting, entry_of, literal, load, loosened


def fuse(planned: PlannedGraph, strides: Sequence[Strides], keep_weights: bool) -> list[StageStep]:
    """The steps that compute a graph whose inputs have the given strides.

    With `keep_weights`, what depends on constants alone is left to the weight store.
    """
    graph, choices = planned
    arguments = [
        load(Access(Buffer(node.dtype, node.size, "input", position), 0, steps))
        for position, (node, steps) in enumerate(zip(graph.inputs, strides, strict=True))
    ]
    outputs = [Buffer(x.dtype, x.size, "output", at) for at, x in enumerate(graph.outputs)]
    return _Fusion(choices, keep_weights).run(graph, arguments, outputs)


class _Fusion:
    """Fuses one graph: the whole program, a branch, or the body of a loop."""

    def __init__(self, choices: Mapping[Node, MethodChoice], keep_weights: bool) -> None:
        self.choices, self.keep_weights = choices, keep_weights
        self.steps: list[StageStep] = []
        self.terms: dict[Node, Term] = {}
        self.bundles: dict[Node, list[Buffer]] = {}
        self.nested: set[Node] = set()
        self.packed: set[Node] = set()
        self.wanted: dict[Node, int] = {}

    def run(self, graph: Graph, arguments: list[Term], outputs: list[Buffer]) -> list[StageStep]:
        weights = (find_weights(graph) if self.keep_weights else set()) | coded_weights(graph)
        nodes = ancestors(graph.outputs, stop=weights.__contains__)
        dots = (x for x in nodes if x in self.choices and self.choices[x].methods[0].rounds_factors)
        self.packed = find_packed(nodes, graph.outputs, dots)
        buffered = find_buffered(nodes, graph.outputs, weights | self.packed)
        self.nested = find_nested(nodes, graph.outputs, weights)
        self.wanted = find_wanted(nodes, graph.outputs)
        homes = dict(zip(graph.outputs, outputs, strict=True))
        self.terms.update(zip(graph.inputs, arguments, strict=True))
        for node in nodes:
            if node.op in ("cond", "loop"):
                self.bundles[node] = self._cond(node) if node.op == "cond" else self._loop(node)
            elif node.size == 0:
                self.terms[node] = literal(0, node.dtype)
            elif node in weights or (node.op == "const" and node.size > 1):
                weight = Buffer(node.dtype, node.size, "weight", weight=node)
                self.terms[node] = load(whole(weight, node.shape))
            elif node in self.nested:
                continue
            elif is_in_place(node):
                self.terms[node] = self._in_place(node)
            elif node in buffered:
                home = homes.get(node) or Buffer(self._written_type(node), node.size)
                self._compute_into(node, whole(home, node.shape))
                self.terms[node] = load(whole(home, node.shape)).cast(node.dtype)
            else:
                self.terms[node] = self._term(node)
        for node, buffer in zip(graph.outputs, outputs, strict=True):
            if _buffer_of(self.terms[node]) is not buffer and not is_in_place(node):
                self._store(self.terms[node], node.shape, whole(buffer, node.shape))
        return self.steps

    # Nodes that are terms.

    def _term(self, node: Node) -> Term:
        if node.op == "result":
            return load(whole(self.bundles[node.inputs[0]][node["index"]], node.shape))
        operands = tuple(self.terms[operand] for operand in node.inputs)
        if node.op == "cast" and self._is_written_rounded(node.inputs[0]):
            return operands[0].operands[0]  # A vendor's routine has done this cast.
        if node.op in ELEMENTWISE:
            attributes = tuple(node.attributes.items())
            source = None if is_free(node) else node.source  # A free cast is often shared.
            term = Term(node.op, node.dtype, operands, attributes, source=source)
            return loosened(term) if node.loose else term
        match node.op:
            case "input":
                return self.terms[node]
            case "const":
                return literal(node["value"].data.item(), node.dtype)
            case "iota":
                return counting(node["start"], row_major(node.shape))
            case "check_index":
                size = counting(node["size"], (0,) * len(node.shape))
                return Term(node.op, INT64, (*operands, size), source=node.source)
            case "take":
                return self._take(node)
            case "transpose":
                return operands[0].through(lambda access: access.transposed(node["axes"]))
            case "slice":
                return operands[0].through(lambda access: access.sliced(node["ranges"]))
            case "window":
                return operands[0].through(
                    lambda x: x.windowed(node["axis"], node["step"], node["dilation"])
                )
            case "broadcast":
                return operands[0].through(lambda x: x.stretched(node.inputs[0].shape, node.shape))
        assert node.op == "reshape", node
        return self._reshape(operands[0], node.inputs[0].shape, node.shape)

    def _reshape(self, term: Term, old: Shape, new: Shape) -> Term:
        viewed = term.viewed(lambda access: access.reshaped(old, new))
        if viewed:
            return viewed
        return load(whole(self._copy(term.unwidened(), old), new)).cast(term.dtype)

    def _take(self, node: Node) -> Term:
        (table, indices), axis = node.inputs, node["axis"]
        if table.size == 0:
            return literal(0, node.dtype)
        access = self._in_memory(table)
        before, after = access.strides[:axis], access.strides[axis + 1 :]
        index = self.terms[indices].through(
            lambda x: x._replace(strides=(*[0] * len(before), *x.strides, *[0] * len(after)))
        )
        is_table = access.strides == (1,) and index.op == "cast"
        access = access._replace(
            strides=(*before, *[0] * len(indices.shape), *after),
            lookup=(access.strides[axis], table.shape[axis]),
        )
        if is_table and index.operands[0].dtype in (UINT8, UINT16):
            return entry_of(access, index.operands[0], node.source).cast(node.dtype)
        return load(access, index, source=node.source).cast(node.dtype)

    def _in_memory(self, node: Node) -> Access:
        """Where the values of `node` are, possibly in a narrower format that holds them."""
        term = self.terms[node].unwidened()
        if term.op == "load" and term.access and not term.operands:
            return term.access
        return whole(self._copy(term, node.shape), node.shape)

    # Nodes that are stages.

    def _compute_into(self, node: Node, destination: Access) -> None:
        if node.op in ("reduce", "dot") and node.inputs[0].size == 0:
            self._store(_empty_total(node), node.shape, destination)
        elif node.op == "reduce":
            terms, shape = self.terms[node.inputs[0]], node.inputs[0].shape
            self._reduce(node, node["combine"], terms, shape, destination)
        elif node.op == "dot":
            self._dot(node, destination)
        elif node.op == "cumulative":
            combine = (("combine", node["combine"]),)
            total = Term("running", node.dtype, (self.terms[node.inputs[0]],), combine)
            self._store(total, node.shape, destination, source=node.source, order="rows")
        elif node.op == "sort":
            keys, count = self.terms[node.inputs[0]], self.wanted.get(node, node.shape[-1])
            self.steps.append(SortStage(node.shape, keys, count, destination, node.source))
        elif node.op == "scatter":
            self._scatter(node, destination)
        elif node.op == "concat":
            start, axis = 0, node["axis"]
            for part in node.inputs:
                offset = destination.offset + start * destination.strides[axis]
                place = destination._replace(offset=offset)
                if part in self.nested:
                    self._compute_into(part, place)
                elif not (is_in_place(node) and part is node.inputs[0]):
                    self._store(self.terms[part], part.shape, place, source=node.source)
                start += part.shape[axis]
        else:
            check = node if node.op == "check_index" else None
            self._store(self._term(node), node.shape, destination, source=node.source, check=check)

    def _in_place(self, node: Node) -> Term:
        room = self._in_memory(node.inputs[0])
        assert room.buffer is not None and room.buffer.kind == "input"
        room = room._replace(buffer=replace(room.buffer, size=node.size))
        self._compute_into(node, room)
        return load(room)

    def _dot(self, node: Node, destination: Access) -> None:
        plan, methods = self.choices[node]
        (a, a_rounding), (b, b_rounding) = map(self._factor, node.inputs[:2])
        parameters, roundings = map(self._in_memory, node.inputs[2:]), (a_rounding, b_rounding)
        product = Term("product", node.dtype).cast(self._written_type(node))
        tail = Term("store", product.dtype, (product,), access=destination)
        general = DotStage(
            node, a, b, tail, plan, parameters=tuple(parameters), roundings=roundings
        )
        stage = next(filter(None, (method.lower(general) for method in methods)))
        if isinstance(stage, ReduceStage):  # It may be longer than one block.
            self._reduce(node, stage.combine, stage.term, stage.shape, destination)
        else:
            self.steps.append(stage)

    def _factor(self, node: Node) -> tuple[Access, DType | None]:
        """Where it is, and what the product has still to round it to."""
        cast, term = node, self.terms[node].unwidened()
        while cast.inputs and is_free(cast):
            cast = cast.inputs[0]
        if cast in self.packed and term.op == "cast":
            (given,), buffer = term.operands, _buffer_of(term.operands[0])
            if given.access and not given.operands and buffer and buffer.kind == "input":
                return given.access, term.dtype
        return self._in_memory(node), None

    def _written_type(self, node: Node) -> DType:
        """The type of a node's buffer. A vendor's routine may round for the cast that reads it."""
        choice = self.choices.get(node)
        return choice.plan.result if choice and choice.plan.is_vendor else node.dtype

    def _is_written_rounded(self, node: Node) -> bool:
        while node.op == "reshape":
            node = node.inputs[0]
        return self._written_type(node) != node.dtype

    def _scatter(self, node: Node, destination: Access) -> None:
        (x, indices, updates), shape = (self.terms[x] for x in node.inputs), node.inputs[2].shape
        if not is_in_place(node):
            self._store(x, node.shape, destination)
        if not math.prod(shape):
            return
        row_stride, *within = destination.strides
        rows = destination._replace(strides=(0, *within), lookup=(row_stride, node.shape[0]))
        index = indices.through(lambda x: x._replace(strides=(*x.strides, *[0] * len(within))))
        if node["combine"] != "set":
            updates = Term(node["combine"], node.dtype, (load(rows, index), updates))
        self._store(
            updates, shape, rows, index, source=node.source, overwrites=True, order="serial"
        )

    def _reduce(
        self, node: Node, combine: str, term: Term, shape: Shape, destination: Access
    ) -> None:
        def add_stage(term: Term, shape: Shape, into: Access) -> None:
            into = into._replace(strides=(*into.strides, 0))
            self.steps.append(ReduceStage(shape, term, combine, node.dtype, into, node.source))

        kept, length, block = shape[:-1], shape[-1], order.REDUCTION_BLOCK
        if length <= block or order.is_sequential(node.dtype):
            add_stage(term, shape, destination)
            return
        # Each block is reduced into `totals`, and then they are. The blocks' axis goes where
        # memory is read in order: last if the rows are contiguous, and otherwise first.
        full, rest = divmod(length, block)
        blocks = full + (rest > 0)
        place = len(kept) if all(abs(x.strides[-1]) <= 1 for x in term.accesses()) else 0

        def inserted(values: Shape, value: int) -> Shape:
            return (*values[:place], value, *values[place:])

        totals = whole(Buffer(node.dtype, blocks * node.size), inserted(kept, blocks))
        by_block = term.through(
            lambda x: x._replace(strides=inserted(x.strides, x.strides[-1] * block))
        )
        add_stage(by_block, (*inserted(kept, full), block), totals)
        totals = totals.transposed([*(axis for axis in range(len(shape)) if axis != place), place])
        if rest:
            skipped = full * block
            last = term.through(lambda x: x._replace(offset=x.offset + skipped * x.strides[-1]))
            *strides, block_stride = totals.strides
            add_stage(last, (*kept, rest), Access(totals.buffer, full * block_stride, (*strides,)))
        self._reduce(node, combine, load(totals), (*kept, blocks), destination)

    def _store(
        self,
        term: Term,
        shape: Shape,
        destination: Access,
        *index: Term,
        source: Source | None = None,
        **options: Any,
    ) -> None:
        if math.prod(shape):
            store = Term("store", term.dtype, (term, *index), access=destination, source=source)
            self.steps.append(MapStage(shape, store, **options))

    def _copy(self, term: Term, shape: Shape) -> Buffer:
        buffer = Buffer(term.dtype, math.prod(shape))
        self._store(term, shape, whole(buffer, shape))
        return buffer

    # Control flow.

    def _cond(self, node: Node) -> list[Buffer]:
        flag, *operands = (self.terms[operand] for operand in node.inputs)
        outputs = [Buffer(dtype, math.prod(shape)) for dtype, shape in result_types(node)]
        if_true, if_false = (
            _Fusion(self.choices, self.keep_weights).run(node[name], operands, outputs)
            for name in ("if_true", "if_false")
        )
        self.steps.append(BranchStep(self._copy(flag, ()), if_true, if_false))
        return outputs

    def _loop(self, node: Node) -> list[Buffer]:
        """The body computes its results into buffers of their own, then copies them into place."""
        body, count, trips = node["body"], node["carries"] + 1, node["trips"]
        limit = counting(np.iinfo(np.int64).max if trips is None else trips, ())

        def goes_on(go: Term, trip: Term) -> Term:
            return Term("and", BOOL, (go, Term("less", BOOL, (trip, limit))))

        counter = whole(self._copy(literal(0, INT64), ()), ())
        flag = self._copy(goes_on(self.terms[node.inputs[0]], load(counter)), ())
        carried = [whole(self._copy(self.terms[x], x.shape), x.shape) for x in node.inputs[1:count]]
        stacks = [self._copy(literal(0, x.dtype), (trips, *x.shape)) for x in body.outputs[count:]]

        inner = _Fusion(self.choices, self.keep_weights)
        end = count + node["scanned"]
        rows = [self._row(operand, counter) for operand in node.inputs[count:end]]
        invariant = [self.terms[operand] for operand in node.inputs[end:]]
        outputs = [Buffer(output.dtype, output.size) for output in body.outputs]
        inner.run(body, [load(counter), *map(load, carried), *rows, *invariant], outputs)
        go, *values = (load(whole(x, y.shape)) for x, y in zip(outputs, body.outputs, strict=True))
        places = carried + [
            whole(stack, row.shape)._replace(lookup=(row.size, trips))
            for stack, row in zip(stacks, body.outputs[count:], strict=True)
        ]
        for value, output, place in zip(values, body.outputs[1:], places, strict=True):
            index = [load(counter.stretched((), output.shape))] if place.lookup else []
            inner._store(value, output.shape, place, *index, overwrites=True)
        next_trip = Term("add", INT64, (load(counter), literal(1, INT64)))
        inner._store(next_trip, (), counter, overwrites=True)
        inner._store(goes_on(go, load(counter)), (), whole(flag, ()), overwrites=True)
        self.steps.append(LoopStep(flag, inner.steps))
        return [place.buffer for place in places if place.buffer]

    def _row(self, node: Node, counter: Access) -> Term:
        access = self._in_memory(node)
        row = access._replace(strides=access.strides[1:], lookup=(access.strides[0], node.shape[0]))
        return load(row, load(counter.stretched((), node.shape[1:]))).cast(node.dtype)


def _empty_total(node: Node) -> Term:
    """A sum or product of no elements."""
    total = literal(node.attributes.get("combine") == "multiply", BOOL)
    return total.cast(node.dtype)


def _buffer_of(term: Term) -> Buffer | None:
    return term.access.buffer if term.access else None
