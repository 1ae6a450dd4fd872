"""What a stage asks of the machine, for the profile. It has no effect on a program."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from narrowcast.formats import storage
from narrowcast.ir import Shape
from narrowcast.ir.sizes import example, examples
from narrowcast.schedule.access import Access, Buffer
from narrowcast.schedule.plans import ProductPlan
from narrowcast.schedule.stages import DotStage, Stage


class Work(NamedTuple):
    shape: Shape
    """That of its largest stage, followed by the depth of a product."""
    nbytes: int
    """The least that it must move: each buffer's part once."""
    multiply_adds: int
    plan: ProductPlan | None


def work_of(stages: Iterable[Stage], in_cache: Container[Buffer] = ()) -> Work:
    shape: Shape = ()
    touched: dict[Buffer, int] = {}
    multiply_adds, plan = 0, None
    for stage in stages:
        loops = [(access, stage.shape) for access in stage.accesses()]
        shape = max(stage.shape, shape, key=lambda sizes: math.prod(examples(sizes)))
        if isinstance(stage, DotStage):
            factors = stage.a, stage.b, *stage.parameters
            loops = [(access, stage.tail_shape) for access in stage.term.accesses()]
            loops += zip(factors, (x.shape for x in stage.dot.inputs), strict=True)
            shape, plan = (*stage.shape, stage.depth), stage.plan
            multiply_adds += math.prod(shape)
        for access, sizes in loops:
            if (buffer := access.buffer) and buffer not in in_cache:
                touched[buffer] = max(touched.get(buffer, 0), _elements(access, examples(sizes)))
    parts = ((min(count, example(x.size)), x.dtype) for x, count in touched.items())
    nbytes = sum(count * storage(dtype).itemsize for count, dtype in parts)
    return Work(shape, nbytes, multiply_adds, plan)


def _elements(access: Access, shape: Shape) -> int:
    pairs = zip(shape, examples(access.strides), strict=False)  # A loop of scalars has no shape.
    return math.prod(size for size, stride in pairs if stride or access.lookup)
