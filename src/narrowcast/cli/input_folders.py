"""Which files make which samples, for files that are named one by one or found in folders.

A file that has names in it holds whole samples. Files of one array each are either the inputs of
one sample, if they are named after those, or a sample each, if the model has one input.
Observed outputs are found in the same way.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from narrowcast.cli.input_files import Lone, holds_data, holds_inputs, open_inputs
from narrowcast.errors import ArgumentError, FileError, MissingFileError
from narrowcast.formats import DType


class Found(NamedTuple):
    where: str
    feeds: dict[str, Any]
    """What the model does not want is there too, as None, for a message to list."""


def files_under(path: Path, noun: str = "input") -> Iterator[list[Path]]:
    """For a folder and each below it, the files that may hold inputs, with 2 before 10."""
    pending, seen = [path], set()
    try:
        while pending:
            if (folder := pending.pop()).resolve() in seen:  # A link may lead back.
                continue
            seen.add(folder.resolve())
            entries = sorted((x for x in folder.iterdir() if _is_visible(x, noun)), key=_natural)
            pending += [entry for entry in reversed(entries) if entry.is_dir()]
            yield [entry for entry in entries if holds_data(entry) and not entry.is_dir()]
    except OSError as error:
        raise FileError(f"cannot read {error.filename}: {error.strerror}") from None


def _is_visible(path: Path, noun: str) -> bool:
    """ONNX's test data keeps the expected outputs beside the inputs."""
    other = "output" if noun == "input" else "input"
    return not re.fullmatch(rf"\..*|__MACOSX|{other}_[0-9]+\.(pb|npy)", path.name)


def _natural(path: Path) -> list[Any]:
    parts = re.split("([0-9]+)", path.name)
    return [[int(part) if at % 2 else part for at, part in enumerate(parts)], path.name]


class Finder:
    def __init__(
        self,
        noun: Literal["input", "output"],
        types: Mapping[str, DType],
        required: list[str],
        note: Callable[[str], None],
    ) -> None:
        """`note` is told of each file in a folder that has data, and gives no sample."""
        self._noun, self._types, self._required, self._note = noun, types, required, note

    def samples(self, paths: Sequence[Path]) -> Iterator[Found]:
        if absent := [path for path in paths if not os.path.exists(path)]:
            raise MissingFileError(f"cannot read {absent[0]}: no such file")
        yield from self._in_files([path for path in paths if not path.is_dir()], strays=False)
        for folder in filter(Path.is_dir, paths):
            found = (
                x
                for files in files_under(folder, self._noun)
                for x in self._in_files(files, strays=True)
            )
            if (first := next(found, None)) is None:
                raise ArgumentError(f"expected files with {self._required} in {folder}; got none")
            yield first
            yield from found

    def _in_files(self, paths: list[Path], strays: bool) -> Iterator[Found]:
        lone: list[tuple[Path, str]] = []
        for path in paths:
            if strays and not holds_inputs(path):
                self._note(f"{path} is of a kind that cannot be read; skipped")
                continue
            with open_inputs(path) as contents:
                if isinstance(contents, Lone):
                    lone.append((path, contents.name))
                    continue
                if strays and not any(self._types.keys() & sample for sample in contents):
                    self._skipped(path)
                    continue
                for number, readers in enumerate(contents, start=1):
                    feeds = {
                        name: read(self._types[name]) if name in self._types else None
                        for name, read in readers.items()
                    }
                    where = f"{path}, sample {number}" if len(contents) > 1 else str(path)
                    yield Found(where, feeds)
        if lone:
            yield from self._from_lone(lone, strays)

    def _from_lone(self, lone: list[tuple[Path, str]], strays: bool) -> Iterator[Found]:
        names = [self._input_of(*each) for each in lone]
        paths = [path for path, _ in lone]
        if len(self._required) == 1 and self._are_samples(paths, names, strays):
            (name,) = self._required
            yield from (Found(str(path), {name: self._read(path, name)}) for path in paths)
            return
        chosen: dict[str, Path] = {}
        for path, found in zip(paths, names, strict=True):
            if found is None and not strays:
                raise ArgumentError(
                    f"expected a file of one array to be named after one of "
                    f"{list(self._types)[:16]}, as in {next(iter(self._types), 'x')}{path.suffix}; "
                    f"got {path}"
                )
            if found is None:
                self._skipped(path)
            elif found in chosen:
                raise ArgumentError(
                    f"expected one file for the {self._noun} {found!r}; got {chosen[found]} and "
                    f"{path}. Give each sample a folder of its own"
                )
            else:
                chosen[found] = path
        if chosen:
            feeds = {name: self._read(path, name) for name, path in chosen.items()}
            yield Found(", ".join(map(str, chosen.values())), feeds)

    def _skipped(self, path: Path) -> None:
        self._note(f"{path} has no {self._noun} of the model; skipped")

    def _are_samples(self, paths: list[Path], names: list[str | None], strays: bool) -> bool:
        """Beside x.npy in a folder, labels.npy is no second sample of the input x."""
        if not set(names) <= {None, *self._required}:
            return False
        return not (strays and any(path.stem in self._required for path in paths))

    def _input_of(self, path: Path, recorded: str) -> str | None:
        """By the name in the file, the name of the file, or else the number in `input_K`."""
        named = [name for name in (recorded, path.stem) if name in self._types]
        numbered = re.fullmatch(self._noun + "_([0-9]{1,9})", path.stem)
        if len(set(named)) > 1 and not numbered:
            raise ArgumentError(f"{path} is named after one {self._noun}, and holds {recorded!r}")
        if not named and numbered:
            named = self._required[int(numbered[1]) :]
        return named[0] if named else None

    def _read(self, path: Path, name: str) -> Any:
        with open_inputs(path) as contents:
            if not isinstance(contents, Lone):
                raise ValueError("it changed while it was being read")
            return contents.read(self._types[name])
