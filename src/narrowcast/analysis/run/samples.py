"""Keeping samples, though they came once and may not all fit in memory."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from narrowcast.api.program import Program
from narrowcast.errors import ArgumentError, FileError, OperandTypeError
from narrowcast.trace.tree import Structure, flatten, unflatten


def is_one_sample(program: Program, inputs: Any) -> bool:
    return program.is_sample(inputs) or hasattr(inputs, "shape") or not isinstance(inputs, Iterable)


def samples_of(program: Program, inputs: Any) -> Iterator[Any]:
    """`inputs` is one sample, or an iterable of at least one."""
    samples = iter([inputs] if is_one_sample(program, inputs) else inputs)
    if not (first := list(itertools.islice(samples, 1))):
        raise ArgumentError("expected at least one sample; got none")
    return itertools.chain(first, samples)


class SampleStore:
    """Samples in a file that has no name, so that nothing but this object can have written it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._starts = [0]
        self._structures: dict[Structure, Structure] = {}
        self._settings: list[tuple[Structure, dict[int, Any]]] = []
        """Each sample's nesting, and what it has beside data: a static argument may not pickle."""

    def append(self, sample: Any) -> None:
        leaves, structure = flatten(dict(sample) if isinstance(sample, Mapping) else sample)
        settings = {at: x for at, x in enumerate(leaves) if not _is_data(x)}
        data = [None if at in settings else x for at, x in enumerate(leaves)]
        try:
            self._file.seek(self._starts[-1])
            pickle.dump(data, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise FileError(f"cannot keep the samples in a temporary file: {error}") from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise OperandTypeError(f"expected samples made of arrays: {error}") from None
        self._starts.append(self._file.tell())
        self._settings.append((self._structures.setdefault(structure, structure), settings))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, position: int) -> Any:
        self._file.seek(self._starts[range(len(self))[position]])
        structure, settings = self._settings[position]
        leaves = enumerate(pickle.load(self._file))
        return unflatten((settings.get(at, x) for at, x in leaves), structure)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


@contextmanager
def stored_samples(samples: Iterable[Any]) -> Iterator[SampleStore]:
    """Each sample is copied when it arrives, so a generator may reuse its arrays."""
    with tempfile.TemporaryFile() as file:
        store = SampleStore(file)
        for sample in samples:
            store.append(sample)
        yield store


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, int | float) or hasattr(leaf, "__array__") or hasattr(leaf, "shape")
