"""Layers that join several tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from string import ascii_lowercase

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import Code, call, code
from tf2torch.codegen.values import Term, Value
from tf2torch.graph import Layer, TensorType

_FORMULAS = {
    "Add": "a + b",
    "Average": "a + b",
    "Subtract": "a - b",
    "Multiply": "a * b",
    "Maximum": "torch.maximum(a, b)",
    "Minimum": "torch.minimum(a, b)",
}
_SKIPPED = {"Multiply": 1, "Maximum": -float("inf"), "Minimum": float("inf")}  # what Keras 3 takes masked steps for


def _operands(b: Builder) -> list[Value]:
    """Keras casts floats to the layer's type, and leaves integers alone."""
    given = [b.value(at) for at in range(len(b.node.inputs))]
    return [b.real(x) if "float" in x.dtype else x for x in given]


def _joined(formula: str, parts: list[Code]) -> Code:
    return reduce(lambda left, right: code(formula, a=left, b=right), parts)


@layer(" ".join(_FORMULAS), arguments="mask")
def merge(b: Builder, node: Layer) -> Value:
    operands, masks = _operands(b), [b.mask(operand=at) for at in range(len(node.inputs))]
    given = [mask.code for mask in masks if mask is not None]
    is_whole = len(given) == len(masks)
    first_operand = operands[0]
    if skips := given and node.is_keras3 and node.kind in _SKIPPED:
        operands = [
            x if m is None else _filled(b, x, m, _SKIPPED[node.kind]) for x, m in zip(operands, masks, strict=True)
        ]
    rank = max(len(x.shape or ()) for x in operands)
    for at, x in enumerate(operands):  # Keras adds axes after the batch, and not before it
        while x.shape and x.rank < rank:
            x = operands[at] = b.value(b.op("ExpandDims", x, 1, like=TensorType(x.dtype)))
    parts, order = b.aligned(*operands)
    joined = _joined(_FORMULAS[node.kind], parts)
    result = b.result(code("x / n", x=joined, n=len(parts)) if node.kind == "Average" else joined, order, operands[0])
    if not given or (node.is_keras3 and not is_whole):
        return result
    first = next(mask for mask in masks if mask is not None)
    unique = list({id(part): part for part in given}.values())
    mask = b.let(_joined("a | b" if node.is_keras3 else "a & b", unique), first, hint="mask")
    unmasked = 0 if node.kind == "Multiply" else b.plain(first_operand)  # for steps that all operands mask
    return replace(_filled(b, result, mask, unmasked) if skips else result, mask=mask)


def _filled(b: Builder, x: Value, mask: Value, number: float | Value) -> Value:
    return b.each("torch.where(mask[..., None], x, number)", b.plain(x), mask=mask, number=number)


@layer("Concatenate", "axis", arguments="mask")
def concatenate(b: Builder, node: Layer) -> Term:
    operands, axis = _operands(b), node.attrs["axis"]
    result = b.value(b.op("ConcatV2", *operands, axis))
    masks = [b.mask(operand=at) for at in range(len(operands))]
    if not any(masks) or result.shape is None:
        return result
    parts = [
        code("torch.ones_like(x[..., 0], dtype=torch.bool)", x=b.plain(x)) if mask is None else mask.code
        for x, mask in zip(operands, masks, strict=True)
    ]
    if axis % result.rank < result.rank - 1:
        joined = call("torch.cat", parts, dim=axis % result.rank)
    else:
        counted = [part for part, mask in zip(parts, masks, strict=True) if mask is not None or node.is_keras3]
        joined = _joined("a | b" if node.is_keras3 else "a & b", list({id(part): part for part in counted}.values()))
    return replace(result, mask=b.let(joined, TensorType("bool", result.shape[:-1]), hint="mask"))


@layer("Dot", "axes normalize")
def dot(b: Builder, node: Layer) -> Value:
    operands = [b.plain(b.real(at)) for at in (0, 1)]
    axes = [axis % x.rank for axis, x in zip(node.attrs["axes"], operands, strict=True)]
    if node.attrs["normalize"]:
        eps = 1e-7 if node.is_keras3 else 1e-6
        formula = "F.normalize(x, dim=axis, eps=eps)"
        operands = [b.each(formula, x, axis=axis, eps=eps) for x, axis in zip(operands, axes, strict=True)]
    if all(x.rank == 2 for x in operands):
        return b.result(code("(x * y).sum(1, keepdim=True)", x=operands[0], y=operands[1]))
    letters = iter(ascii_lowercase[2:])
    sides = [
        "b" + "".join("a" if own == axis else next(letters) for own in range(1, x.rank))
        for x, axis in zip(operands, axes, strict=True)
    ]
    return b.result(
        call("torch.einsum", f"{sides[0]},{sides[1]}->{(sides[0] + sides[1][1:]).replace('a', '')}", *operands)
    )
