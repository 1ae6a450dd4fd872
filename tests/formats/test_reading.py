import decimal
import math
import time
from fractions import Fraction

import oracle
import pytest
from bits import assert_same_bits
from formats.samples import COMMON, UNUSUAL, each_format, edge_codes

import narrowcast as nc


def written_out(number):
    """A fraction whose denominator divides 10**1500, with all its digits."""
    return f"{number * 10**1500}e-1500"


@each_format([*COMMON, *UNUSUAL], random_count=10, slow_count=80)
def test_both_sides_of_every_tie(fmt):
    numbers = []
    for code in edge_codes(fmt, 20)[::3]:
        field, fraction = divmod(code, 2**fmt.mantissa_bits)
        steps = fraction + 2**fmt.mantissa_bits * (field > 0 or not fmt.zero)
        step = Fraction(2) ** (max(field, fmt.zero) - fmt.bias - fmt.mantissa_bits)
        tie, nudge = (steps + Fraction(1, 2)) * step, Fraction(1, 10**1500)
        numbers += [tie, tie - nudge, tie + nudge, -tie, -tie - nudge]
    expected = [oracle.round_exact(number, fmt) for number in numbers]
    assert_same_bits(nc.asarray(list(map(written_out, numbers)), fmt, device="reference"), expected)


@pytest.mark.parametrize("text", ["1025.49995", "1025.49999999999999999"])
def test_text_is_not_rounded_twice(text):
    assert nc.asarray(text, "f16").item() == 1025
    assert nc.asarray(decimal.Decimal(text), "f16").item() == 1025
    assert nc.asarray(Fraction(text), "f16").item() == 1025
    assert nc.jit(lambda x: x + nc.asarray(text, "f16"))(nc.asarray(0, "f16")).item() == 1025


@pytest.mark.parametrize(
    "text",
    [
        *["-0", "0e999999999999999999999", "+.5", "5.", " 1_000.2_5\n", "1E3", "-Infinity", "NaN"],
        *["1e400", "-1e99999999999999999999999", "-1e-99999999999999999999999", "1e-400"],
        *["2.4703282292062327e-324", "2.4703282292062328e-324", "1.797693134862315808e308"],
    ],
)
def test_float64_reads_as_python_does(text):
    assert_same_bits(nc.asarray(text), float(text))


def test_very_long_text_is_exact_and_quick():
    zeros = "0" * 2_000_000
    texts = [f"1024.5{zeros}1", f"1024.5{zeros}", f"1{zeros}e-2000000", f"0.{zeros}3e2000001"]
    start = time.process_time()
    values = [nc.asarray(text, "f16").item() for text in [*texts, "9" * 2_000_000, f"1e1{zeros}"]]
    assert time.process_time() - start < 5  # Quadratic arithmetic would take minutes.
    assert values == [1025, 1024, 1, 3, math.inf, math.inf]


def test_the_callers_decimal_context_does_not_matter():
    with decimal.localcontext(prec=2, traps=[decimal.Inexact]):
        assert nc.asarray("1025.49", "f16").item() == 1025
        with pytest.raises(nc.Error):
            nc.asarray("one")


@pytest.mark.parametrize("text", ["", "1.2.3", "1e", "0x10", "1/2", "1 2", "_1", "2j", "x" * 200])
def test_what_is_not_a_number_is_refused_briefly(text):
    with pytest.raises(ValueError, match="expected a decimal number") as refusal:
        nc.asarray(text, "bf16")
    assert len(str(refusal.value)) < 120
