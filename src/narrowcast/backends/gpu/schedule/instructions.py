"""The row of the table of methods that uses the target's matrix instructions."""

from narrowcast.backends.gpu.schedule.launches import GpuLaunch
from narrowcast.backends.gpu.schedule.matrices import lower_matrix
from narrowcast.formats import FLOAT32, widens
from narrowcast.ir import Mode
from narrowcast.schedule.methods import ProductMethod, emitted_by
from narrowcast.schedule.plans import Product, ProductPlan, kernel_plan
from narrowcast.schedule.stages import DotStage
from narrowcast.targets import Target
from narrowcast.targets.matrices import MatrixInstruction


def _instruction_for(product: Product) -> MatrixInstruction | None:
    if product.dot.mode is Mode.PEDANTIC or product.accumulator != FLOAT32 or product.is_constant:
        return None
    for instruction in product.target.matrix_instructions:
        if all(widens(x, instruction.operands) for x in product.rounded):
            return instruction
    return None


def _plan(product: Product) -> ProductPlan:
    instruction = _instruction_for(product)
    assert instruction is not None
    return kernel_plan(product)._replace(
        inputs=(instruction.operands,) * 2, compute=instruction.unit
    )


def _lower(stage: DotStage, target: Target) -> list[GpuLaunch]:
    (instruction,) = (x for x in target.matrix_instructions if x.operands == stage.plan.inputs[0])
    return lower_matrix(stage, target, instruction)


MATRIX_INSTRUCTIONS = ProductMethod(
    "matrix instructions", lambda x: _instruction_for(x) is not None, emitted_by(_lower), _plan
)
