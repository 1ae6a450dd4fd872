"""`narrowcast compile`, and a model's `lower`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from c_programs import call_from_c, can_run
from onnx_models import MINILM, model_of, node
from paths import ROOT

import narrowcast as nc
from narrowcast.cli import main

TABLE = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)
SAMPLE = {"int": np.array([1, 9, 3]), "*/scale": np.array(0.7, np.float32)}
SENTENCES = ROOT / "examples" / "sentences.json"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [
        node("Gather", "table int", "rows", name="*/\n#error \x1b[31m"),
        node("Mul", "rows */scale", "scaled"),
        node("MatMul", "scaled square", "y"),
    ]
    inputs = {"int": ("int64", ["length"]), "*/scale": ("float32", [])}
    model = model_of(nodes, inputs, weights={"table": TABLE, "square": TABLE[:4]})
    onnx.save(model, "my-model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    np.savez("in.npz", **SAMPLE)


@pytest.fixture
def command(capsys):
    def call(line):
        with pytest.raises(SystemExit) as exit_:
            main(["compile", *line.split()])
        return exit_.value.code, *capsys.readouterr()

    return call


class Written:
    """The files of an export, in place of a `Lowered`."""

    def __init__(self, stem):
        self.header, self.object = Path(f"{stem}.h").read_text(), Path(f"{stem}.o").read_bytes()

    def named(self, name):
        assert f"int {name}(" in self.header
        return self


@pytest.mark.parametrize(
    ("target", "flags", "options"),
    [
        ("x86-64", "--format bf16", {"fmt": "bf16"}),
        ("aarch64", "--format f16 --keep Mul", {"fmt": "f16", "keep": "Mul"}),
        ("ppc64le", "--format e5m4 --accumulate f16", {"fmt": "e5m4", "accumulate": "f16"}),
        ("riscv64", "--format bf16 --operands mxfp4", {"fmt": "bf16", "operands": "mxfp4"}),
    ],
)
def test_a_c_program_gets_the_bits_of_the_model(command, tmp_path, target, flags, options):
    line = f"my-model.onnx --inputs in.npz --target {target} --emit object --math-mode pedantic"
    assert command(f"{line} {flags} --name f0 -o m.o") == (0, "wrote m.o and m.h\n", "")
    with nc.math_mode("pedantic"):
        expected = nc.narrow(nc.onnx.load("my-model.onnx", device="reference"), **options)(SAMPLE)
    call = (Written("m"), list(SAMPLE.values()), [expected["y"]])
    [(status, [result])] = call_from_c(target, tmp_path, [call])
    assert status == 0
    assert_same_bits(result, expected["y"])


def test_the_defaults_follow_the_model(command):
    for _ in range(2):  # An earlier export's header may be replaced.
        status, output, errors = command("my-model.onnx --emit object")
        assert (status, output) == (0, "wrote my-model.o and my-model.h\n")
    assert errors == "compiling for int[1]; choose shapes with --inputs\n"
    assert "int nc_my_model(\n    const int64_t *in_int," in Path("my-model.h").read_text()


@pytest.mark.parametrize(
    ("emit", "target", "expected"),
    [
        ("graph", "host", "bfloat16[3, 4]"),
        ("llvm", "riscv64", "define signext i32 @nc_my_model(ptr"),
        ("asm", "x86-64-v3", "%ymm"),
        ("llvm", "gfx942", "amdgpu_kernel"),
        ("asm", "sm_90", ".target sm_90"),
        ("stablehlo", "host", "tensor<3x4xbf16>"),
    ],
)
def test_text_goes_to_standard_output_or_a_file(command, emit, target, expected):
    line = f"my-model.onnx --inputs in.npz --format bf16 --target {target} --emit {emit}"
    status, output, _ = command(line)
    assert status == 0 and expected in output and "\x1b" not in output
    assert command(f"{line} -o out.txt")[:2] == (0, "wrote out.txt\n")
    assert Path("out.txt").read_text().strip() == output.strip()


@pytest.mark.parametrize(
    ("target", "magic"), [("spirv", b"\x03\x02\x23\x07"), ("gfx950", b"\x7fELF"), ("sm_80", b"//")]
)
def test_a_gpu_s_object_has_no_header(command, target, magic):
    line = f"my-model.onnx --inputs in.npz --target {target} --emit object -o kernels"
    assert command(line)[:2] == (0, "wrote kernels\n")
    assert Path("kernels").read_bytes().startswith(magic) and not list(Path().glob("*.h"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target z80", "x86-64-v3, x86-64-v4, aarch64"),
        ("--name while", "do not reserve; got 'while'"),
        ("--saturate", "need --format"),
        ("-o my-model.onnx", "my-model.onnx is an input"),
        ("-o in.npz", "in.npz is an input"),
        ("-o w", "w is an input"),
        ("-o m.h", "m.h is for its header"),
        ("-o mine.o", "cannot replace mine.h, which narrowcast did not make"),
        ("-o nowhere/m.o", "an existing folder"),
        ("-o .", "an existing folder"),
    ],
)
def test_a_mistake_changes_no_file(command, flags, message):
    Path("mine.h").write_text("int mine(void);\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, errors = command(f"my-model.onnx --inputs in.npz --emit object {flags}")
    assert status == 2 and message in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_failure_leaves_the_earlier_object_with_its_own_header(command, monkeypatch):
    command("my-model.onnx --emit object -o m.o")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    write = Path.write_bytes

    def fills_the_disk(path, contents):
        if path.suffix == ".h":
            raise OSError(28, "No space left on device")
        return write(path, contents)

    monkeypatch.setattr(Path, "write_bytes", fills_the_disk)
    status, _, errors = command("my-model.onnx --inputs in.npz --emit object -o m.o")
    assert (status, errors) == (2, "error: cannot write m.h: No space left on device\n")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_shape_that_depends_on_values_is_refused():
    model = nc.onnx.load(model_of([node("NonZero", "x", "y")], {"x": ("float32", [4])}))
    with pytest.raises(nc.Error, match=r"NonZero.*one program for all values of its inputs"):
        model.lower({"x": TABLE[0]})


def test_inner_values_can_be_the_outputs():
    header = nc.onnx.load("my-model.onnx").lower(SAMPLE, ["rows", "y"]).header
    assert header.index("float *out_rows,") < header.index("float *out_y,")


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(
            "x86-64-v3", marks=pytest.mark.skipif(not can_run("x86-64-v3"), reason="AVX2")
        ),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("aarch64+bf16", "ppc64le", "riscv64")),
    ],
)
def test_minilm(target, tmp_path):
    model = nc.narrow(nc.onnx.load(MINILM), "bf16")
    rows = json.loads(SENTENCES.read_text())
    feeds = {name: np.array(rows[name])[:1, :9] for name in model.inputs}
    with nc.math_mode("pedantic"):
        lowered, (expected,) = model.lower(feeds, target=target), model(feeds).values()
    call = (lowered, list(feeds.values()), [expected])
    [(status, [result])] = call_from_c(target, tmp_path, [call])
    assert status == 0
    assert_same_bits(result, expected)
    assert (tmp_path / "f0.o").stat().st_size < 46e6  # It has 22.6 million parameters.
