"""Formats as values: names, identity, limits, and the errors that say what to write instead."""

import copy
import itertools
import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import oracle
import pytest
from formats.samples import NARROW_DTYPES, UNUSUAL, each_format

import narrowcast as nc
from narrowcast import Format
from narrowcast.formats import as_format

DTYPES = [*NARROW_DTYPES, np.dtype(np.float32), np.dtype(np.float64)]


@pytest.mark.parametrize(
    ("name", "fmt"),
    [
        ("bf16", Format(8, 7)),
        ("f16", Format(5, 10)),
        ("fp16", Format(5, 10)),
        ("tf32", Format(8, 10)),
        ("f32", Format(8, 23)),
        ("f64", Format(11, 52)),
        ("e5m4", Format(5, 4, bias=15)),
        ("e11m40", Format(11, 40)),
        ("e4m3fn", Format(4, 3, bias=7, specials="fn")),
        ("e5m2fnuz", Format(5, 2, bias=16, specials="fnuz")),
        ("e2m1fn", Format(2, 1, bias=1, specials="finite")),
        ("e5m3fnu", Format(5, 3, bias=15, signed=False, specials="fn")),
        ("e8m0fnu", Format(8, 0, bias=127, signed=False, specials="fn", zero=False)),
        ("binary8p4se", Format(4, 3, bias=8, specials="p3109_extended")),
        ("binary8p4uf", Format(5, 3, bias=16, signed=False, specials="p3109_finite")),
    ],
)
def test_names_work_in_any_letter_case(name, fmt):
    assert as_format(name) == as_format(name.upper()) == fmt
    assert hash(as_format(name)) == hash(fmt)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_format_stands_in_for_its_dtype(dtype):
    fmt = nc.asarray(np.ones(1, dtype)).dtype
    assert isinstance(fmt, Format)
    assert as_format(dtype.name) == as_format(dtype.type) == fmt
    assert fmt == dtype and dtype == fmt and fmt == dtype.type
    assert {dtype: "found"}[fmt] == {fmt: "found"}[dtype] == "found"
    assert np.zeros(2, fmt).dtype == dtype
    assert [other for other in DTYPES if fmt == other or other == fmt] == [dtype]


def test_a_format_with_no_dtype_equals_none_of_them():
    fmt = Format(5, 4)
    assert fmt.dtype is None
    assert not any(fmt == other or other == fmt for other in [*DTYPES, np.dtype(int), None])


def test_every_field_tells_formats_apart():
    changes = [{}, {"bias": 14}, {"signed": False}, {"specials": "fn"}, {"subnormals": False}]
    formats = [Format(5, 4, **change) for change in changes] + [Format(4, 4), Format(5, 3)]
    formats += [Format(5, 0, signed=False, specials="fn", zero=zero) for zero in (False, True)]
    assert not any(a == b for a, b in itertools.combinations(formats, 2))


def test_formats_are_immutable():
    with pytest.raises(AttributeError):
        Format(5, 4).bias = 3


@each_format(UNUSUAL, random_count=20)
def test_a_format_comes_back_from_its_text_a_pickle_and_a_copy(fmt):
    read = eval(repr(fmt)) if repr(fmt).startswith("Format") else as_format(repr(fmt))
    for other in (read, pickle.loads(pickle.dumps(fmt)), copy.deepcopy(fmt)):
        assert other == fmt and hash(other) == hash(fmt)


def test_a_pickled_format_hashes_as_those_of_the_process_that_loads_it():
    script = (
        "import pickle, sys, narrowcast as nc;"
        "assert pickle.load(sys.stdin.buffer) == {nc.Format(5, 4), nc.Format(8, 7)}"
    )
    subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps({Format(5, 4), Format(8, 7)}),
        env=os.environ | {"PYTHONHASHSEED": "1"},
        check=True,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_finfo_equals_that_of_ml_dtypes(dtype):
    names = ["bits", "nexp", "nmant", "eps", "max", "min", "smallest_normal", "smallest_subnormal"]
    ours, theirs = nc.finfo(dtype), ml_dtypes.finfo(dtype)
    assert [getattr(ours, name) for name in names] == [float(getattr(theirs, x)) for x in names]


