"""Ops on the parts of ragged and sparse tensors, as text and feature columns use them, and ops that count."""

from __future__ import annotations

from collections.abc import Sequence

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.ops.strings import several
from tf2torch.codegen.converters.text import array_of, fixed
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.syntax import call, method, subscript
from tf2torch.codegen.values import Size, Term, Value
from tf2torch.graph import Node, TensorType


def _depth(b: Builder, position: int) -> Size:
    """`tf.math.bincount` spells a fixed length as min(n, max(n, the largest index + 1))."""
    least = b.graph.producer(b.node.inputs[position])
    most = b.graph.producer(least.inputs[1]) if least.kind == "Minimum" else least
    if most.kind == "Maximum" and most is not least:
        first, second = (b.terms[node.inputs[0]] for node in (least, most))
        is_fixed = not isinstance(first, Value) and not isinstance(second, Value) and b.sizes(first) == b.sizes(second)
        if is_fixed or least.inputs[0] == most.inputs[0]:
            return b.sizes(first)[0]
    return b.sizes(position)[0]


@op("Bincount DenseBincount RaggedBincount", "binary_output")
def bincount(b: Builder, node: Node) -> Value:
    is_ragged = node.kind == "RaggedBincount"
    depth, weights = _depth(b, 1 + is_ragged), b.term(2 + is_ragged)
    is_weighted = 0 not in (weights.shape or ()) and not node.attrs.get("binary_output")
    if is_ragged and is_weighted:
        raise Unsupported("it adds up weights")
    if is_ragged:
        counts = call("tf2torch.nn.count_ragged", b.plain(1), b.plain(0), depth)
    else:
        given = [b.plain(0), *([b.plain(weights)] if is_weighted else [])]
        ids, *others = (method(x, "flatten") if node.kind == "Bincount" else x for x in given)
        counts = call("tf2torch.nn.count_ids", ids, depth, *others)
    counts = method(counts, "clamp", max=1) if node.attrs.get("binary_output") else counts
    dtype, shape = b.output_type()
    return b.cast(b.let(counts, TensorType(dtype if is_weighted else "int64", shape)), dtype)


@op("RaggedTensorToTensor", "num_row_partition_tensors row_partition_types")
def ragged_to_dense(b: Builder, node: Node) -> Value:
    parts = node.attrs["row_partition_types"]
    if parts == ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]:
        (count,), rows = b.sizes(3), b.plain(4).code
    elif parts == ["ROW_SPLITS"]:
        splits = b.plain(3)
        count, rows = splits.size(0) - 1, call("tf2torch.nn.rows_of", splits)
    else:
        raise Unsupported("its tensor is ragged along several axes")
    wanted = b.sizes(0) if b.term(0).shape else [-1, -1]
    if any(size not in (-1, own) for size, own in zip(wanted[2:], (b.term(1).shape or ())[1:], strict=False)):
        raise Unsupported("it changes the shape of the values")
    count = wanted[0] if isinstance(wanted[0], int) and wanted[0] >= 0 else count
    return b.result(call("tf2torch.nn.ragged_to_dense", array_of(b, 1), rows, count, wanted[1], fixed(b, 2)))


@op("SparseToDense", "validate_indices")
def sparse_to_dense(b: Builder, node: Node) -> Value:
    return b.result(call("tf2torch.nn.sparse_to_dense", b.plain(0), tuple(b.sizes(1)), array_of(b, 2), fixed(b, 3)))


@op("SparseReshape")
def sparse_reshape(b: Builder, node: Node) -> Sequence[Term]:
    return several(b, call("tf2torch.nn.sparse_reshape", *map(b.plain, range(3))), "places", "shape")


@op("SparseFillEmptyRows")
def fill_empty_rows(b: Builder, node: Node) -> Sequence[Term]:
    filled = call("tf2torch.nn.fill_empty_rows", *map(b.plain, range(3)), fixed(b, 3))
    return several(b, filled, "places", "values", "is_empty")


@op("Unique", "out_idx")
def unique(b: Builder, node: Node) -> Sequence[Term]:
    return several(b, call("tf2torch.nn.unique_in_order", b.plain()), "values", "order")


@op("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", "sparse_gradient")
def combine_segments(b: Builder, node: Node) -> Value:
    power = {"SparseSegmentMean": [1.0], "SparseSegmentSqrtN": [0.5]}.get(node.kind, [])
    return b.result(call("tf2torch.nn.combine_segments", subscript(b.plain(0), b.plain(1)), b.plain(2), *power))
