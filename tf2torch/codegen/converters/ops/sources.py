"""Constants, and ops that give out their input."""

from __future__ import annotations

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.values import Constant, Term
from tf2torch.graph import Node


@op("Const", "dtype value")
def constant(b: Builder, node: Node) -> Term:
    tensor = node.weight or node.value
    if tensor is None:
        raise Unsupported("the file does not hold its values")
    return Constant(tensor, is_weight=node.weight is not None)


@op("Identity")
def identity(b: Builder, node: Node) -> Term:
    return b.term(0)
