"""Copy part of a protocol buffer, so that the weights in the rest of it are never duplicated."""

from collections.abc import Container
from typing import Any


def copy_fields(source: Any, target: Any, *, but: Container[str]) -> None:
    for field, value in source.ListFields():
        if field.name in but:
            continue
        if hasattr(value, "extend"):
            getattr(target, field.name).extend(value)
        elif field.message_type:
            getattr(target, field.name).CopyFrom(value)
        else:
            setattr(target, field.name, value)
