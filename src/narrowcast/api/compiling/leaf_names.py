"""Names for the arrays among a function's arguments and results, such as `layers.0.bias`."""

import inspect
from collections.abc import Callable
from typing import Any

from narrowcast.trace.tree import Structure


def argument_names(function: Callable[..., Any], structure: Structure) -> list[str]:
    """`structure` is that of `(args, kwargs)`."""
    assert structure
    (_, _, args), kwargs = structure[2]
    known = parameter_names(function)
    positional = (leaf_names(arg, known.get(at, at)) for at, arg in enumerate(args))
    return [*(name for names in positional for name in names), *leaf_names(kwargs)]


def parameter_names(function: Callable[..., Any]) -> dict[int | str, str]:
    """The name of the parameter at each position."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Not every function written in C has a signature.
        parameters = []
    return {at: x.name for at, x in enumerate(parameters) if x.kind < x.VAR_POSITIONAL}


def leaf_names(structure: Structure, *path: object) -> list[str]:
    if structure is None:
        return [".".join(map(str, path))]
    if not structure:
        return []
    container, keys, children = structure
    if container is not dict and keys is not None:  # A record, whose one child is its fields.
        return leaf_names(children[0], *path)
    labels = keys or getattr(container, "_fields", range(len(children)))
    pairs = zip(labels, children, strict=True)
    return [name for label, child in pairs for name in leaf_names(child, *path, label)]
