"""What a user has observed, paired with the samples and put under the program's own names."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from narrowcast.analysis.run.samples import SampleStore
from narrowcast.analysis.run.steps import named
from narrowcast.api.arrays.creation import asarray
from narrowcast.errors import ArgumentError, Error, OperandTypeError
from narrowcast.support.text import counted
from narrowcast.trace import Stored, stored
from narrowcast.trace.tree import flatten

_END = object()


def paired(observed: Any, samples: SampleStore, *, is_one: bool) -> Iterator[tuple[Any, Any]]:
    """Each sample with its result. `is_one` says that the sample did not come in a list."""
    if callable(observed):
        yield from ((sample, observed(sample)) for sample in samples)
        return
    is_result = isinstance(observed, Mapping | str) or hasattr(observed, "shape")
    is_single = is_one or is_result or not isinstance(observed, Iterable)
    pairs = itertools.zip_longest(samples, [observed] if is_single else observed, fillvalue=_END)
    for count, (sample, result) in enumerate(pairs):
        if sample is _END or result is _END:
            raise ArgumentError(
                f"expected observed outputs for each of {counted(len(samples), 'sample')}; "
                f"got {'more' if sample is _END else count}"
            )
        yield sample, result


def values_in(result: Any, outputs: Sequence[str], number: int) -> dict[str, Stored]:
    """By name if it is a dict of arrays. Otherwise it has all the `outputs`, in their order."""
    result = dict(result) if isinstance(result, Mapping) else result
    if isinstance(result, list) and len(result) == 1 and isinstance(result[0], Mapping):
        result = dict(result[0])
    leaves, _ = flatten(result)
    values = named(result)
    if not (isinstance(result, dict) and len(result) == len(leaves)):
        if len(leaves) != len(outputs):
            raise ArgumentError(
                f"expected {counted(len(outputs), 'observed output')} for sample {number}, or a "
                f"dict of some by name; got {len(leaves)}"
            )
        values = dict(zip(outputs, leaves, strict=True))
    if not values:
        raise ArgumentError(f"expected observed values for sample {number}; got none")
    return {name: _array(name, value, number) for name, value in values.items()}


def _array(name: str, value: Any, number: int) -> Stored:
    try:
        return stored(asarray(value, device="cpu"))
    except (Error, TypeError, ValueError) as error:
        raise OperandTypeError(
            f"expected an array as the observed {name} of sample {number}: {error}"
        ) from None
