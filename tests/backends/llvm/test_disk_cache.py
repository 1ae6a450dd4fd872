"""The kernel cache on disk: whatever happens to it, results stay right."""

import os
import resource
import shutil
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.backends.cpu import build
from narrowcast.backends.llvm import disk_cache
from narrowcast.backends.llvm import machine_code as llvm
from narrowcast.support.package import source_digest
from narrowcast.targets import host

NOBODY = 65534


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
    build.load_kernel.cache_clear()
    assert nc.jit(lambda x: x * 3 + 1)(np.arange(size)).tolist() == list(range(1, 3 * size, 3))


def files_in(folder):
    return [path for path in folder.rglob("*") if not path.is_dir()]


def test_a_kernel_is_written_and_compiled_once_for_all_sizes(folder, compilations, monkeypatch):
    run_afresh(5)
    monkeypatch.delattr(build, "emit_kernel")
    run_afresh(500)
    assert len(compilations) == 1
    (entry,) = files_in(folder)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry.parent, entry)]
    assert modes == [0o700, 0o700, 0o600]


def test_memory_is_asked_before_the_disk(folder, compilations):
    run_afresh()
    shutil.rmtree(folder)
    nc.jit(lambda y: y * 3 + 1)(np.arange(9))
    assert len(compilations) == 1


def test_the_key_holds_the_compiler_llvm_and_the_processor(folder, monkeypatch):
    def fetch(target):
        return disk_cache.compile_described("same", lambda: "", target)

    objects = iter([b"first", b"features", b"cpu", b"llvm", b"compiler"])
    monkeypatch.setattr(llvm, "to_object", lambda *args: next(objects))
    assert fetch(host()) == fetch(host()) == b"first"
    assert fetch(replace(host(), features="")) == b"features"
    assert fetch(replace(host(), cpu="another")) == b"cpu"
    monkeypatch.setattr(llvm, "version", lambda: "99")
    assert fetch(host()) == b"llvm"
    monkeypatch.setattr(disk_cache, "_COMPILER", "another")
    assert fetch(host()) == b"compiler"


def test_an_edit_to_any_module_changes_the_key(tmp_path):
    assert source_digest() in disk_cache._COMPILER
    copy = shutil.copytree(Path(nc.__file__).parent, tmp_path / "narrowcast")
    (copy / "new/folder").mkdir(parents=True)
    modules = sorted(copy.rglob("*.py"))
    digests = {source_digest(copy)}
    assert digests == {source_digest()}
    for count, module in enumerate([copy / "new/folder/module.py", *modules[::20]], start=2):
        with module.open("a") as file:
            file.write("\n")
        digests.add(source_digest(copy))
        assert len(digests) == count


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:200], lambda x: x[:99] + b"?" + x[100:], lambda x: x * 2]
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    run_afresh()
    (entry,) = files_in(folder)
    good = entry.read_bytes()
    entry.write_bytes(damage(good))
    run_afresh()
    assert (len(compilations), entry.read_bytes()) == (2, good)


def test_another_kernels_entry_is_not_run(folder, compilations):
    run_afresh()
    (entry,) = files_in(folder)
    nc.jit(lambda x: x * 5 - 2)(np.arange(5))
    (other,) = set(files_in(folder)) - {entry}
    other.replace(entry)
    run_afresh()
    assert len(compilations) == 3


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("gone", path)])
def test_an_entry_that_is_no_file_is_not_opened(folder, compilations, make):
    run_afresh()
    (entry,) = files_in(folder)
    entry.unlink()
    make(entry)
    run_afresh()
    assert len(compilations) == 2 and not list(folder.rglob("*.partial"))


