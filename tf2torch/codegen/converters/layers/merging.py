"""Layers that join several tensors."""

from __future__ import annotations

from functools import reduce

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import layer
from tf2torch.codegen.syntax import call, code
from tf2torch.codegen.values import Value
from tf2torch.graph import Layer

_FORMULAS = {"Add": "a + b", "Subtract": "a - b", "Multiply": "a * b"}


@layer(" ".join(_FORMULAS))
def merge(b: Builder, node: Layer) -> Value:
    operands, order = b.aligned(*range(len(node.inputs)))
    return b.result(reduce(lambda left, right: code(_FORMULAS[node.kind], a=left, b=right), operands), order)


@layer("Concatenate", "axis")
def concatenate(b: Builder, node: Layer) -> Value:
    operands, order = b.aligned(*range(len(node.inputs)))
    axis = node.attrs["axis"]
    return b.result(call("torch.cat", operands, dim=order.index(axis % len(order)) if order else axis), order)
