"""The CPU's methods for a product. The first row that fits is taken, and the last always does."""

from dataclasses import replace

from narrowcast.backends.cpu.codegen.dot import bfmmla
from narrowcast.backends.cpu.codegen.dot.decoded import DecodedRow, DecodedTiles
from narrowcast.backends.cpu.codegen.dot.integers import SHORTEST_RUN, IntegerRow, IntegerTiles
from narrowcast.backends.cpu.codegen.dot.multiplier import Multiplier
from narrowcast.backends.cpu.codegen.dot.pairs import Pairs
from narrowcast.backends.cpu.codegen.dot.patches import Depthwise, PatchTiles
from narrowcast.backends.cpu.codegen.dot.rows import CHAINS, FewRows, SingleRow
from narrowcast.backends.cpu.codegen.dot.tiles import FloatTiles
from narrowcast.backends.cpu.codegen.dot.units import EmulatedUnit
from narrowcast.backends.cpu.probe import may_multiply_matrices
from narrowcast.formats import BFLOAT16, FLOAT32, wide, widens
from narrowcast.ir import Mode
from narrowcast.ir.contraction import patches_of
from narrowcast.ir.sizes import typical
from narrowcast.schedule.channels import FEW_CHANNELS, channels_last
from narrowcast.schedule.codes import codes_of
from narrowcast.schedule.methods import (
    DEPTHWISE,
    REDUCTION,
    Lowering,
    ProductMethod,
    emitted_by,
    is_plain,
)
from narrowcast.schedule.plans import Product, ProductPlan, decoding_plan, kernel_plan, unit_plan
from narrowcast.schedule.stages import DotStage


def _is_vector(product: Product) -> bool:
    """A single column is the single row of the transposed product."""
    return 1 in (product.sizes.rows, product.sizes.columns)


def _has_few_rows(product: Product) -> bool:
    """In a batch, no matrix is a weight that has been packed already."""
    return bool(product.sizes.batch) and typical(product.sizes.rows) <= CHAINS


def _is_free_in_bfloat16(product: Product) -> bool:
    is_allowed = product.dot.mode is not Mode.PEDANTIC
    in_float32 = all(wide(x.dtype) == product.accumulator == FLOAT32 for x in product.dot.inputs)
    return is_allowed and in_float32 and all(widens(x, BFLOAT16) for x in product.rounded)


def _fits_pairs(product: Product) -> bool:
    return product.target.multiplies_pairs and _is_free_in_bfloat16(product)


def _fits_bfmmla(product: Product) -> bool:
    if not product.target.multiplies_matrices or _is_vector(product):
        return False
    is_named = product.rule == bfmmla.RULE and len(product.dot.inputs) == 2
    fits = is_named if product.rule else _is_free_in_bfloat16(product)
    return fits and may_multiply_matrices(product.target)


def _bfmmla_plan(product: Product) -> ProductPlan:
    return _pairs_plan(product)._replace(compute="bfmmla")


def _pairs_plan(product: Product) -> ProductPlan:
    return kernel_plan(product)._replace(inputs=(BFLOAT16, BFLOAT16), compute="bf16 pairs")


def _fits_decoding(product: Product) -> bool:
    codes, decoding = codes_of(product.dot), product.decoding
    return bool(codes and decoding and decoding.a is None and codes.fills(product.sizes.depth))


def _fits_integers(product: Product) -> bool:
    """Integer sums are exact, so they are at least as precise as the written order."""
    codes, depth = codes_of(product.dot), product.sizes.depth
    if codes is None or not codes.affine or product.dot.mode is Mode.PEDANTIC:
        return False
    return product.accumulator == FLOAT32 and codes.size % SHORTEST_RUN == depth % codes.size == 0


def _integer_plan(product: Product) -> ProductPlan:
    return decoding_plan(product)._replace(inputs=product.stored, compute="int32 in blocks")


def _fits_channels_last(product: Product) -> bool:
    """Pairs need neighbouring terms in one word, which only a copy of the windows gives them."""
    if not product.windows or product.is_constant or _fits_pairs(product) or not is_plain(product):
        return False
    if _fits_bfmmla(product):
        return False
    (count, within, *_), groups = product.dot.inputs[0].shape, product.windows.groups
    if not all(widens(x.dtype, product.accumulator) for x in product.dot.inputs):
        return False
    return within > 1 or typical(count if count == groups else count // groups) >= FEW_CHANNELS


def _through_patches(stage: DotStage) -> DotStage | None:
    """A filter of one position leaves a plain product, for the rows below."""
    patches = patches_of(stage.dot)
    return patches and replace(stage, emitter=Depthwise if patches.by_column else PatchTiles)


def _by_rows(single_row: type[Multiplier], tiles: type[Multiplier]) -> Lowering:
    return lambda stage: emitted_by(single_row if stage.shape[0] == 1 else tiles)(stage)


METHODS = (
    ProductMethod(
        "integer blocks",
        _fits_integers,
        _by_rows(IntegerRow, IntegerTiles),
        _integer_plan,
        decodes=True,
    ),
    ProductMethod(
        "decoded panels",
        _fits_decoding,
        _by_rows(DecodedRow, DecodedTiles),
        decoding_plan,
        decodes=True,
    ),
    ProductMethod(
        "bfmmla", _fits_bfmmla, emitted_by(bfmmla.MatrixTiles), unit_plan, follows_units=True
    ),
    ProductMethod(
        "emulated unit", lambda _: True, emitted_by(EmulatedUnit), unit_plan, follows_units=True
    ),
    ProductMethod(
        "channels last", _fits_channels_last, _through_patches, convolution=channels_last
    ),
    DEPTHWISE,
    REDUCTION,
    ProductMethod("single row", _is_vector, emitted_by(SingleRow)),
    ProductMethod("bf16 pairs", _fits_pairs, emitted_by(Pairs), _pairs_plan),
    ProductMethod("bfmmla", _fits_bfmmla, emitted_by(bfmmla.MatrixTiles), _bfmmla_plan),
    ProductMethod("few rows", _has_few_rows, emitted_by(FewRows)),
    ProductMethod("tiles", lambda product: True, emitted_by(FloatTiles), rounds_factors=True),
)
