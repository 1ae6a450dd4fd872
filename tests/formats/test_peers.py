"""Casts and limits against ml_dtypes, gfloat and MPFR, wherever their rules are ours."""

import gfloat
import gmpy2
import numpy as np
import oracle
import pytest
from bits import all_codes, assert_same_bits, values_of
from formats.samples import NARROW_DTYPES, P3109_NAMES, boundaries, check, mpfr_context
from gfloat import formats as gfloat_formats

import narrowcast as nc
from narrowcast.formats import as_format

GFLOAT_FORMATS = {
    "bf16": gfloat_formats.format_info_bfloat16,
    "f16": gfloat_formats.format_info_binary16,
    "e4m3fn": gfloat_formats.format_info_ocp_e4m3,
    "e5m2": gfloat_formats.format_info_ocp_e5m2,
    "e3m2fn": gfloat_formats.format_info_ocp_e3m2,
    "e2m3fn": gfloat_formats.format_info_ocp_e2m3,
    "e2m1fn": gfloat_formats.format_info_ocp_e2m1,
} | {
    name: gfloat_formats.format_info_p3109(
        8,
        int(name[-3]),
        gfloat.Signedness.Signed if name[-2] == "s" else gfloat.Signedness.Unsigned,
        gfloat.Domain.Extended if name[-1] == "e" else gfloat.Domain.Finite,
    )
    for name in P3109_NAMES
}
GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}
MPFR_MODES = {
    "nearest_even": gmpy2.RoundToNearest,
    "toward_zero": gmpy2.RoundToZero,
    "up": gmpy2.RoundUp,
    "down": gmpy2.RoundDown,
}


@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
@np.errstate(all="ignore")
def test_every_code_and_midpoint_casts_as_in_ml_dtypes(dtype):
    fmt = as_format(dtype)
    codes = np.arange(2**fmt.bits).astype(fmt.storage).view(dtype)
    values = np.unique(values_of(codes))
    middles = (values[1:] + values[:-1]) / 2
    arguments, expected = [codes], {"widened": codes.astype(np.float32)}
    for source in (np.float32, np.float64):
        points = np.concatenate([values, middles]).astype(source)
        sides = [np.nextafter(points, way) for way in (-np.inf, np.inf)]
        x = np.concatenate([points, *sides, boundaries(fmt, source)])
        arguments.append(x if fmt.has_nan else x[~np.isnan(x)])  # ml_dtypes makes NaN a zero.
        expected[x.dtype.name] = arguments[-1].astype(dtype)

    def casts(codes, *sources):
        return {"widened": codes.astype(np.float32)} | {
            str(x.dtype): x.astype(fmt) for x in sources
        }

    check(casts, arguments, expected)


@pytest.mark.parametrize("name", GFLOAT_FORMATS)
def test_codes_limits_and_rounding_equal_gfloat(name):
    """The interpreter is enough here: the compiler meets these inputs in `test_casts`."""
    fmt, theirs = as_format(name), GFLOAT_FORMATS[name]
    assert_same_bits(all_codes(fmt), gfloat.decode_ndarray(theirs, np.arange(2**fmt.bits)))
    for limit in ("bits", "eps", "max", "min", "smallest_normal", "smallest_subnormal"):
        assert getattr(nc.finfo(fmt), limit) == getattr(theirs, limit), limit

    x = boundaries(fmt, np.float64)
    x = x[(fmt.signed | ~(x < 0)) & (fmt.has_nan | ~np.isnan(x))]
    for mode, their_mode in GFLOAT_MODES.items():
        for saturate in (False, True):
            with np.errstate(all="ignore"):
                clamps = saturate or fmt.specials.endswith("finite")
                expected = gfloat.round_ndarray(theirs, x, their_mode, clamps)
            ours = nc.cast(nc.asarray(x, device="reference"), fmt, rounding=mode, saturate=saturate)
            assert_same_bits(ours, expected, f"{mode} {saturate=}")
            assert_same_bits(oracle.round_array(x, fmt, mode, saturate), expected, "the oracle")


@pytest.mark.parametrize("name", ["tf32", "e5m4", "e8m15", "e8m23", "e9m52", "e11m40", "e11m51"])
def test_ieee_style_formats_round_as_in_mpfr(name):
    fmt = as_format(name)
    x, expected = boundaries(fmt, np.float64), {}
    for mode, their_mode in MPFR_MODES.items():
        context = mpfr_context(fmt, their_mode)
        expected[mode] = [float(context.mul(gmpy2.mpfr(value), 1)) for value in x.tolist()]
    check(lambda x: {mode: nc.cast(x, fmt, rounding=mode) for mode in expected}, [x], expected)
