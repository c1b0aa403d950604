"""Match ops against patterns that are written as Python expressions, such as `x * Sigmoid(x)`.

- `Relu(x)` is that op, in any version. `a - b` and `a / b` are Sub and RealDiv.
- Sums and products match in any order and grouping. `-x`, `x / 6` and Square count as products.
- A name stands for one tensor throughout the pattern, `_` for any, and `(name := pattern)` names what matched.
- A number is a constant with that value, `C(name)` is any constant number, and `W(name)` is a stored weight.
- `a | b` is either pattern.

The patterns are this package's own text. They are parsed, and never run.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import permutations
from math import isclose
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.graph.core import Layer, Node, index_of
from tf2torch.graph.op_table import CONSTANT, VARIABLE
from tf2torch.graph.patterns.values import Values, op_kind

Match = dict[str, str]  # from the pattern's names to tensors
_Term = str | float  # a tensor, or a factor that no tensor holds, such as the -1 of a Neg
_KEEPS_ORDER = ("ReadVariableOp", "Reshape", "ExpandDims", "Squeeze")


def layer(kind: str, inputs: Sequence[str], weights: dict[str, Tensor] | None = None, **settings: Any) -> Layer:
    """What a pattern proposes. It gets its name and types if it is accepted."""
    return Layer("", kind, list(inputs), settings, weights=weights or {})


class Matcher(Values):
    def match(self, pattern: str, tensor: str, known: Match | None = None) -> Iterator[Match]:
        """Every way in which the ops that make this tensor fit the pattern. `known` fixes some of its names."""
        return self._match(_parsed(pattern), tensor, dict(known or {}))

    def first(self, pattern: str, tensor: str, known: Match | None = None) -> Match | None:
        return next(self.match(pattern, tensor, known), None)

    def node(self, tensor: str) -> Node:
        return self.graph.producer(tensor)

    def kind(self, tensor: str) -> str:
        """Without its version."""
        return _unversioned(op_kind(self.node(tensor)))

    def weight(self, tensor: str) -> Tensor | None:
        """The source's tensor that this one is, but for its shape. None for one that is computed, or is a part."""
        node = self.node(tensor)
        while op_kind(node) in _KEEPS_ORDER:
            node = self.node(node.inputs[0])
        if not (node.kind in CONSTANT or node.kind in VARIABLE) or not node.weight or not node.value:
            return None
        is_rearranged = node.weight.layout and node.weight.size == node.value.size
        return node.weight if node.value is node.weight or is_rearranged else None

    def weights(self, found: Match, *names: str) -> dict[str, Tensor]:
        return {name: weight for name in names if name in found and (weight := self.weight(found[name]))}

    def fixed_shape(self, tensor: str) -> tuple[int, ...]:
        """Empty unless all of it is known."""
        sizes = self.sizes(tensor) or ()
        fixed = tuple(size for size in sizes if isinstance(size, int))
        return fixed if len(fixed) == len(sizes) else ()

    def axes(self, tensor: str, rank: int) -> list[int]:
        """The constant axes that it holds, counted from the front and sorted."""
        return sorted(axis % rank for axis in self.integers(tensor) or ()) if rank else []

    def before_channels_first(self, tensor: str) -> str:
        """The input of a Transpose that moves the last axis to the second place, or else nothing."""
        found = self.first("Transpose(x, order)", tensor) or {}
        order = self.integers(found["order"]) if found else None
        return found["x"] if order and order == [0, len(order) - 1, *range(1, len(order) - 1)] else ""

    def before_channels_last(self, tensor: str) -> str:
        """The input of a Transpose that moves the second axis to the end, or else nothing."""
        found = self.first("Transpose(x, order)", tensor) or {}
        order = self.integers(found["order"]) if found else None
        return found["x"] if order and order == [0, *range(2, len(order)), 1] else ""

    def spanned_axes(self, tensor: str, rank: int) -> list[int] | None:
        """The axes along which it varies when it is broadcast to this rank."""
        shape = self.fixed_shape(tensor)
        if not 0 < len(shape) <= rank:
            return None
        return [axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1]

    def _match(self, pattern: ast.expr, term: _Term, found: Match) -> Iterator[Match]:
        if isinstance(pattern, ast.Constant) and isinstance(pattern.value, int | float):
            value = self.scalar(term) if isinstance(term, str) else term
            if value is not None and isclose(value, pattern.value, rel_tol=1e-6):
                yield found
        elif isinstance(pattern, ast.BinOp) and isinstance(pattern.op, ast.BitOr):
            yield from self._match(pattern.left, term, found)
            yield from self._match(pattern.right, term, found)
        elif not isinstance(term, str):
            return
        elif isinstance(pattern, ast.Name):
            if pattern.id == "_" or found.get(pattern.id) == term:
                yield found
            elif pattern.id not in found:
                yield {**found, pattern.id: term}
        elif isinstance(pattern, ast.NamedExpr):
            for inner in self._match(pattern.value, term, found):
                yield from self._match(pattern.target, term, inner)
        elif isinstance(pattern, ast.Call) and isinstance(pattern.func, ast.Name):
            yield from self._match_call(pattern.func.id, pattern.args, term, found)
        elif isinstance(pattern, ast.BinOp) and isinstance(pattern.op, ast.Sub | ast.Div):
            kind = "Sub" if isinstance(pattern.op, ast.Sub) else "RealDiv"
            yield from self._match_call(kind, [pattern.left, pattern.right], term, found)
        else:
            is_sum = isinstance(pattern, ast.BinOp) and isinstance(pattern.op, ast.Add)
            parts = _operands(pattern, is_sum)
            for terms in self._groupings(term, len(parts), is_sum):
                for order in dict.fromkeys(permutations(terms)):
                    yield from self._match_each(parts, order, found)

    def _match_call(self, kind: str, parts: list[ast.expr], tensor: str, found: Match) -> Iterator[Match]:
        if kind in ("W", "C"):
            if (self.weight(tensor) if kind == "W" else self.scalar(tensor)) is not None:
                yield from self._match(parts[0], tensor, found)
        elif self.kind(tensor) == kind and not index_of(tensor) and len(self.node(tensor).inputs) == len(parts):
            yield from self._match_each(parts, self.node(tensor).inputs, found)
            if kind in ("Maximum", "Minimum", "SquaredDifference"):
                yield from self._match_each(parts[::-1], self.node(tensor).inputs, found)

    def _match_each(self, parts: Sequence[ast.expr], terms: Sequence[_Term], found: Match) -> Iterator[Match]:
        if not parts:
            yield found
            return
        for inner in self._match(parts[0], terms[0], found):
            yield from self._match_each(parts[1:], terms[1:], inner)

    def _groupings(self, term: _Term, count: int, is_sum: bool) -> Iterator[list[_Term]]:
        """The ways to see it as a sum or product of so many terms."""
        if count == 1:
            yield [term]
        elif isinstance(term, str) and (halves := self._halves(term, is_sum)):
            for size in range(1, count):
                for left in self._groupings(halves[0], size, is_sum):
                    yield from (left + right for right in self._groupings(halves[1], count - size, is_sum))

    def _halves(self, tensor: str, is_sum: bool) -> Sequence[_Term]:
        node, kind = self.node(tensor), self.kind(tensor)
        if is_sum:
            is_bias = kind == "BiasAdd" and node.attrs.get("data_format", "NHWC") == "NHWC"
            return node.inputs if kind == "Add" or is_bias else ()
        if kind == "Neg":
            return -1.0, node.inputs[0]
        if kind == "Square" or (kind == "Pow" and self.scalar(node.inputs[1]) == 2):
            return node.inputs[0], node.inputs[0]
        if kind == "RealDiv" and (divisor := self.scalar(node.inputs[1])):
            return node.inputs[0], 1 / divisor
        return node.inputs if kind == "Mul" else ()


@cache
def _parsed(pattern: str) -> ast.expr:
    return ast.parse(f"({pattern})", mode="eval").body


@cache
def _unversioned(kind: str) -> str:
    return re.sub(r"V\d$", "", kind)


@cache
def _operands(pattern: ast.expr, is_sum: bool) -> list[ast.expr]:
    if isinstance(pattern, ast.BinOp) and isinstance(pattern.op, ast.Add if is_sum else ast.Mult):
        return _operands(pattern.left, is_sum) + _operands(pattern.right, is_sum)
    if isinstance(pattern, ast.UnaryOp) and not is_sum:
        if isinstance(pattern.operand, ast.Constant):
            return [ast.Constant(ast.literal_eval(pattern))]
        return [ast.Constant(-1), *_operands(pattern.operand, is_sum)]
    return [pattern]
