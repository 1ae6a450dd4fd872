"""Choose each product's method from a back end's table, and give the graph what it asks for.

That is the form of a convolution, the casts of a precision, and codes in place of their values. In
the graph the casts are fused like any other node, and those of weights are done once, by the weight
store. The choices are kept beside the graph, which is as well typed as before.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from narrowcast.formats import DType
from narrowcast.ir import (
    BUNDLES,
    VIEWS,
    Graph,
    Node,
    is_widening,
    make,
    print_graph,
    replay,
    rewrite,
    with_subgraphs,
)
from narrowcast.ir.contraction import in_slices, windows_of, written_out
from narrowcast.schedule.biases import with_biases
from narrowcast.schedule.channels import Layouts
from narrowcast.schedule.decoding import decoding_forms
from narrowcast.schedule.methods import ProductMethod
from narrowcast.schedule.plans import Product, ProductPlan
from narrowcast.targets import Target


class MethodChoice(NamedTuple):
    plan: ProductPlan
    methods: list[ProductMethod]
    """The rows that fit. The plan is the first one's."""


class PlannedGraph(NamedTuple):
    graph: Graph
    choices: dict[Node, MethodChoice]
    """For each dot that has terms, those in loops and branches too."""

    def __str__(self) -> str:
        def notes(node: Node) -> list[str]:
            choice = self.choices.get(node)
            return [f"plan=[{choice.plan}]", f"method=[{choice.methods[0].name}]"] if choice else []

        return print_graph(self.graph, notes)


def choose_method(product: Product, methods: Sequence[ProductMethod]) -> MethodChoice:
    fitting = _fitting(product, methods)
    return MethodChoice(fitting[0].plan(product), fitting)


def _fitting(product: Product, methods: Sequence[ProductMethod]) -> list[ProductMethod]:
    kind = product.decoding is not None, product.rule is not None
    return [x for x in methods if (x.decodes, x.follows_units) == kind and x.fits(product)]


def plan_products(graph: Graph, methods: Sequence[ProductMethod], target: Target) -> PlannedGraph:
    choices: dict[Node, MethodChoice] = {}

    def planned(graph: Graph) -> Graph:
        if not any(node.op in ("dot", "cond", "loop") for node in graph.nodes):
            return graph
        if any(method.adds_bias for method in methods) and any(map(windows_of, graph.nodes)):
            graph = _with_biases(graph, methods, target)
        planner = _Planner(graph, methods, target, choices)

        def rule(node: Node, inputs: list[Node]) -> Node:
            if node.op in BUNDLES:
                return with_subgraphs(node, inputs, planned)
            if node.op == "dot":
                return planner.product(node, inputs)
            return planner.layouts.kept(planner.shared(node.with_inputs(inputs)))

        return rewrite(graph, rule)

    return PlannedGraph(planned(graph), choices)


def _with_biases(graph: Graph, methods: Sequence[ProductMethod], target: Target) -> Graph:
    varying = _varying(graph)

    def is_taken(dot: Node, result: DType) -> bool:
        product = Product(dot, target, _stored_factors(dot), result, dot not in varying)
        plan, (method, *_) = choose_method(product, methods)
        return method.adds_bias and plan.result == result and all(x.size for x in dot.inputs)

    return with_biases(graph, _results(graph), is_taken)


