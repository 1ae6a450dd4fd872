"""The kernel caches and the weight store."""

import gc
import os
import stat

import numpy as np
import pytest
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.api.programs import PROGRAMS_KEPT
from narrowcast.codegen import llvm
from narrowcast.driver import disk_cache, pipeline


@pytest.fixture
def folder(tmp_path, monkeypatch):
    nc.sum(np.ones(3))  # Starts the runner, which is cached too.
    monkeypatch.setenv("NARROWCAST_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compilations(monkeypatch):
    texts, to_object = [], llvm.to_object
    monkeypatch.setattr(llvm, "to_object", lambda *args: texts.append(args[0]) or to_object(*args))
    return texts


def run_afresh(size=5):
    pipeline.load_kernel.cache_clear()
    assert nc.jit(lambda x: x * 3 + 1)(np.arange(size)).tolist() == list(range(1, 3 * size, 3))


def test_a_kernel_is_compiled_once_for_all_sizes(folder, compilations):
    run_afresh(5)
    run_afresh(500)
    assert len(compilations) == 1
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_memory_is_asked_before_the_disk(folder, compilations):
    run_afresh()
    (entry,) = folder.iterdir()
    entry.unlink()
    nc.jit(lambda y: y * 3 + 1)(np.arange(9))
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:200], lambda x: x[:99] + b"?" + x[100:]]
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    run_afresh()
    (entry,) = folder.iterdir()
    good = entry.read_bytes()
    entry.write_bytes(damage(good))
    run_afresh()
    assert (len(compilations), entry.read_bytes()) == (2, good)


def test_a_cache_that_cannot_be_written_only_costs_time(folder, compilations):
    folder.write_text("a file where the folder should be")
    run_afresh()
    run_afresh()
    assert len(compilations) == 2


def test_the_oldest_entries_go(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_ENTRIES", 2)
    folder.mkdir()
    for age, name in enumerate(["notes.txt", "a.kernel", "b.kernel", "c.kernel"]):
        (folder / name).touch()
        os.utime(folder / name, (age, age))
    run_afresh()
    assert {path.name for path in folder.glob("?.kernel")} == {"b.kernel", "c.kernel"}
    assert (folder / "notes.txt").exists()


def test_only_recent_shapes_are_kept():
    traces = []
    negate = nc.jit(lambda x: traces.append(x.size) or -x)
    for size in [*range(PROGRAMS_KEPT + 1), PROGRAMS_KEPT, 1, 0]:
        negate(np.ones(size))
    assert traces == [*range(PROGRAMS_KEPT + 1), 0]


def test_weights_are_shared_by_shapes_and_keep_sets():
    weights = {"w": np.ones((40, 40), np.float32)}
    nodes = [node("MatMul", "x w", "h"), node("Tanh", "h", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": ("float32", ["rows", 40])}, weights=weights))
    variants = [nc.narrow(model, "bf16"), nc.narrow(model, "bf16", keep="Tanh")]
    for variant in variants:
        for rows in (3, 30):
            variant({"x": np.ones((rows, 40), np.float32)})
    arrays = model._programs.weights._arrays
    assert [array.dtype for array in arrays.values() if array.ndim == 3] == [np.uint16]
    del variants, variant
    gc.collect()
    assert not arrays
