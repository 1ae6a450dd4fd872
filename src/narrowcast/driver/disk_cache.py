"""Object files on disk, keyed by all that decides their contents. The cache is disposable.

An entry is a checksum followed by the object. One that fails its checksum is ignored, and a cache
that cannot be read or written only costs time.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from narrowcast.codegen import llvm
from narrowcast.targets import Target

MOST_ENTRIES = 10_000
"""About 100 MB. The oldest entries beyond this go when a process first writes."""


def cache_folder() -> Path:
    chosen = os.environ.get("NARROWCAST_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("narrowcast") / "kernels"


def compile_cached(text: str, target: Target) -> bytes:
    """The object file for a module of LLVM IR."""
    key = hashlib.sha256(f"{llvm.version()}\n{target}\n{text}".encode()).digest()
    path = cache_folder() / f"{key.hex()}.kernel"
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _checksum(key, entry[32:]):
            return entry[32:]
    object_file = llvm.to_object(text, target)
    with suppress(OSError):
        _write(path, _checksum(key, object_file) + object_file)
    return object_file


def _checksum(key: bytes, object_file: bytes) -> bytes:
    return hashlib.sha256(key + object_file).digest()


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _prune(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(entry)
        partial.replace(path)


@cache
def _prune(folder: Path) -> None:
    entries = list(folder.glob("*.kernel"))
    if len(entries) > MOST_ENTRIES:
        for entry in sorted(entries, key=os.path.getmtime)[:-MOST_ENTRIES]:
            entry.unlink(missing_ok=True)
