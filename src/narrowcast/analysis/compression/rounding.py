"""From a weight to its codes: the nearest ones, or ones that are calibrated on samples.

Calibration first shrinks each block's range as far as that lowers its weighted error. It then
rounds column by column, the most sensitive first, and lets the later columns make up for the error
so far. That is GPTQ (Frantar et al., 2022), in the form that needs no inverse.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from narrowcast.analysis.compression.curvature import Curvature
from narrowcast.api.compiling.jit import jit
from narrowcast.formats import Data, Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.weights import PackedWeight, WeightFormat
from narrowcast.ops.blocks import from_blocks, quantize
from narrowcast.ops.casts import cast
from narrowcast.ops.core import convert
from narrowcast.ops.weights import blocks_of, codes_on, grid_of, round_weights, values_on
from narrowcast.trace import Tracer

Rounding = Literal["nearest", "calibrated"]

REACHES = (1, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8)
"""The parts of its range that a block's grid may span."""

DOUBT = 0.4
"""The share of the form that is replaced by its diagonal, since inputs of another kind correlate
otherwise than the samples do. From 0.3 to 0.5 did best on unseen text, for MiniLM and SmolLM2."""

_COLUMNS_AT_A_TIME = 64


class Calibration(NamedTuple):
    importance: Data
    """For each column, the cost of a squared error that the later columns have made up for."""
    order: Data | None = None
    feedback: Data | None = None
    """In that order: how much of each column's error is added to each later one."""


def can_calibrate(fmt: WeightFormat) -> bool:
    """8 bits have nothing to gain."""
    return fmt.bits == 4 and not fmt.floats


def calibration_of(curvature: Curvature) -> Calibration:
    """A column that the samples hardly use may still be used by other inputs."""
    diagonal = curvature.diagonal + np.median(curvature.diagonal) / 10
    if curvature.gram is None or not diagonal.all():
        return Calibration(diagonal)
    backward = np.argsort(diagonal, kind="stable")
    form = curvature.gram[np.ix_(backward, backward)].astype(np.float64) * (1 - DOUBT)
    np.fill_diagonal(form, diagonal[backward])
    try:
        factor = np.linalg.cholesky(form)[::-1, ::-1]
    except np.linalg.LinAlgError:
        return Calibration(diagonal)
    order, importance = backward[::-1], np.empty_like(diagonal)
    importance[order] = np.square(np.diag(factor))
    return Calibration(importance, order, (factor / np.diag(factor)).astype(np.float32))


def nearest_values(matrix: Data, fmt: WeightFormat) -> Data:
    return np.asarray(_rounded(matrix, fmt))


def nearest(matrix: Data, fmt: WeightFormat) -> PackedWeight:
    """The codes of what `narrow` simulates."""
    if isinstance(fmt.floats, BlockFormat):
        codes, scales, *outer = map(np.asarray, _in_block_format(matrix, fmt.floats))
        return PackedWeight(fmt, codes, scales, None, *outer)
    return _with_reach(matrix, np.ones((), np.float32), fmt)


def calibrated(matrix: Data, fmt: WeightFormat, calibration: Calibration) -> PackedWeight:
    importance = (calibration.importance / calibration.importance.max()).astype(np.float32)
    reaches = np.array(REACHES, np.float32)
    errors = [np.asarray(_errors(matrix, importance, np.array(x), fmt)) for x in reaches]
    packed = _with_reach(matrix, reaches[np.argmin(errors, axis=0)][..., None], fmt)
    if calibration.order is None or calibration.feedback is None:
        return packed
    return packed._replace(codes=_made_up(matrix, packed, calibration.order, calibration.feedback))


def _made_up(matrix: Data, packed: PackedWeight, order: Data, feedback: Data) -> Data:
    """Other codes on the same grid. It works on the transpose, where a column is contiguous."""
    scales = np.ascontiguousarray(packed.scales.T, np.float32)
    zero_points = np.zeros_like(scales)
    zero_points += 0 if packed.zero_points is None else packed.zero_points.T
    least, greatest = (np.float32(limit) - zero_points for limit in packed.fmt.limits)
    blocks = order // packed.fmt.block(len(order))
    errors = matrix.T[order]  # A column holds its weights until it has been rounded.
    steps = np.empty(errors.shape, np.float32)
    for start in range(0, len(order), _COLUMNS_AT_A_TIME):
        columns = slice(start, start + _COLUMNS_AT_A_TIME)
        targets = errors[columns] + feedback[:start, columns].T @ errors[:start]
        for at, target in enumerate(targets, start):
            block, step = blocks[at], steps[order[at]]
            target += feedback[start:at, at] @ errors[start:at]
            np.rint(target / scales[block], out=step)
            np.minimum(np.maximum(step, least[block], out=step), greatest[block], out=step)
            errors[at] -= step * scales[block]
            step += zero_points[block]
    return np.ascontiguousarray(np.nan_to_num(steps).astype(packed.codes.dtype).T)


def _with_reach(matrix: Data, reach: Data, fmt: WeightFormat) -> PackedWeight:
    codes, scales, zero_points = map(np.asarray, _parts(matrix, reach, fmt))
    return PackedWeight(fmt, codes, scales, zero_points if fmt.has_zero_points else None)


def _packing(x: Tracer, reach: Tracer, fmt: WeightFormat) -> tuple[Tracer, ...]:
    blocks = blocks_of(x, fmt)
    grid = grid_of(blocks, fmt, reach)
    integers = np.dtype(np.uint8 if fmt.has_zero_points else np.int8)
    codes = from_blocks(codes_on(blocks, grid, fmt), x.shape[1], 1)
    return (
        convert(codes, fmt.floats if isinstance(fmt.floats, Format) else integers),
        cast(grid.scales[..., 0], fmt.scale),
        convert(grid.zero_points[..., 0], integers),
    )


def _block_errors(x: Tracer, importance: Tracer, reach: Tracer, fmt: WeightFormat) -> Any:
    blocks = blocks_of(x, fmt)
    grid = grid_of(blocks, fmt, reach)
    errors = values_on(codes_on(blocks, grid, fmt), grid) - blocks
    return (errors * errors * blocks_of(importance, fmt)).sum(-1)


def _block_parts(x: Tracer, fmt: BlockFormat) -> tuple[Tracer, ...]:
    return quantize(x, fmt, -1, fmt.scale_rounding)


_rounded, _parts, _errors, _in_block_format = (
    jit(function, static_argnames="fmt", device="cpu")
    for function in (round_weights, _packing, _block_errors, _block_parts)
)
