"""Work out ops on sizes and loop counters in Python, where `torch.export` can follow them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from tf2torch.codegen.syntax import code, plain_number, source
from tf2torch.codegen.values import Constant, Sizes, Symbol, Term
from tf2torch.common.dtypes import Array
from tf2torch.graph import Layer, Node
from tf2torch.graph.patterns.values import NUMPY_OPS

_MAX_ITEMS = 16
_ARRANGE = "StridedSlice Slice Gather GatherV2 Pack Unpack ConcatV2 Reshape ExpandDims Squeeze Transpose"
_BY_OPERATORS = f"{_ARRANGE} Add AddV2 Sub Mul Neg RealDiv FloorDiv FloorMod Prod"
_FORMULAS: dict[str, tuple[str, Callable[..., Any]]] = {
    "Maximum": ("max(a, b)", max),
    "Minimum": ("min(a, b)", min),
    "Less": ("a < b", lambda a, b: a < b),
    "LessEqual": ("a <= b", lambda a, b: a <= b),
    "Greater": ("a > b", lambda a, b: a > b),
    "GreaterEqual": ("a >= b", lambda a, b: a >= b),
    "Equal": ("a == b", lambda a, b: a == b),
    "NotEqual": ("a != b", lambda a, b: a != b),
    "LogicalAnd": ("a and b", lambda a, b: a and b),
    "LogicalOr": ("a or b", lambda a, b: a or b),
    "LogicalNot": ("not a", lambda a: not a),
    "Sqrt": ("math.sqrt(a)", math.sqrt),
    "Rsqrt": ("a ** -0.5", lambda a: 1 / math.sqrt(a)),
    "Ceil": ("math.ceil(a)", math.ceil),
    "Floor": ("math.floor(a)", math.floor),
    "int": ("int(a)", int),
    "float": ("float(a)", float),
}


def is_number(term: Term) -> bool:
    """Whether it can be written as one Python number."""
    if isinstance(term, Constant):
        return not term.is_weight and math.prod(term.shape) == 1 and term.dtype != "string"
    return isinstance(term, Sizes) and term.array.size == 1


def numbers(term: Constant | Sizes) -> Array:
    if isinstance(term, Sizes):
        return term.array
    return np.array([plain_number(item) for item in term.array.flat], object).reshape(term.shape)


def evaluate(node: Node, terms: Sequence[Term]) -> list[Sizes] | None:
    """None unless all operands are sizes or small constants, and the op is one of those known here."""
    small = [term for term in terms if isinstance(term, Sizes) or (isinstance(term, Constant) and _is_small(term))]
    if isinstance(node, Layer) or not terms or len(small) < len(terms):
        return None
    kind, dtype = node.kind, next((given.dtype for given in node.types if given.dtype), small[0].dtype)
    operands = [numbers(term) for term in small]
    if kind == "Cast":
        dtype = node.attrs["DstT"].name
        kind = "int" if dtype in ("int32", "int64") else "float" if "float" in dtype else ""
        if kind and kind in small[0].dtype:
            return [Sizes(operands[0], dtype)]
    try:
        if kind in _FORMULAS:
            result = np.frompyfunc(lambda *items: _apply(kind, *items), len(operands), 1)(*operands)
        elif kind == "BroadcastArgs":
            pairs = zip_longest(operands[0][::-1], operands[1][::-1], fillvalue=1)
            result = [_broadcast_size(*pair) for pair in pairs][::-1]
        elif kind == "UnsortedSegmentProd":  # TFLite's einsum merges axes with it
            result = [math.prod(operands[0][operands[1] == at]) for at in range(int(operands[2].item()))]
        elif kind in _BY_OPERATORS.split():
            result = NUMPY_OPS[kind](node.attrs, *operands)
        else:
            return None
    except (ArithmeticError, LookupError, TypeError, ValueError):  # such as an index that is a symbol
        return None
    return None if result is None else [Sizes.of(part, dtype) for part in (result if kind == "Unpack" else [result])]


def _is_small(constant: Constant) -> bool:
    is_indices = not constant.is_weight and "int" in constant.dtype and math.prod(constant.shape) <= _MAX_ITEMS
    return is_indices or is_number(constant)


def _broadcast_size(first: Any, second: Any) -> Any:
    known = [size for size in (first, second) if not isinstance(size, Symbol) and size != 1]
    return known[0] if known else first if second == 1 else second if first == 1 else _apply("Maximum", first, second)


def _apply(kind: str, *items: Any) -> Any:
    formula, function = _FORMULAS[kind]
    if not any(isinstance(item, Symbol) for item in items):
        return function(*items)
    if kind == "LogicalAnd" and len({source(code("a", a=item)) for item in items}) == 1:
        return items[0]
    return Symbol(code(formula, **dict(zip("ab", items, strict=False))))
