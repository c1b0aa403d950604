"""What the converters of strings and vocabularies share. In a port, strings are NumPy arrays of bytes."""

from __future__ import annotations

from typing import Any

from tf2torch.codegen.builder import Builder, Given
from tf2torch.codegen.registry import Unsupported
from tf2torch.codegen.syntax import Code, as_code, call
from tf2torch.codegen.values import Constant, Value


def spelled(item: Any) -> Any:
    """Bytes as text wherever they are UTF-8, also in nested lists."""
    if isinstance(item, list):
        return list(map(spelled, item))
    try:
        return item.decode() if isinstance(item, bytes) else item
    except UnicodeDecodeError:
        return item


def fixed(b: Builder, operand: Given) -> Any:
    """One string or number that must be known now."""
    if (array := b.array(operand)).size != 1:
        raise Unsupported("it takes several values where one is usual")
    return spelled(array.item()) if b.term(operand).dtype == "string" else b.sizes(operand)[0]


def features(b: Builder, operand: Given = 0) -> Code:
    """Strings as they were given, which may be in lists, or else a tensor."""
    term = b.term(operand)
    if term.dtype != "string":
        return b.plain(term).code
    return term.code if isinstance(term, Value) else as_code(spelled(b.array(term).tolist()))


def array_of(b: Builder, operand: Given = 0) -> Code:
    """Strings as a NumPy array, or else a tensor."""
    term, given = b.term(operand), features(b, operand)
    is_raw = isinstance(term, Constant) or any(given is value.code for value in b.translation.inputs.values())
    return call("tf2torch.nn.as_strings", given) if is_raw and term.dtype == "string" else given