@pytest.mark.parametrize("level", [0, 1, 2], ids=["entry", "shelf", "folder"])
@pytest.mark.parametrize("access", [stat.S_IWGRP, stat.S_IWOTH])
def test_what_others_can_write_is_not_trusted(folder, compilations, caplog, level, access):
    run_afresh()
    (entry,) = files_in(folder)
    opened = [entry, *entry.parents][level]
    opened.chmod(opened.stat().st_mode | access)
    run_afresh()
    run_afresh()  # An entry is replaced by a private one, but a folder is left alone.
    assert len(compilations) == (3 if level else 2)
    assert caplog.text.count("not caching kernels") == bool(level)


def test_what_another_user_owns_is_neither_read_nor_written(folder, compilations, monkeypatch):
    run_afresh()
    (entry,) = files_in(folder)
    before = entry.stat()
    monkeypatch.setattr(os, "geteuid", lambda: before.st_uid + 1)
    run_afresh()
    assert (len(compilations), entry.stat().st_ino) == (2, before.st_ino)


@pytest.fixture
def ordinary_user(folder, monkeypatch):
    """Root may write anywhere, so it steps down once the cache has an entry."""
    run_afresh()
    monkeypatch.chdir(folder)  # The folders above it may be root's alone.
    monkeypatch.setenv("NARROWCAST_CACHE_DIR", ".")
    before = os.geteuid()
    if before == 0:
        for path in (folder, *folder.rglob("*")):
            os.chown(path, NOBODY, -1)
        os.seteuid(NOBODY)
    yield
    os.seteuid(before)


def test_a_read_only_cache_is_still_read(ordinary_user, compilations):
    for path in (Path(), *Path().rglob("*")):
        path.chmod(0o500)
    run_afresh()
    assert not compilations
    assert nc.jit(lambda x: x * 7 - 4)(np.arange(3)).tolist() == [-4, 3, 10]
    assert (len(compilations), len(files_in(Path()))) == (1, 1)


def test_a_file_in_place_of_the_folder_only_costs_time(folder, compilations):
    folder.write_text("a file where the folder should be")
    run_afresh()
    run_afresh()
    assert len(compilations) == 2


def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        run_afresh()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert folder.exists() and not files_in(folder)


def test_the_size_stays_bounded_and_what_is_used_stays(folder, monkeypatch):
    written = []
    monkeypatch.setattr(llvm, "to_object", lambda text, _: written.append(text) or bytes(5000))
    monkeypatch.setattr(disk_cache, "SHELVES", 2)
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2**16)
    disk_cache.compile_cached("favourite", host())
    shelf = files_in(folder)[0].parent
    (shelf / "notes.txt").touch()
    (shelf / "abandoned.partial").write_bytes(bytes(5000))
    for number in range(60):
        for path in files_in(folder):  # The clock may not tick between two steps.
            os.utime(path, (0, path.stat().st_mtime - 1))
        disk_cache.compile_cached("favourite", host())
        disk_cache.compile_cached(str(number), host())
        assert sum(path.stat().st_size for path in files_in(folder)) <= 2**16
    assert written.count("favourite") == 1
    assert [x.name for x in files_in(folder) if x.suffix != ".kernel"] == ["notes.txt"]


def test_two_processes_fill_it_at_once(folder):
    script = """
import sys, numpy as np, narrowcast as nc
from narrowcast.backends.llvm import machine_code as llvm
print(flush=True)
if sys.stdin.read() == "only read":
    del llvm.to_object
for k in range(2, 12):
    assert nc.jit(lambda x: x * k + 1)(np.arange(3)).tolist() == [1, k + 1, 2 * k + 1]
"""
    command, pipe = [sys.executable, "-c", script], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe) as first,
        subprocess.Popen(command, stdin=pipe, stdout=pipe) as second,
    ):
        first.stdout.readline(), second.stdout.readline()
        first.stdin.close(), second.stdin.close()
    assert (first.returncode, second.returncode) == (0, 0)
    assert [path.suffix for path in files_in(folder)] == [".kernel"] * 11  # One is the runner.
    subprocess.run(command, input=b"only read", stdout=pipe, check=True)
