"""A save leaves the old model or the new one, wherever it stops, and copies no weights."""

import errno
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import tools
from onnx import TensorProto, numpy_helper
from onnx_models import graph_of, model_of, node

import narrowcast as nc
from narrowcast.frontends.onnx import saving
from narrowcast.frontends.onnx.read import files

FEEDS = {"x": np.float32([5])}
OLD, NEW = 5 + 2, 5 * 3


def proto_of(op, weight):
    return model_of([node(op, "x w", "y")], {"x": ("float32", [1])}, weights={"w": weight})


def result(path):
    """A mixture of the two models would give 8 or 10."""
    (value,) = set(nc.onnx.load(path)(FEEDS)["y"].tolist())
    return value


@pytest.fixture
def path(tmp_path):
    old, path = proto_of("Add", np.full(5000, 2, np.float32)), tmp_path / "m.onnx"
    onnx.save(old, path, save_as_external_data=True, location="m.onnx.data")
    return path


@pytest.fixture
def new(monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 2000)
    return nc.onnx.load(proto_of("Mul", np.full(5000, 3, np.float32)))


def before_each_step(patch, action):
    def step(real, *arguments, **options):
        action()
        return real(*arguments, **options)

    for name in ("fsync", "replace", "link", "chmod"):
        patch.setattr(os, name, partial(step, getattr(os, name)))


@pytest.mark.parametrize("is_replacing", [True, False])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
def test_a_save_that_fails_at_any_step(path, new, failure, is_replacing, tmp_path_factory):
    seen = []
    for failing in itertools.count():
        folder, steps = tmp_path_factory.mktemp("attempt"), itertools.count()
        if is_replacing:
            shutil.copytree(path.parent, folder, dirs_exist_ok=True)

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise failure

        with pytest.MonkeyPatch.context() as patch, suppress(nc.Error, KeyboardInterrupt):
            before_each_step(patch, fail)
            new.save(folder / path.name)
        names = sorted(os.listdir(folder))
        seen.append(result(folder / path.name) if names else None)
        assert not any(name.startswith(".") for name in names)
        is_complete = next(steps) <= failing
        if seen[-1] == OLD or is_complete:
            assert names == ["m.onnx", "m.onnx.data"]
        if names:
            onnx.load(folder / path.name)
        if is_complete:
            break
    assert set(seen) == {OLD if is_replacing else None, NEW}


def test_a_save_that_is_killed_at_any_step(path, new, monkeypatch):
    """A kill leaves whatever is there at that moment."""
    seen = []
    before_each_step(monkeypatch, lambda: seen.append(result(path)))
    new.save(path)
    assert seen == sorted(seen) and set(seen) == {OLD, NEW}


