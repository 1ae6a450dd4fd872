"""With its instructions as the manual describes them, each card gives the interpreter's bits."""

import re

import pytest
from backends.gpu.kernels.simulator import simulate
from instruction_programs import arithmetic, assert_all_same, conversions, interpreted

# Each differs from the one before it in the instructions for that format.
each_card = pytest.mark.parametrize(
    ("fmt", "target"),
    [
        ("f16", "sm_75"),
        *(("bf16", card) for card in ("sm_75", "sm_80", "sm_90")),
        *((fmt, "sm_89") for fmt in ("e4m3fn", "e5m2")),
    ],
)


@each_card
def test_conversions(fmt, target):
    program = conversions(fmt, 50_000)
    assert_all_same(simulate(*program, target=target), interpreted(*program))


@each_card
def test_arithmetic(fmt, target):
    program = arithmetic(fmt)
    assert_all_same(simulate(*program, target=target), interpreted(*program))


def exchange_the_pair(text):
    return re.sub(r"(x2\.rn\()(float %\w+), (float %\w+)", r"\1\3, \2", text)


def test_the_models_know_which_operand_goes_to_which_byte():
    program = conversions("e4m3fn", 0)
    results = simulate(*program, target="sm_89", mutate=exchange_the_pair)
    with pytest.raises(AssertionError, match="differ"):
        assert_all_same(results, interpreted(*program))