class _Planner:
    """Plans one graph: the whole program, a branch, or the body of a loop."""

    def __init__(
        self,
        graph: Graph,
        methods: Sequence[ProductMethod],
        target: Target,
        choices: dict[Node, MethodChoice],
    ) -> None:
        self._methods, self._target, self._choices = methods, target, choices
        self._results, self._varying = _results(graph), _varying(graph)
        self._has_windows = any(map(windows_of, graph.nodes))
        self._known: dict[object, Node] = {}
        self.layouts = Layouts(self.shared)

    def shared(self, node: Node) -> Node:
        """Convolutions of one image share their copies of it, with their derivatives too."""
        return self._known.setdefault(node.key(node.inputs), node) if self._has_windows else node

    def product(self, original: Node, inputs: list[Node]) -> Node:
        dot = original.with_inputs(inputs)
        if "unit" in dot.attributes and dot["unit"].split > 1:
            return self._sliced(dot, original in self._varying)
        choice = self._choose(dot, original)
        if not windows_of(dot):
            dot = self._noted(dot, choice)
            return (
                self._with_codes(dot, original) if choice and "unit" not in dot.attributes else dot
            )

        def rule(node: Node, operands: list[Node]) -> Node:
            new = node.with_inputs(operands, dot.source)
            if new.op != "dot":
                return self.layouts.kept(self.shared(new))
            return self._noted(new, choice or self._choose(new, original))  # Padding has terms too.

        form = choice.methods[0].convolution if choice else written_out
        return self.layouts.mark(replay(form(dot), inputs, rule)[0])

    def _sliced(self, dot: Node, varies: bool) -> Node:
        def rule(node: Node, operands: list[Node]) -> Node:
            new = node.with_inputs(operands, dot.source)
            if new.op != "dot":
                return new
            if varies:
                self._varying.add(new)
            return self.product(new, operands)

        return replay((written_out if windows_of(dot) else in_slices)(dot), dot.inputs, rule)[0]

    def _with_codes(self, dot: Node, original: Node) -> Node:
        """The product of a constant's codes in place of `dot`, if it has some and a row fits."""
        is_weighted = original in self._varying and original.inputs[1] not in self._varying
        if not (is_weighted and any(method.decodes for method in self._methods)):
            return dot
        for form in decoding_forms(dot):
            stored = _stored(form.inputs[0]), form.inputs[1].dtype
            product = Product(form, self._target, stored, self._results.get(original, dot.dtype))
            if fitting := _fitting(product, self._methods):
                del self._choices[dot]
                self._choices[form] = MethodChoice(fitting[0].plan(product), fitting)
                return form
        return dot

    def _choose(self, dot: Node, original: Node) -> MethodChoice | None:
        if not all(operand.size for operand in dot.inputs):
            return None
        result, is_constant = self._results.get(original, dot.dtype), original not in self._varying
        product = Product(dot, self._target, _stored_factors(dot), result, is_constant)
        return choose_method(product, self._methods)

    def _noted(self, dot: Node, choice: MethodChoice | None) -> Node:
        if choice:
            types = zip(dot.inputs[:2], choice.plan.stored, choice.plan.rounded, strict=True)
            operands = (x if old == new else _rounded(x, new, dot) for x, old, new in types)
            dot = replace(dot, inputs=(*operands, *dot.inputs[2:]))
            self._choices[dot] = choice
        return dot


def _stored_factors(dot: Node) -> tuple[DType, DType]:
    a, b = map(_stored, dot.inputs[:2])
    if (windows := windows_of(dot)) and any(map(any, windows.padding)):
        b = dot.inputs[1].dtype  # A padded copy has the image's own type.
    return a, b


def _stored(node: Node) -> DType:
    """The type from which the values of `node` were widened, which is usually their buffer's."""
    while node.op in VIEWS or (
        node.op == "cast" and is_widening(node.inputs[0].dtype, **node.attributes)
    ):
        node = node.inputs[0]
    return node.dtype


def _varying(graph: Graph) -> set[Node]:
    """Those that depend on its inputs."""
    varying = set(graph.inputs)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
    return varying


def _results(graph: Graph) -> dict[Node, DType]:
    """The type of the plain cast that is all that reads a node, directly or through a reshape."""
    reads = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    results: dict[Node, DType] = {}
    for node in graph.nodes:
        if node.op == "cast" and node.attributes.keys() == {"dtype"}:
            (read,) = node.inputs
            if read.op == "reshape" and reads[read] == 1:
                (read,) = read.inputs
            if reads[read] == 1:
                results[read] = node.dtype
    return results


def _rounded(node: Node, dtype: DType, dot: Node) -> Node:
    """The cast goes under a broadcast, so that it is stored once and not for each repeat."""
    if node.op == "broadcast":
        return make("broadcast", _rounded(node.inputs[0], dtype, dot), shape=node.shape)
    return make("cast", node, dtype=dtype, source=dot.source)
