"""`save` and `load`: every type, other libraries' files, and files that are wrong."""

import json
import os
import resource
import signal
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tools
from bits import all_codes, assert_same_bits
from huggingface_hub import hf_hub_download
from paths import ROOT
from safetensors import numpy as peer

import narrowcast as nc
from narrowcast.formats.blocks import BLOCK_FORMATS
from narrowcast.formats.format import FORMAT_OF_DTYPE

FIXTURE = ROOT / "tests" / "stored" / "version1.safetensors"
FORMATS = [
    *FORMAT_OF_DTYPE.values(),
    nc.Format(5, 4),
    nc.Format(8, 10),
    nc.Format(10, 40),
    nc.Format(5, 10, subnormals=False),
    nc.Format(3, 2, bias=-4, signed=False, specials="p3109_finite"),
]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)]
SHAPES = [(), (0,), (3, 0), (0, 3), (5,), (2, 6), (2, 3)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "arrays.safetensors"


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.to_bits().tobytes() == expected.to_bits().tobytes()


def header_and_data(path):
    contents = path.read_bytes()
    (length,) = struct.unpack_from("<Q", contents)
    return json.loads(contents[8 : 8 + length]), contents[8 + length :]


def write(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_format_comes_back(path, fmt):
    generator = np.random.default_rng(0)
    arrays = {
        str(shape): nc.from_bits(generator.integers(2**fmt.bits, size=shape, dtype=np.uint64), fmt)
        for shape in SHAPES
    }
    arrays["all"] = all_codes(fmt) if fmt.bits <= 16 else arrays["()"]
    arrays["strided"] = nc.from_bits(arrays["(2, 6)"].to_bits().T[::-2], fmt)
    nc.save(path, arrays)
    loaded = nc.load(path)
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        assert_identical(loaded[name], array)


@pytest.mark.parametrize("name", INTEGERS)
def test_every_integer_type_comes_back(path, name):
    limits = ml_dtypes.iinfo(np.dtype(name))
    values = [int(limits.min), 0, 1, int(limits.max)]
    nc.save(path, {"x": nc.asarray(values, name), "one": nc.asarray(values[0], name)})
    loaded = nc.load(path)
    assert (loaded["x"].dtype, loaded["x"].tolist()) == (np.dtype(name), values)
    assert loaded["one"].tolist() == values[0]
    assert peer.load_file(path)["x"].tolist() == values


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_block_arrays_come_back(path, name):
    values = np.random.default_rng(0).normal(size=(33, 3)).astype(np.float32)
    blocks = nc.quantize(values, name, axis=0)
    nc.save(path, {"w": blocks})
    (loaded,) = nc.load(path).values()
    assert (loaded.format, loaded.axis) == (blocks.format, 0)
    assert_identical(loaded.elements, blocks.elements)
    assert_identical(loaded.dequantize(), blocks.dequantize())


def test_what_asarray_takes_is_saved(path):
    nc.save(path, {"big": np.array([[1, 2], [3, 4]], ">f4").T, "flags": [True], "étape": 7})
    loaded = {name: x.tolist() for name, x in nc.load(path).items()}
    assert loaded == {"big": [[1, 3], [2, 4]], "flags": [True], "étape": 7}
    nc.save(path, {})
    assert nc.load(path) == {}


def test_a_file_of_version_1_opens():
    """The fixture is never written again: users have files like it."""
    arrays = nc.load(FIXTURE)
    blocks = {name: arrays.pop(name) for name in ("mxfp4", "nvfp4")}
    assert [(name, str(x.dtype), x.tolist()) for name, x in arrays.items()] == [
        ("weights", "bfloat16", [[1.0, -2.5], [0.15625, float("inf")]]),
        ("fp8", "float8_e4m3fn", [448.0, -0.5]),
        ("fp6", "float6_e3m2fn", [28.0, -0.0625]),
        ("fp4 pairs", "float4_e2m1fn", [0.5, -6.0]),
        ("fp4 odd", "float4_e2m1fn", [0.5, -6.0, 3.0]),
        ("custom", "Format(5, 4, bias=10, specials='fnuz')", [1.0625, -3.0]),
        ("small", "int4", [-8, 7]),
        ("step", "int64", 1000),
    ]
    assert {name: (str(x.format), x.dequantize().tolist()) for name, x in blocks.items()} == {
        "mxfp4": ("mxfp4", [[96.0, -8.0]]),
        "nvfp4": ("nvfp4", [[2688.0], [-224.0]]),
    }


def test_saving_again_gives_the_same_bytes(path):
    nc.save(path, nc.load(FIXTURE))
    assert path.read_bytes() == FIXTURE.read_bytes()


def test_pytorch_reads_our_files_and_we_read_its(path):
    torch = tools.module("torch")
    from safetensors.torch import load_file, save_file

    names = ["bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]
    arrays = {name: all_codes(name) for name in [*names, "float8_e5m2fnuz", "float8_e8m0fnu"]}
    nc.save(path, arrays | {"fp4": nc.asarray([[0.5, -6, 1, 0]], "e2m1fn")})
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    for name, array in arrays.items():
        assert tensors[name].dtype == getattr(torch, name)
        assert_same_bits(tensors[name].double().numpy(), array)
    assert tensors["fp4"].dtype == torch.float4_e2m1fn_x2
    assert tensors["fp4"].view(torch.uint8).tolist() == [[0xF1, 0x02]]

    save_file(tensors, path, {"format": "pt"})
    loaded = nc.load(path)
    assert loaded["fp4"].tolist() == [[0.5, -6, 1, 0]]
    for name, array in arrays.items():
        assert_identical(loaded[name], array)


def test_a_real_checkpoint():
    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    loaded, expected = nc.load(path), peer.load_file(path)
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        assert_identical(loaded[name], nc.asarray(array))


def test_loaded_arrays_outlive_their_file(path):
    nc.save(path, {"x": np.ones(5000)})
    x = nc.load(path)["x"]
    path.write_bytes(b"")
    x[0] = 2
    assert np.asarray(x).sum() == 5001


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda note: note.update(version=2, types=None), "version 2 .* Upgrade narrowcast"),
        (lambda note: note.update(version="1"), "the int 'version'"),
        (lambda note: note.update(version=0), "version of 1 or more"),
        (lambda note: note["order"].append("lost"), "describes 'lost'"),
        (lambda note: note["order"].append([]), "an order of names"),
        (lambda note: note["types"].update(lost="int4"), "describes 'lost'"),
        (lambda note: note["types"].update(small="int2"), "hold -2 to 1; got -8 to 7"),
        (lambda note: note["types"].update(small="uint4"), "stored as uint8; got int8"),
        (lambda note: note["types"].update(small="int8"), "'exponent_bits'"),
        (lambda note: note["types"].update(weights=note["types"]["custom"]), "got bfloat16"),
        (lambda note: note["types"]["custom"].update(mantissa_bits=3), "hold 0 to 511"),
        (lambda note: note["types"]["custom"].update(exponent_bits=99), "from 1 to 11"),
        (lambda note: note["types"]["custom"].update(signed="no"), "the bool 'signed'"),
        (lambda note: note["blocks"]["mxfp4"].update(format="mxfp3"), "a block format"),
        (lambda note: note["blocks"]["mxfp4"].update(format="mxint8"), "to be int8"),
        (lambda note: note["blocks"]["mxfp4"].update(format="nvfp4"), "mxfp4.tensor_scale"),
        (lambda note: note["blocks"]["mxfp4"].update(axis=0), r"scales .*\[1, 2\]; got"),
        (lambda note: note["blocks"]["mxfp4"].update(axis=2), "the axis 2"),
    ],
)
def test_metadata_that_lies(path, change, message):
    header, data = header_and_data(FIXTURE)
    note = json.loads(header["__metadata__"]["narrowcast"])
    change(note)
    write(path, header | {"__metadata__": {"narrowcast": json.dumps(note)}}, data)
    with pytest.raises(nc.Error, match=f"cannot read .*arrays.safetensors: .*{message}"):
        nc.load(path)


