"""Build Python code as syntax trees. Templates are ours, and whatever fills them becomes a literal.

So no text from a model's file can become code.

>>> ast.unparse(code("F.leaky_relu(x + 1, slope)", x=code("image"), slope=0.3))
'F.leaky_relu(image + 1, 0.3)'
"""

from __future__ import annotations

import ast
import keyword
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

Code = ast.expr  # never changed in place, since expressions share their parts
_T = TypeVar("_T")


@runtime_checkable
class HasCode(Protocol):
    @property
    def code(self) -> Code: ...


def code(template: str, /, **parts: Any) -> Code:
    """An expression. Each name in the template that is among `parts` is replaced."""
    (statement,) = statements(template, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def statements(template: str, /, **parts: Any) -> list[ast.stmt]:
    filled = {name: as_code(part) for name, part in parts.items()}
    return replace_names(_parsed(template), filled.get)


def call(function: str | Code | HasCode, /, *args: Any, **kwargs: Any) -> Code:
    """A call of a module, or of a function such as "torch.cat"."""
    callee = code(function) if isinstance(function, str) else as_code(function)
    keywords = [ast.keyword(name, as_code(value)) for name, value in kwargs.items()]
    return ast.Call(callee, [as_code(value) for value in args], keywords)


def method(target: Any, name: str, /, *args: Any, **kwargs: Any) -> Code:
    return call(ast.Attribute(as_code(target), name, ast.Load()), *args, **kwargs)


def subscript(target: Any, *key: Any) -> Code:
    """`target[key]`. The key may hold slices, None and `...`."""
    return ast.Subscript(as_code(target), as_code(key[0] if len(key) == 1 else key), ast.Load())


def as_code(value: Any) -> Code:
    if isinstance(value, ast.expr):
        return value
    if isinstance(value, np.generic):
        value = plain_number(value)
    if isinstance(value, float) and not math.isfinite(value):
        return code("torch.nan" if math.isnan(value) else "torch.inf" if value > 0 else "-torch.inf")
    if isinstance(value, int | float) and math.copysign(1, value) < 0:
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))  # so that it gets brackets in -1 ** x
    if value is None or value is ... or isinstance(value, bool | int | float | complex | str | bytes):
        return ast.Constant(value)
    if isinstance(value, tuple):
        return ast.Tuple([as_code(item) for item in value], ast.Load())
    if isinstance(value, list):
        return ast.List([as_code(item) for item in value], ast.Load())
    if isinstance(value, dict):
        return ast.Dict([as_code(key) for key in value], [as_code(item) for item in value.values()])
    if isinstance(value, slice):
        start, stop, step = (None if end is None else as_code(end) for end in (value.start, value.stop, value.step))
        return ast.Slice(start, stop, step)
    if isinstance(value, HasCode):
        return value.code
    raise TypeError(f"{type(value).__name__} has no literal")


def plain_number(value: np.generic) -> Any:
    """The shortest number that gives the same value again: 0.2, and not 0.20000000298023224."""
    return float(str(value)) if isinstance(value, np.floating) else value.item()


def replace_names(tree: _T, replacement: Callable[[str], Code | None]) -> _T:
    """A copy of a tree, or of a list of trees, with the names replaced for which there is a replacement."""
    replaced: _T = rewrite(tree, lambda node: replacement(node.id) if isinstance(node, ast.Name) else None)
    return replaced


def rewrite(tree: Any, replacement: Callable[[ast.AST], ast.AST | None]) -> Any:
    if isinstance(tree, list):
        return [rewrite(item, replacement) for item in tree]
    if not isinstance(tree, ast.AST):
        return tree
    if (replaced := replacement(tree)) is not None:
        return replaced
    return type(tree)(**{name: rewrite(value, replacement) for name, value in ast.iter_fields(tree)})


def names_in(tree: ast.AST) -> Iterator[str]:
    """With repeats, in the order in which they are written."""
    if isinstance(tree, ast.Name):
        yield tree.id
    for child in ast.iter_child_nodes(tree):
        yield from names_in(child)


def source(tree: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(tree))


def identifier(text: str, fallback: str) -> str:
    """A name in snake case, as close to the text as Python allows."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z]{2})", "_", letters)
    name = re.sub(r"[^a-z0-9]+", "_", words.lower()).strip("_")[:60]
    if not name:
        return fallback
    if name[0].isdigit():
        return f"{fallback}_{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


@cache
def _parsed(template: str) -> list[ast.stmt]:
    return ast.parse(template).body


def shortest(number: Any) -> Any:
    """Keras and TensorFlow store many settings as float32, which turns 0.3 into 0.30000001192092896."""
    return plain_number(np.float32(number)) if isinstance(number, float) and np.float32(number) == number else number
