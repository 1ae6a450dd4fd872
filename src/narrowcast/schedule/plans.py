"""The compute-type plan: what a product asks for, and the types in which it is carried out.

A conversion in a plan never changes a value, unless the mode has a precision.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from narrowcast.formats import DType, Format, promote, wide, widens
from narrowcast.formats.cards import UnitRule
from narrowcast.formats.units import MatrixUnit
from narrowcast.ir import Node, Windows
from narrowcast.ir.contraction import (
    Decoding,
    MatrixSizes,
    decoding_of,
    factor_types,
    matrix_sizes,
    rule_of,
    windows_of,
)
from narrowcast.targets import Target

OperandTypes = tuple[DType, DType]


@dataclass(frozen=True)
class Product:
    """A `dot` in its place in a program: all that the choice of its method may depend on."""

    dot: Node
    target: Target
    stored: OperandTypes
    """The types that the operands have in memory, which may be narrower than in the graph."""
    result: DType
    """The accumulator, or the format to which the product is rounded before anything reads it."""
    is_constant: bool = False
    """Whether the weight store may compute it, on another machine than the target."""

    @property
    def accumulator(self) -> DType:
        return self.dot.dtype

    @property
    def windows(self) -> Windows | None:
        return windows_of(self.dot)

    @property
    def decoding(self) -> Decoding | None:
        return decoding_of(self.dot)

    @property
    def rule(self) -> UnitRule | None:
        """How it must add, if it names a matrix unit."""
        return rule_of(self.dot)

    @cached_property
    def sizes(self) -> MatrixSizes:
        return matrix_sizes(self.dot)

    @cached_property
    def precisions(self) -> list[Format | None]:
        return [self.dot.mode.precision(x, self.accumulator) for x in factor_types(self.dot)]

    @cached_property
    def rounded(self) -> OperandTypes:
        """The stored types, after the rounding that the mode's precision asks for."""
        a, b = (
            dtype if precision is None or widens(dtype, precision) else precision
            for dtype, precision in zip(self.stored, self.precisions, strict=True)
        )
        return a, b


class ProductPlan(NamedTuple):
    operation: str
    engine: str
    """`kernel`, or the name of a vendor's library."""
    stored: OperandTypes
    rounded: OperandTypes
    """What the operands are rounded to first. It differs from `stored` only under a precision."""
    inputs: OperandTypes
    """What the engine reads. It holds every value of `rounded`, or of its codes once decoded."""
    compute: str
    accumulator: DType
    result: DType
    """What the engine writes. Our kernel runs its tail on the accumulator, whatever this is."""
    unit: MatrixUnit | None = None
    """The matrix unit whose bits it has, if the product names one."""

    @property
    def is_vendor(self) -> bool:
        return self.engine != "kernel"

    def __str__(self) -> str:
        paths = zip(self.stored, self.rounded, self.inputs, strict=True)
        a, b = (" as ".join(map(str, _without_repeats(path))) for path in paths)
        return (
            f"{self.engine} {self.operation}: {a} x {b}, compute {self.compute}, "
            f"accumulate {self.accumulator}, result {self.result}"
        )


def kernel_plan(product: Product) -> ProductPlan:
    """Our own kernel, in the hardware type that holds both operands and the accumulator."""
    operation = "convolution" if product.windows else "matmul"
    rounded, accumulator = product.rounded, product.accumulator
    is_float = isinstance(accumulator, Format)
    work = promote(*map(wide, rounded), wide(accumulator)) if is_float else accumulator
    types = product.stored, rounded, rounded, str(work), accumulator, product.result
    return ProductPlan(operation, "kernel", *types)


def unit_plan(product: Product) -> ProductPlan:
    """Our own kernel, with the bits of a matrix unit."""
    plan, unit = kernel_plan(product), product.dot["unit"]
    return plan._replace(inputs=factor_types(product.dot), compute=f"as {unit}", unit=unit)


def decoding_plan(product: Product) -> ProductPlan:
    """The same for the values of codes. Any rounding to a precision is part of their decoding."""
    values, accumulator = factor_types(product.dot), product.accumulator
    work = promote(*map(wide, values), wide(accumulator))
    inputs = product.stored[0], values[1]
    types = product.stored, product.stored, inputs, str(work), accumulator, product.result
    return ProductPlan("matmul", "kernel", *types)


def _without_repeats(path: tuple[DType, ...]) -> list[DType]:
    return [dtype for at, dtype in enumerate(path) if not at or dtype != path[at - 1]]
