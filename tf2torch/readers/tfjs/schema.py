"""Take values out of a model.json that may hold anything."""

from typing import Any, TypeVar

from tf2torch.common.errors import SourceError

T = TypeVar("T")


class MalformedError(SourceError):
    """Says what is wrong, for a caller that adds the file's name and the fix."""


def entry(holder: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(holder, dict):
        raise MalformedError(f"what should hold `{key}` is not an object")
    value = default if holder.get(key) is None else holder[key]
    if not isinstance(value, kind):
        raise MalformedError(f"`{key}` is missing or is not of type {kind.__name__}")
    return value


def entries(holder: Any, key: str, kind: type[T], *, optional: bool = False) -> list[T]:
    values: list[T] = entry(holder, key, list, [] if optional else None)
    if any(type(value) is not kind for value in values):
        raise MalformedError(f"`{key}` holds something that is not of type {kind.__name__}")
    return values
