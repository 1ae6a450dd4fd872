"""`--inputs`: files and folders as people save them, and those that must be refused."""

import io
import json
import os
import random
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import model_of, node
from paths import ROOT
from safetensors.numpy import save_file

import narrowcast as nc
from narrowcast.cli import input_files, main
from narrowcast.cli.samples import read_samples

PAIR = model_of(
    [node("Gather", "x ids", "y")], {"x": ("float32", ["rows", 2]), "ids": ("int64", ["count"])}
)
SINGLE = model_of([node("Neg", "x", "y")], {"x": ("float32", ["rows", 2])})
X, IDS = np.array([[0.5, -1], [2, 3], [4, 1e-3]], np.float32), np.array([2, 0])
SAMPLE = {"x": X.tolist(), "ids": IDS.tolist()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, contents=None, **arrays):
    """Save as the usual library would. For a .pb, a keyword gives the tensor a name."""
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, str | bytes):
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    elif path.suffix == ".npy":
        np.save(path, contents)
    elif path.suffix == ".npz":
        np.savez_compressed(path, *([] if contents is None else [contents]), **arrays)
    elif path.suffix == ".safetensors":
        save_file(arrays, path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(contents))
    else:
        ((key, array),) = (arrays or {"": contents}).items()
        onnx.save_tensor(numpy_helper.from_array(array, key), path)
    return name


def read(proto, *names):
    samples = read_samples(list(map(Path, names)), nc.onnx.load(proto))
    return [{name: x.tolist() for name, x in sample.items()} for sample in samples]


def npy_header(descr, shape):
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


def zipped(contents, method=zipfile.ZIP_DEFLATED, copies=1):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for number in range(copies):
            archive.writestr("x" if number else "x.npy", contents)
    return file.getvalue()


WAYS = {
    "npz": lambda: [put("a.npz", x=X, ids=IDS, text=np.array(["a"]), code=np.array([{}]))],
    "other types": lambda: [put("a.npz", x=X.astype("f8"), ids=IDS.astype("u1"))],
    "big-endian": lambda: [put("a.npz", x=X.astype(">f4"), ids=IDS.astype(">i4"))],
    "Fortran": lambda: [put("a.npz", x=np.asfortranarray(X.astype(">f8")), ids=IDS)],
    "safetensors": lambda: [put("a.safetensors", x=X, ids=IDS, extra=np.ones(3, np.complex64))],
    "json": lambda: [put("a.JSON", "\ufeff" + json.dumps(SAMPLE | {"ids": [2.0, 0], "a": None}))],
    "json lines": lambda: [put("a.jsonl", json.dumps(SAMPLE))],
    "quoted": lambda: [put("a.json", {"x": X.astype(str).tolist(), "ids": ["2", "0"]})],
    "a file for each": lambda: [put("ids.json", IDS.tolist()), put("x.npy", X)],
    "named tensors": lambda: [put("a.pb", ids=IDS), put("input_1.pb", x=X)],
    "numbered tensors": lambda: [put("input_1.pb", IDS), put("input_0.pb", X)],
}


@pytest.mark.parametrize("way", WAYS)
def test_one_sample_in_files_or_in_their_folder(way):
    names = WAYS[way]()
    assert read(PAIR, *names) == read(PAIR, ".") == [SAMPLE]


def test_the_layout_of_onnx_test_data(capsys):
    onnx.save(PAIR, "model.onnx")
    for number in (10, 2, 1):
        put(f"test_data_set_{number}/input_0.pb", X * number)
        put(f"test_data_set_{number}/input_1.pb", IDS)
        put(f"test_data_set_{number}/output_0.pb", x=X[IDS])
    assert [each["x"][1][0] for each in read(PAIR, ".")] == [2, 4, 20]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \n\n")])
def test_a_sample_on_each_line(start, end):
    samples = [SAMPLE | {"ids": [at]} for at in range(3)]
    lines = (json.dumps(x | {"text": "a\u2028b"}, ensure_ascii=False) + end for x in samples)
    assert read(PAIR, put("in/a.jsonl", start + "".join(lines))) == read(PAIR, "in") == samples


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ('{"x": [[1, 2]]}\n\n{"x": [[1,\n', "line 3 is not strict JSON.*: column 11"),
        ('{"x": [[1, 2]]}\n[[1, 2]]', "line 2: expected an object"),
        ('\n{"x": [[1, null]]}', "line 2: input 'x': expected numbers"),
        ('{"x": [[1, 2]]}'.encode("utf-16"), "expected JSON Lines in UTF-8"),
        ("\n", "at least one sample"),
    ],
)
def test_a_line_that_is_no_sample(contents, message):
    with pytest.raises(nc.Error, match=rf"a\.jsonl.*{message}"):
        read(SINGLE, put("a.jsonl", contents))


