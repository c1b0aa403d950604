"""The picture of a model that all commands share. It needs no framework.

An op graph holds every op as its framework stored it. A layer graph is the same `Graph`, in which `Layer` nodes
stand for the ops that a person would call one layer.
"""

from tf2torch.graph.core import (
    Callee,
    Dims,
    Function,
    Graph,
    Layer,
    Library,
    Node,
    Operand,
    PartialShape,
    TensorType,
    index_of,
    node_name,
    tensor_name,
)

__all__ = [
    "Callee",
    "Dims",
    "Function",
    "Graph",
    "Layer",
    "Library",
    "Node",
    "Operand",
    "PartialShape",
    "TensorType",
    "index_of",
    "node_name",
    "tensor_name",
]
