import re

import pytest

from narrowcast.cli import main
from narrowcast.formats import as_format
from narrowcast.formats.blocks import BLOCK_FORMATS


@pytest.fixture
def formats(capsys):
    """Runs the command, and gives its exit status, its lines with single spaces, and its errors."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["formats", *arguments])
        output, errors = capsys.readouterr()
        return stop.value.code, [" ".join(line.split()) for line in output.splitlines()], errors

    return run


def test_every_listed_name_can_be_described(formats):
    status, lines, _ = formats()
    assert status == 0
    assert "e4m3fn 8 e4m3 448 0.0156 0.00195 NaN -0" in lines
    names = [line.split()[0] for line in lines if re.match(r"\w+ [\d.]+ ", line)]
    assert len({as_format(name) for name in names if name not in BLOCK_FORMATS}) == 17
    assert set(names) >= set(BLOCK_FORMATS)
    for name in [*names, "e5m4", "binary8p1se", "e11m40"]:
        assert formats(name)[0] == formats(name, "0", "-1.3", "nan", "1e999", "1e-999")[0] == 0


def test_layout_and_special_values(formats):
    _, lines, _ = formats("E4M3FNUZ")
    assert lines[0] == "float8_e4m3fnuz: 8 bits (1 sign, 4 exponent, 3 mantissa), bias 8"
    assert {"largest 240 0x7f 0 1111 111", "NaN nan 0x80 1 0000 000", "it has no Inf, no -0"} < set(
        lines
    )


def test_values(formats):
    _, lines, _ = formats("e4m3fn", "-1.5", "0.1", "464", "465", "-1e-9", "-inf")
    assert lines[2:] == [
        "-1.5 -1.5 0xbc 1 0111 100 exact",
        "0.1 0.1015625 0x1d 0 0011 101 +0.00156 0.0156",
        "464 448 0x7e 0 1111 110 -16 0.0345",
        "465 nan 0x7f 0 1111 111 overflow",
        "-1e-9 -0 0x80 1 0000 000 underflow",
        "-inf nan 0x7f 0 1111 111 overflow",
    ]
    assert formats("f16", "1025.49999999999999999")[1][2].split()[1] == "1025"


def test_values_share_a_block(formats):
    _, lines, _ = formats("mxfp4", "24", "-5", "0.5")
    assert lines[2:] == [
        "24 24 4 0 11 1 exact",
        "-5 -4 4 1 01 0 +1 0.2",
        "0.5 0 4 0 00 0 underflow",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["e4m3"], "ambiguous"), (["[red]x"], "'[red]x'"), (["bf16", "\x1b[2J"], "decimal number")],
)
def test_bad_input(formats, arguments, message):
    status, lines, errors = formats(*arguments)
    assert (status, lines) == (2, [])
    assert message in errors and "\x1b" not in errors


def test_control_characters_around_a_number_are_escaped(formats):
    assert formats("bf16", "\x1c1\r")[1][2].startswith(r"\x1c1\r 1 ")