def test_data_of_another_kind_is_not_skipped_silently(capsys):
    put("in/a.npz", x=X), put("in/b.jsonl.gz", b""), put("in/c.pt", b"")
    assert len(read(SINGLE, "in")) == 1
    assert capsys.readouterr().err.count("is of a kind that cannot be read; skipped") == 2


def test_a_file_for_each_sample_among_strays(capsys):
    put("in/s10.npz", x=X * 10, ids=IDS)
    put("in/s9.json", [SAMPLE, SAMPLE | {"x": (X * 9).tolist()}])
    put("in/z/x.npy", X * 11), put("in/z/ids.npy", IDS)
    for hidden in ("._s9.json", ".checkpoints/a.npz", "__MACOSX/a.npz", "README.md", "Thumbs.db"):
        put(f"in/{hidden}", b"\0\5\26\7")
    put("in/config.json", {"layers": 6}), put("in/z/labels.npy", IDS)
    os.symlink("..", "in/z/back")
    assert [each["x"][1][0] for each in read(PAIR, "in")] == [2, 18, 20, 22]
    notes = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in notes] == ["in/config.json", "in/z/labels.npy"]


def test_arrays_without_names_suit_a_model_with_one_input(capsys):
    names = put("input_0.npy", X), put("input_1.npz", X * 2), put("z.json", (X * 3).tolist())
    assert [each["x"][1][0] for each in read(SINGLE, ".")] == [2, 4, 6]
    assert read(SINGLE, *names) == read(SINGLE, ".")
    put("set/x.npy", X), put("set/target.npy", -X)
    assert read(SINGLE, "set") == [{"x": SAMPLE["x"]}]
    assert "set/target.npy" in capsys.readouterr().err


def test_narrow_formats_and_large_json_integers():
    nc.save("a.safetensors", {"x": nc.asarray([[0.5, 448]], "e4m3fn")})
    nc.save("b.safetensors", {"x": nc.quantize([[0.5, 6]], "mxfp4")})
    put("c.pb", np.array([[0.5, 3]], ml_dtypes.bfloat16))
    put("d.json", '{"x": [[100000001, -Infinity]]}')
    rows = [[0.5, 448], [0.5, 6], [1e8, -np.inf], [0.5, 3]]
    assert read(SINGLE, ".") == [{"x": [row]} for row in rows]


