"""docs/api.md lists every public name, and nothing else, with its real signature."""

import ast
import inspect
import re

import numpy as np
import pytest
from compressible import samples, uneven
from manual import PAGES, first_columns
from onnx_models import model_of, node

import narrowcast as nc

ENTRIES = first_columns("api.md")

# Attributes without an underscore that only narrowcast's own modules use. A new one must go either
# here or on the page.
INTERNAL = {
    "BlockArray": "static_fields",
    "Format": "dtype_name inf_code magnitude_bits max_code nan_code quantum_exponent storage wide",
    "MatrixUnit": "card operand_format rule slice_length takes unsplit",
    "Jitted": "trace",
    "Model": "evaluated narrowed narrowings source stages",
    "ValueType": "admits count index",
    "Finding": "ids",
    "Operation": "id stays_in_range",
    "Conversion": "repair_text",
    "Compression": "by_format",
    "StoredWeight": "block",
}


@pytest.fixture(scope="module")
def instances():
    """One object of each type that the public functions return, by the heading that it has."""
    proto = model_of([node("Mul", "x x", "s"), node("Sqrt", "s", "y")], {"x": ("float32", [2])})
    model, feeds = nc.onnx.load(proto), {"x": np.float32([1, 888])}
    conversion = nc.convert(model, feeds, "f16")
    report, blocks = conversion.diagnosis, nc.quantize(np.ones(32), "mxfp4")
    compression = nc.compress(nc.onnx.load(uneven()), samples(2), weights="int8:64")
    objects = [
        *(compression, compression.weights["loud"], compression.curve[0]),
        *(nc.asarray(1.0), blocks, blocks.format, nc.Format(5, 4), nc.finfo("bf16")),
        *(nc.MatrixUnit("h100"), nc.jit(np.sum), model, model.inputs["x"], model.lower(feeds)),
        *(report, report.findings[0], report.operations[0], report.agreement["y"]),
        *(nc.sweep(model, feeds, ["f16"])["f16"], conversion, conversion.kept["s"]),
        *(nc.onnx.Backend(), nc.onnx.Backend.prepare(proto), nc.custom_vjp(np.sum)),
    ]
    return {type(each).__name__: each for each in objects}


def name_of(entry):
    return entry.partition("(")[0]


def signature_of(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def assert_signature(entry, value):
    def parsed(parameters):  # So that quotes and the spelling of numbers do not matter.
        return ast.unparse(ast.parse(f"def f{parameters}: ..."))

    if "(" in entry:
        assert parsed(entry.removeprefix(name_of(entry))) == parsed(signature_of(value)), entry
    else:
        assert not inspect.ismethod(value), f"{entry} lacks its signature"


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_functions_and_classes():
    exported = {f"nc.{name}": getattr(nc, name) for name in nc.__all__}
    exported |= {f"nc.onnx.{name}": getattr(nc.onnx, name) for name in nc.onnx.__all__}
    entries = [x for listed in ENTRIES.values() for x in listed if x.startswith("nc.")]
    assert sorted(map(name_of, entries)) == sorted(exported)
    for entry in entries:
        assert "(" in entry or not inspect.isfunction(exported[entry]), entry
        assert_signature(entry, exported[name_of(entry)])


def test_attributes_and_methods(instances):
    headings = re.findall(r"(?m)^### `(\w+)`$", PAGES["api.md"].read_text(encoding="utf-8"))
    assert sorted(headings) == sorted(instances)
    inherited = {"Array": public(np.ndarray), "SweepReport": public(instances["Report"])}
    inherited["Compression"] = public(instances["Conversion"])
    for heading, instance in instances.items():
        listed = set(map(name_of, ENTRIES[heading]))
        expected = public(instance) - set(INTERNAL.get(heading, "").split())
        assert expected - inherited.get(heading, set()) - listed == set(), f"{heading} lacks these"
        assert listed <= expected | {"__call__"}, heading
        for entry in ENTRIES[heading]:
            assert_signature(entry, getattr(instance, name_of(entry)))


def test_errors():
    text = PAGES["api.md"].read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| `(?:nc\.)?(\w+Error)` \| ([^|]+) \|", text)
    listed = {name: re.findall(r"`(\w+)`", bases) for name, bases in rows}
    assert listed == {
        name: [base.__name__ for base in error.__bases__ if base is not nc.Error]
        for name, error in vars(nc.errors).items()
        if name.endswith("Error") and error is not nc.Error
    }