def test_a_file_of_any_other_length_is_refused(path):
    contents = FIXTURE.read_bytes()
    for length in [*range(0, len(contents), 7), len(contents) - 1, len(contents) + 1]:
        path.write_bytes((contents + b"\0")[:length])
        with pytest.raises(nc.Error, match="cannot read"):
            nc.load(path)


@pytest.mark.parametrize(
    ("dtype", "shape", "size", "message"),
    [
        ("C64", [1], 8, "got C64"),
        ("F6_E2M3", [4], 3, "got F6_E2M3"),
        ("F32", [2**40], 4, "header"),
        ("F32", [2**40, 2**40, 0], 0, "cannot read"),
        ("F32", [0, 2**62, 2**62], 0, "cannot read"),
        ("F32", [1] * 100, 4, "dimension"),
    ],
)
def test_tensors_that_cannot_be_arrays(path, dtype, shape, size, message):
    write(path, {"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}, bytes(size))
    with pytest.raises(nc.Error, match=message):
        nc.load(path)


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in (".", "pipe", "absent/x"):
        with pytest.raises(nc.Error, match="cannot read"):
            nc.load(tmp_path / name)
        with pytest.raises(nc.Error, match="cannot write"):
            nc.save(tmp_path / name, {})
    with pytest.raises(FileNotFoundError):
        nc.load(tmp_path / "absent")
    with pytest.raises(nc.Error, match="a path first; got dict"):
        nc.save({"x": 1}, tmp_path / "x")


def test_what_cannot_be_saved_leaves_the_old_file(path):
    nc.save(path, {"old": 1})
    blocks = nc.quantize(np.ones((33, 3), np.float32), "mxfp4", axis=0)
    for arrays, message in [
        (np.ones(3), "a dict of arrays"),
        ({1: 1}, "name"),
        ({"__metadata__": 1}, "name"),
        ({"\ud800": 1}, "name"),
        ({"layer": {"w": 1}}, "cannot save 'layer'"),
        ({"z": np.ones(2, complex)}, "cannot save 'z'.*complex"),
        ({"w": blocks, "w.scales": 1}, "'w.scales' to be free"),
    ]:
        with pytest.raises(nc.Error, match=message):
            nc.save(path, arrays)
    with pytest.raises(nc.Error, match="outside jit"):
        nc.jit(lambda x: nc.save(path, {"x": x}))(1.0)
    assert list(nc.load(path)) == ["old"]


def test_a_write_that_runs_out_of_room_leaves_the_old_file(path):
    nc.save(path, {"old": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(nc.Error, match=r"cannot write .*too large"):
            nc.save(path, {"new": np.ones(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(path.parent.iterdir()), list(nc.load(path))) == ([path], ["old"])


def test_an_interrupted_write_leaves_the_old_file(path, monkeypatch):
    nc.save(path, {"old": 1})
    monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        nc.save(path, {"new": 2})
    assert (list(path.parent.iterdir()), list(nc.load(path))) == ([path], ["old"])


def test_modes_and_links_are_kept(path):
    usual, link = path.with_name("usual"), path.with_name("link")
    usual.touch()
    link.symlink_to(path)
    nc.save(link, {"x": 1})
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    nc.save(link, {"y": 1})
    assert (path.stat().st_mode & 0o777, link.is_symlink()) == (0o640, True)
    assert list(nc.load(path)) == ["y"]


def test_importing_narrowcast_leaves_the_extras_alone():
    program = "import sys, narrowcast; print({'safetensors', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