def test_a_file_system_without_hard_links(path, new, monkeypatch):
    def link(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", link)
    new.save(path)
    assert (result(path), sorted(os.listdir(path.parent))) == (NEW, ["m.onnx", "m.onnx.data"])


def test_both_files_stay_private(path, new):
    for each in path.parent.iterdir():
        each.chmod(0o600)
    new.save(path)
    assert [each.stat().st_mode & 0o777 for each in path.parent.iterdir()] == [0o600] * 2


@pytest.mark.parametrize("beside", [None, "a link to the data", "other data"])
@pytest.mark.parametrize("name", ["m.onnx", "latest.onnx"])
def test_through_a_link_to_another_folder(path, new, name, beside, tmp_path_factory):
    (link := tmp_path_factory.mktemp("links") / name).symlink_to(path)
    data = path.with_name("m.onnx.data")
    if beside == "other data":
        shutil.copy(data, link.parent)
    elif beside:
        link.with_name(data.name).symlink_to(data)
    assert result(link) == OLD
    new.save(link)
    assert link.is_symlink() and result(link) == result(path) == NEW
    onnx.load(path)


def test_data_that_was_a_link_to_another_folder(path, new, tmp_path_factory):
    data = path.with_name("m.onnx.data")
    data.symlink_to(elsewhere := data.rename(tmp_path_factory.mktemp("store") / "blob"))
    new.save(path)
    assert result(path) == NEW and set(np.fromfile(elsewhere, np.float32)) == {2}


def test_one_file_has_the_bytes_that_it_came_with(tmp_path):
    weight = numpy_helper.from_array(np.arange(5000, dtype=np.float32), "k")
    weight.doc_string = "This comes after the numbers."
    branch = graph_of([node("Constant", "", "c", value=weight)], {}, ["c"], {"u": np.ones(5000)})
    choice = node("If", "x", "y", then_branch=branch, else_branch=branch)
    proto = model_of([choice], {"x": (bool, [])}, weights={"w": np.ones(5000)})
    model = nc.onnx.load(proto)
    assert model.source.original.ByteSize() < 1000
    model.save(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes() == proto.SerializeToString()


def test_lists_of_numbers_that_no_file_could_hold(tmp_path, monkeypatch):
    for module in (files, saving):
        monkeypatch.setattr(module, "LARGEST_FILE", 2000)
    proto = proto_of("Mul", np.float32([0]))
    proto.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", 1, [5000], [3] * 5000))
    nc.onnx.load(proto).save(path := tmp_path / "m.onnx")
    assert path.stat().st_size < 1000 and result(path) == NEW


ROWS, COLUMNS = 2**19 + 9, 1024
"""Of a float32 table of just over 2 GiB."""

SAVE = """
import sys, narrowcast as nc
nc.onnx.load(sys.argv[1]).save(sys.argv[2])
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def save_table(folder, rows):
    """Its last row is all 7, and the others are holes in the file."""
    proto = model_of([node("Gather", "table ids", "y")], {"ids": ("int64", [2])})
    table = proto.graph.initializer.add(name="table", data_type=TensorProto.FLOAT)
    table.dims[:], table.data_location = [rows, COLUMNS], TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table")
    with (folder / "table").open("wb") as file:
        file.seek(4 * (rows - 1) * COLUMNS)
        file.write(np.full(COLUMNS, 7, np.float32))
    onnx.save(proto, folder / "in.onnx")
    return folder / "in.onnx"


def assert_has_the_table(model, rows=ROWS):
    assert model({"ids": [0, rows - 1]})["y"].tolist() == [[0] * COLUMNS, [7] * COLUMNS]


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest would keep these gigabytes.
        yield Path(name)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_one_file", [False, True])
def test_a_large_model_is_saved_in_little_memory(folder, is_one_file):
    rows = ROWS // 2 if is_one_file else ROWS
    source = save_table(folder, rows)
    if is_one_file:
        onnx.save(onnx.load(source), source)
    command = [sys.executable, "-c", SAVE, source, folder / "out.onnx"]
    peak = 1024 * int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(f"\n{4 * rows * COLUMNS / 1e6:.0f} MB saved in {peak / 1e6:.0f} MB of memory")
    assert peak < 300e6
    assert len(list(folder.glob("out.*"))) == (1 if is_one_file else 2)
    assert_has_the_table(nc.onnx.load(folder / "out.onnx"), rows)
    session = tools.module("onnxruntime").InferenceSession(folder / "out.onnx")
    assert session.run(None, {"ids": np.array([0, rows - 1])})[0].sum() == 7 * COLUMNS


@pytest.mark.slow
def test_a_model_of_over_2_gib_is_pickled(folder):
    model = nc.onnx.load(save_table(folder, ROWS))
    with (folder / "pickle").open("wb") as file:
        pickle.dump(model, file)
    (folder / "table").unlink()
    with (folder / "pickle").open("rb") as file:
        pickle.load(file).save(folder / "out.onnx")
    assert_has_the_table(nc.onnx.load(folder / "out.onnx"))


@pytest.mark.slow
def test_a_model_of_over_2_gib_goes_to_a_cluster(folder):
    distributed, model = tools.module("distributed"), nc.onnx.load(save_table(folder, ROWS))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": folder}
    with distributed.LocalCluster(n_workers=1, memory_limit=0, **options) as cluster:
        samples, address = [{"ids": np.array([0, ROWS - 1])}], cluster.scheduler_address
        report = nc.verify(model, samples, "f16", scheduler=address)
    assert (report.passed, report.error, report.samples) == (True, 0, 1)
