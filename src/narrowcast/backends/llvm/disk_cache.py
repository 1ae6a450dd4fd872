"""Object files on disk, keyed by all that decides their contents. The cache is disposable.

An entry is a checksum followed by the object, and is about to be run. So it is ignored if it fails
its checksum, or if anyone else could have written it or its folders. A cache that cannot be read
or written only costs time.

Entries are spread over shelves, each with its share of the bound. A writer tidies the one shelf
that it wrote to, which is quick, and keeps the bound without any state that processes share.
"""

import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from narrowcast.backends.llvm import machine_code
from narrowcast.support.package import source_digest
from narrowcast.targets import Target

MOST_BYTES = 256 * 2**20
SHELVES = 64
_BLOCK_BYTES = 4096
"""A file takes a whole number of these."""


def cache_folder() -> Path:
    if chosen := os.environ.get("NARROWCAST_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # A run on a card's machine, where nothing can be installed, does without.

    return platformdirs.user_cache_path("narrowcast") / "kernels"


def compile_cached(text: str, target: Target) -> bytes:
    """The object file for a module of LLVM IR."""
    return compile_described(text, lambda: text, target)


def compile_described(description: str, write_module: Callable[[], str], target: Target) -> bytes:
    """The object file for a module that follows from `description`, and is written if need be."""
    facts = f"{_COMPILER}\n{machine_code.version()}\n{target}\n{description}"
    key = hashlib.sha256(facts.encode()).digest()
    path = cache_folder() / f"{key[0] % SHELVES:02}" / f"{key.hex()}.kernel"
    with suppress(OSError):
        entry = _read(path)
        if entry[:32] == _checksum(key, entry[32:]):
            return entry[32:]
    object_file = machine_code.to_object(write_module(), target)
    with suppress(OSError):
        _write(path, _checksum(key, object_file) + object_file)
    return object_file


_COMPILER = f"{sys.version} {source_digest()}"
"""Taken at import: after an upgrade, the files are no longer the code that is running."""


def _checksum(key: bytes, object_file: bytes) -> bytes:
    return hashlib.sha256(key + object_file).digest()


def _read(path: Path) -> bytes:
    _require_private(path.parent.parent, path.parent)
    if not stat.S_ISREG(path.lstat().st_mode):  # Opening a pipe would wait for ever.
        raise PermissionError(path)
    with path.open("rb") as file:
        if not _is_private(os.fstat(file.fileno())):
            raise PermissionError(path)
        with suppress(OSError):
            os.utime(path)  # Those that were used last are kept.
        return file.read(MOST_BYTES // SHELVES)


def _write(path: Path, entry: bytes) -> None:
    shelf = path.parent
    shelf.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(shelf.parent)
    shelf.mkdir(mode=0o700, exist_ok=True)
    _require_private(shelf)
    descriptor, partial = tempfile.mkstemp(".partial", dir=shelf)
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    _tidy(shelf)


def _tidy(shelf: Path) -> None:
    """Keep the newest files that fit. What a killed process left behind goes in its turn."""
    files, room = [], MOST_BYTES // SHELVES
    for file in os.scandir(shelf):
        if file.name.endswith((".kernel", ".partial")):
            with suppress(FileNotFoundError):  # Another process is tidying too.
                status = file.stat(follow_symlinks=False)
                files.append((status.st_mtime_ns, status.st_size, file.path))
    for _, size, path in sorted(files, reverse=True):
        taken = -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
        if taken <= room:
            room -= taken
        else:
            Path(path).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """On Windows, the user's cache folder is private already, and the mode says nothing."""
    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not others_write)


def _require_private(*folders: Path) -> None:
    for folder in folders:
        if not _is_private(folder.stat()):
            _complain(folder)
            raise PermissionError(folder)


@cache
def _complain(folder: Path) -> None:
    import logging

    logging.getLogger("narrowcast").warning(
        "narrowcast is not caching kernels in %r, since other users own it or can write to it",
        str(folder),
    )
