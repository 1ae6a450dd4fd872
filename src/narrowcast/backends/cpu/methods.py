"""The CPU's methods for a product. The first row that fits is taken, and the last always does."""

from narrowcast.backends.cpu.codegen.dot.multiplier import SingleRow
from narrowcast.backends.cpu.codegen.dot.pairs import Pairs
from narrowcast.backends.cpu.codegen.dot.tiles import Tiles
from narrowcast.formats import BFLOAT16, FLOAT32, wide, widens
from narrowcast.ir import Mode
from narrowcast.schedule.methods import DEPTHWISE, REDUCTION, ProductMethod, emitted_by
from narrowcast.schedule.plans import Product, ProductPlan, kernel_plan


def _is_vector(product: Product) -> bool:
    """A single column is the single row of the transposed product."""
    return 1 in (product.sizes.rows, product.sizes.columns)


def _fits_pairs(product: Product) -> bool:
    is_allowed = product.target.multiplies_pairs and product.dot.mode is not Mode.PEDANTIC
    in_float32 = all(wide(x.dtype) == product.accumulator == FLOAT32 for x in product.dot.inputs)
    return is_allowed and in_float32 and all(widens(x, BFLOAT16) for x in product.rounded)


def _pairs_plan(product: Product) -> ProductPlan:
    return kernel_plan(product)._replace(inputs=(BFLOAT16, BFLOAT16), compute="bf16 pairs")


METHODS = (
    DEPTHWISE,
    REDUCTION,
    ProductMethod("single row", _is_vector, emitted_by(SingleRow)),
    ProductMethod("bf16 pairs", _fits_pairs, emitted_by(Pairs), _pairs_plan),
    ProductMethod("tiles", lambda product: True, emitted_by(Tiles)),
)