HUGE = npy_header("<f4", (2**40, 2))
REFUSED = {
    "pickle": lambda: [put("x.npy", np.array([{}]))],
    "bytes of no known type": lambda: [put("x.npy", X.astype(ml_dtypes.bfloat16))],
    "got complex64": lambda: [put("x.npy", X.astype(np.complex64))],
    "got <U": lambda: [put("x.npy", X.astype(str))],
    "8,796,093,022,208 bytes; got 0": lambda: [put("x.npy", HUGE)],
    "x.npy is declared as": lambda: [put("a.npz", zipped(HUGE))],
    r"\[-1, -2\]": lambda: [put("x.npy", npy_header("<f4", (-1, -2)) + bytes(8))],
    "8 bytes; got 16": lambda: [put("x.npy", npy_header("<f4", (1, 2)) + bytes(16))],
    "NumPy never uses": lambda: [put("a.npz", zipped(HUGE, zipfile.ZIP_BZIP2))],
    "'x' 2 times": lambda: [put("a.npz", zipped(HUGE, copies=2))],
    "does not hold the tensor": lambda: [
        put("x.pb", onnx.TensorProto(dims=[2**40], data_type=22).SerializeToString())
    ],
    r"1e\+300, which float32 does not hold": lambda: [
        put("a.npz", x=X.astype("f8") + 1e300, ids=IDS)
    ],
    "16777217, which float32": lambda: [put("a.npz", x=np.full((1, 2), 2**24 + 1), ids=IDS)],
    "which int64 does not": lambda: [put("a.npz", x=X, ids=np.array([2**63], np.uint64))],
    "'ids' 2 times": lambda: [put("a.json", '{"ids": [0], "x": [[1, 2]], "ids": [1]}')],
    "1e999 is beyond": lambda: [put("a.json", '{"ids": [0], "x": [[1, 1e999]]}')],
    "input 'x'.*'1,5'": lambda: [put("a.json", SAMPLE | {"x": [[1, "1,5"]]})],
    "while decoding a JSON array": lambda: [put("a.json", "[" * 100_000)],
    "sample 2: missing input 'ids'": lambda: [put("a.json", [SAMPLE, {"x": [[1, 2]]}])],
    "missing input .*; got .*'arr_0'": lambda: [put("a.npz", X, arr_1=IDS)],
    "named after one of": lambda: [put("first.npy", X), put("second.npy", IDS)],
    "and holds 'x'": lambda: [put("ids.pb", x=X)],
    "one file for the input 'x'": lambda: [put("x.npy", X), put("x.pb", X)],
    "x.npy: missing input 'ids'": lambda: [put("in/x.npy", X)[:2]],
    "in; got none": lambda: [put("in/notes.txt", "")[:2]],
    "a regular file": lambda: [os.mkfifo("x.npy") or "x.npy"],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_lossy_ambiguous_or_hostile_is_named(message):
    names = REFUSED[message]()
    with pytest.raises(nc.Error, match=message):
        read(PAIR, *names)


def test_a_zip_bomb_is_refused_before_it_expands(monkeypatch):
    put("a.npz", x=np.zeros((1000, 2), np.float32), ids=np.zeros(1000, np.int64))
    assert read(PAIR, "a.npz")
    monkeypatch.setattr(input_files, "MOST_EXPANDED", 10_000)
    with pytest.raises(nc.Error, match=r"ids.npy claims 8,128 bytes.* at most 10,000"):
        read(PAIR, "a.npz")


def test_run_saves_exact_formats_and_spares_a_folder_of_inputs(capsys):
    def status(line):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        return exit_.value.code

    cast = node("Cast", "x", "y", to=onnx.TensorProto.BFLOAT16)
    onnx.save(model_of([cast], {"x": ("float32", [3, 2])}), "m.onnx")
    put("in/a.npz", x=X)
    assert status("run m.onnx --inputs in -o out.safetensors") == 0
    y = nc.load("out.safetensors")["y"]
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, X.astype(ml_dtypes.bfloat16).tolist())
    assert status("run m.onnx --inputs in -o in/a.npz") == 2
    assert status(f"run m.onnx --inputs in --inputs {put('x.npy', X)} -o out.npz") == 2
    assert [line[:24] for line in capsys.readouterr().err.splitlines()] == [
        "error: expected a new fi",
        "error: expected one samp",
    ]


TOKENS = [b"-1", b"0", b"9" * 25, b"1e400", b"null", b"[", b"{}", b'"', b"\xff" * 9, b"\\", b"()"]


def mutated(contents, generator):
    contents = bytearray(contents)
    for _ in range(generator.choice([1, 1, 1, 2, 4])):
        at, token = generator.randrange(len(contents) + 1), generator.choice(TOKENS)
        length, new = generator.choice(
            [
                (1, generator.randbytes(1)),
                (1, generator.choice(b"0123456789OVUbif,").to_bytes()),
                (len(token), token),
                (generator.randrange(4), token),
                (generator.choice([1, len(contents)]), b""),
            ]
        )
        contents[at : at + length] = new
    return bytes(contents)


@pytest.mark.filterwarnings("ignore:invalid")  # Python's, as NumPy parses a header.
@pytest.mark.parametrize("rounds", [400, pytest.param(15_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pb", "x.json", "x.safetensors", "stored"])
def test_a_damaged_file_is_read_or_refused(name, rounds):
    """Anything else, from a stray exception to a crash, fails."""
    if name == "stored":
        np.savez(name := "x.npz", x=X)
    elif name == "x.safetensors":
        arrays = nc.load(ROOT / "tests" / "stored" / "version1.safetensors")
        nc.save(name, arrays | {"x": X})
    else:
        put(name, **{"x.npy": {"contents": X}, "x.json": {"contents": SAMPLE}}.get(name, {"x": X}))
    original, generator = Path(name).read_bytes(), random.Random(rounds)
    model, refused = nc.onnx.load(SINGLE), 0
    for _ in range(rounds):
        put(name, mutated(original, generator))
        try:
            (sample,) = read_samples([Path(name)], model)
            if name == "x.safetensors":
                nc.save("again.safetensors", nc.load(name))
        except nc.Error:
            refused += 1
        else:
            assert name != "x.npz" or sample["x"].tolist() == SAMPLE["x"]  # It has a checksum.
    assert 0 < refused < rounds