def small_formats():
    """Every possible format of a few sizes and biases, with the set of its values."""
    specials = ["ieee", "fn", "fnuz", "finite", "p3109_extended", "p3109_finite"]
    switches = dict.fromkeys(["signed", "subnormals", "zero"], (True, False))
    options = {"bias": (1, 3), "specials": specials, **switches}
    for exponent_bits, mantissa_bits, *chosen in itertools.product(
        (2, 3), (0, 1, 2), *options.values()
    ):
        try:
            fmt = Format(exponent_bits, mantissa_bits, **dict(zip(options, chosen, strict=True)))
        except nc.Error:
            continue
        yield fmt, set(map(float.hex, oracle.values(fmt)))


def test_finfo_describes_the_values():
    for fmt, texts in small_formats():
        limits, values = nc.finfo(fmt), oracle.values(fmt)
        finite = values[np.isfinite(values)]
        assert (limits.min, limits.max) == (finite.min(), finite.max()), fmt
        assert limits.smallest_subnormal == finite[finite > 0].min(), fmt
        specials = (limits.has_inf, limits.has_nan, limits.has_negative_zero)
        assert specials == tuple(text in texts for text in ("inf", "nan", "-0x0.0p+0")), fmt


def test_a_format_holds_another_exactly_when_it_has_all_its_values():
    for (a, a_values), (b, b_values) in itertools.product(small_formats(), repeat=2):
        assert a.holds(b) == (a_values >= b_values), (a, b)


@pytest.mark.parametrize(
    ("name", "storage"),
    [("e2m1fn", "u1"), ("e5m3fnu", "u1"), ("e5m4", "u2"), ("tf32", "u4"), ("e8m24", "u8")],
)
def test_codes_use_the_smallest_storage(name, storage):
    assert np.asarray(nc.asarray([1.0], name).to_bits()).dtype == storage


@pytest.mark.parametrize(
    ("sizes", "options", "advice"),
    [
        ((12, 3), {}, "from 1 to 11"),
        ((0, 3), {}, "from 1 to 11"),
        ((5, 53), {}, "from 0 to 52"),
        ((5, 2.0), {}, "must be an integer"),
        ((5, True), {}, "must be an integer"),
        ((5, 2), {"specials": "nan"}, "one of ieee, fn, fnuz"),
        ((5, 0), {}, 'specials="fn"'),
        ((1, 3), {}, "add an exponent bit"),
        ((5, 2), {"specials": "fnuz", "signed": False}, 'specials="fn"'),
        ((5, 2), {"zero": False}, "mantissa_bits=0 and signed=False"),
        ((11, 3), {"specials": "fn"}, "a bias of 1024"),
        ((11, 52), {"bias": 1030}, "a bias of 1023"),
    ],
)
def test_an_impossible_format_says_what_to_write(sizes, options, advice):
    with pytest.raises(ValueError, match=advice) as error:
        Format(*sizes, **options)
    assert isinstance(error.value, nc.Error)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("e4m3", "ambiguous.*e4m3fn.*e4m3fnuz.*float8_e4m3"),
        ("E3M2", "ambiguous.*e3m2fn"),
        ("e2m3", "ambiguous.*e2m3fn"),
        ("e2m1", "ambiguous.*e2m1fn"),
        ("e8m0", "ambiguous.*e8m0fnu"),
        ("fp8", "ambiguous.*e4m3fn, e5m2"),
        ("bfloat", "unknown format.*bf16"),
        ("complexity", "unknown format.*bf16"),
        ("binary8p9se", "precision from 1 to 7"),
        ("binary16p3se", "precision from 5 to 15"),
    ],
)
def test_a_bad_name_lists_the_choices(name, advice):
    with pytest.raises(ValueError, match=advice) as error:
        nc.asarray([1.0], name)
    assert isinstance(error.value, nc.Error)


@pytest.mark.parametrize("like", [np.complex64, np.floating, np.dtypes.StringDType(), dict, 16])
def test_what_is_not_a_real_type_is_refused(like):
    for use in (nc.finfo, lambda like: nc.asarray([1.0], like)):
        with pytest.raises(TypeError, match="expected") as error:
            use(like)
        assert isinstance(error.value, nc.Error)
