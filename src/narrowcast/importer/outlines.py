"""Who reads whom in a model, subgraphs included: all that `narrow` needs to assign formats."""

from collections.abc import Sequence

from narrowcast.importer.nodes import ABSENT, Body, Name, SourceNode
from narrowcast.ir import Outline, Step


def outline_of(body: Body) -> Outline:
    steps: list[Step] = []
    inputs, outputs = list(body.inputs), list(body.outputs)

    def add(nodes: Sequence[SourceNode]) -> None:
        for node in nodes:
            for inner in node.bodies:
                add(inner.nodes)
            if node.source.op == "If" and node.bodies:
                choices = zip(node.outputs, *(x.outputs for x in node.bodies), strict=False)
                steps.extend(Step(None, (*node.inputs, *ends), (), (y,)) for y, *ends in choices)
                continue
            for inner in node.bodies:  # What a loop's body gives, its next trip may read as data.
                inputs.extend(inner.inputs)
                outputs.extend(inner.outputs)
            steps.append(_step(node))

    add(body.nodes)
    return Outline(steps, inputs, outputs)


def _step(node: SourceNode) -> Step:
    """A node with a body only hands values on, so there is nothing in it to narrow or to keep."""
    given = [(at in node.positions, name) for at, name in enumerate(node.inputs) if name != ABSENT]
    data: list[Name] = [name for is_position, name in given if not is_position]
    data += [name for inner in node.bodies for name in inner.outputs]
    positions = tuple(name for is_position, name in given if is_position)
    results = tuple(name for name in node.outputs if name != ABSENT)
    return Step(None if node.bodies else node.source, tuple(data), positions, results)
