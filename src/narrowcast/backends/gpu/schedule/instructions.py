"""The rows of the table of methods that use the target's matrix instructions.

A product that names a unit takes an instruction only if their rules are equal. Any other takes one
outside `pedantic` mode, if its format holds both operands.
"""

from collections.abc import Callable

from narrowcast.backends.gpu.schedule.launches import GpuLaunch
from narrowcast.backends.gpu.schedule.matrices import lower_matrix
from narrowcast.formats import FLOAT32, widens
from narrowcast.formats.cards import UnitRule
from narrowcast.formats.units import MatrixUnit
from narrowcast.ir import Mode
from narrowcast.schedule.methods import REDUCTION, ProductMethod, emitted_by
from narrowcast.schedule.plans import Product, ProductPlan, kernel_plan
from narrowcast.schedule.stages import DotStage
from narrowcast.targets import Target
from narrowcast.targets.matrices import MatrixInstruction


def _rule(instruction: MatrixInstruction) -> UnitRule:
    return MatrixUnit(instruction.unit).rule(instruction.operands, instruction.operands)


def _has_its_rule(product: Product, instruction: MatrixInstruction) -> bool:
    types = {operand.dtype for operand in product.dot.inputs[:2]}
    return types == {instruction.operands} and product.rule == _rule(instruction)


def _keeps_its_promise(product: Product, instruction: MatrixInstruction) -> bool:
    """An MI200's tree flushes subnormal operands, which only `fast` mode can excuse."""
    mode = product.dot.mode
    return (
        (mode.is_fast if _rule(instruction).style == "tree" else mode is not Mode.PEDANTIC)
        and product.accumulator == FLOAT32
        and not REDUCTION.fits(product)  # That may leave it to the next row, with its own plan.
        and all(widens(dtype, instruction.operands) for dtype in product.rounded)
    )


def _method(
    suits: Callable[[Product, MatrixInstruction], bool], follows_units: bool
) -> ProductMethod:
    def suitable(product: Product) -> list[MatrixInstruction]:
        available = () if product.is_constant else product.target.matrix_instructions
        return [instruction for instruction in available if suits(product, instruction)]

    def plan(product: Product) -> ProductPlan:
        instruction, *_ = suitable(product)
        inputs = instruction.operands, instruction.operands
        return kernel_plan(product)._replace(inputs=inputs, compute=f"as {instruction.unit}")

    def fits(product: Product) -> bool:
        return bool(suitable(product))

    lower = emitted_by(_lower)
    return ProductMethod("matrix instructions", fits, lower, plan, follows_units=follows_units)


def _lower(stage: DotStage, target: Target) -> list[GpuLaunch]:
    (instruction,) = (x for x in target.matrix_instructions if x.operands == stage.plan.inputs[0])
    return lower_matrix(stage, target, instruction)


INSTRUCTION_METHODS = _method(_has_its_rule, True), _method(_keeps_its_promise, False)
