"""Who reads whom in a model, subgraphs included: all that `narrow` needs to assign formats."""

from collections.abc import Sequence

from narrowcast.frontends.onnx.read.nodes import ABSENT, SEED, Name, SourceBody, SourceNode
from narrowcast.ir import Block, Outline, Step

_MEASURING = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}
_CHOOSING = {"ArgMax", "ArgMin", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
"""What these work out from data counts as an index, even if it is read as a size."""


def outline_of(body: SourceBody) -> Outline:
    steps: list[Step] = []
    blocks: list[Block] = []
    inputs, outputs = [*body.inputs, SEED], list(body.outputs)

    def add(nodes: Sequence[SourceNode]) -> None:
        for node in nodes:
            is_branch = node.source.op == "If"
            for inner in node.bodies:
                for at, (new, old) in enumerate(zip(inner.inputs, node.inputs, strict=False)):
                    if old != ABSENT and at not in node.positions:
                        steps.append(Step(None, (new,), (old,)))
                start, place = len(steps), len(blocks)
                add(inner.nodes)
                ids = frozenset(step.source.id for step in steps[start:] if step.source)
                blocks.insert(place, Block(node.source, not is_branch, ids))
            if is_branch:
                choices = zip(node.outputs, *(x.outputs for x in node.bodies), strict=False)
                steps.extend(Step(None, (y,), (*node.inputs, *ends)) for y, *ends in choices)
                continue
            for inner in node.bodies:  # What a loop's body gives, its next trip may read as data.
                inputs.extend((inner.trip, *inner.inputs))
                outputs.extend(inner.outputs)
            steps.append(_step(node))

    add(body.nodes)
    outline = Outline(steps, inputs, outputs, blocks)
    sized = outline.before((x for step in steps for x in step.sizes), lambda step: step.data)
    choosing = (step for step in steps if step.source and step.source.op in _CHOOSING)
    chosen = tuple(x for step in choosing for x in step.results if x in sized)
    return outline._replace(steps=[*steps, Step(None, (), (), indices=chosen)])


def _step(node: SourceNode) -> Step:
    """A node with a body only hands values on, so there is nothing in it to narrow or to keep."""
    op = node.source.op
    data: list[Name] = [name for inner in node.bodies for name in inner.outputs]
    indices, sizes, measured = list(node.counters), list[Name](), list[Name]()
    for at, name in enumerate(node.inputs):
        if name == ABSENT:
            continue
        if at not in node.positions:
            data.append(name)
        elif op in _MEASURING:
            measured.append(name)
        else:
            (indices if at in node.indices and op != "Range" else sizes).append(name)
    results = tuple(name for name in node.outputs if name != ABSENT)
    source = None if node.bodies else node.source
    reads = tuple(data), tuple(indices), tuple(sizes), tuple(measured)
    return Step(source, results, *reads, is_cast=op in ("Cast", "CastLike"))
