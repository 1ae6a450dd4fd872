"""A GPU's methods for a product. The first row that fits is taken, and the last always does.

An emitter here takes a stage and a target, and gives the launches and calls that compute it.
"""

from narrowcast.backends.gpu.cuda.methods import NVIDIA_METHODS
from narrowcast.backends.gpu.schedule.instructions import INSTRUCTION_METHODS
from narrowcast.backends.gpu.schedule.launches import lower_stage
from narrowcast.schedule.methods import DEPTHWISE, REDUCTION, ProductMethod, emitted_by
from narrowcast.schedule.plans import unit_plan

METHODS = (
    *NVIDIA_METHODS,
    DEPTHWISE,
    REDUCTION,
    *INSTRUCTION_METHODS,
    ProductMethod(
        "emulated unit", lambda _: True, emitted_by(lower_stage), unit_plan, follows_units=True
    ),
    ProductMethod("tiles", lambda product: True, emitted_by(lower_stage)),
)
