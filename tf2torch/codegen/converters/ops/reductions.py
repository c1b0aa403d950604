"""Ops that work along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import op
from tf2torch.codegen.syntax import call, code, method
from tf2torch.codegen.values import Term, Value
from tf2torch.graph import Node, TensorType

# The last three are not TensorFlow's ops, but are used as layers.
_METHODS = {
    "Sum": "sum", "Mean": "mean", "Max": "amax", "Min": "amin", "Any": "any", "All": "all", "Prod": "prod",
    "EuclideanNorm": "norm", "LogSumExp": "logsumexp", "Std": "std", "Variance": "var",
}  # fmt: skip


@op(" ".join(_METHODS), "keep_dims")
def reduction(b: Builder, node: Node) -> Value:
    x, axes, is_kept = b.value(), b.integers(1), node.attrs.get("keep_dims", False)
    if not axes:
        return x
    keywords: dict[str, Any] = {"keepdim": True} if is_kept else {}
    keywords |= {"correction": 0} if node.kind in ("Std", "Variance") else {}
    if node.kind == "Prod":  # torch takes one axis at a time
        result = x.code
        for dim in sorted((x.order.index(axis % x.rank) for axis in axes), reverse=True):
            result = method(result, "prod", dim, **keywords)
    elif node.kind == "EuclideanNorm":
        result = call("torch.linalg.vector_norm", x, dim=x.dims(axes), **keywords)
    elif node.kind == "Mean" and "int" in x.dtype:
        result = method(method(method(x, "double"), "mean", x.dims(axes), **keywords), "long")
    else:
        result = method(x, _METHODS[node.kind], x.dims(axes), **keywords)
    shape, order = x.without(axes)
    if is_kept and x.shape is not None:
        gone = {axis % x.rank for axis in axes}
        shape, order = tuple(1 if axis in gone else size for axis, size in enumerate(x.shape)), x.permuted
    return b.result(result, order if x.permuted else (), TensorType(x.dtype, shape))


@op("ArgMax ArgMin", "output_type")
def arg_max(b: Builder, node: Node) -> Value:
    x, (axis,) = b.value(), b.integers(1)
    shape, order = x.without([axis])
    numbers = method(x, "long") if x.dtype == "bool" else x
    return b.result(method(numbers, node.kind.lower(), x.dim(axis)), order, TensorType("int64", shape))


@op("Softmax LogSoftmax")
def softmax(b: Builder, node: Node) -> Value:
    x = b.value()
    return b.let(method(x, "softmax" if node.kind == "Softmax" else "log_softmax", x.dim(-1)), x)


@op("Cumsum Cumprod", "exclusive reverse")
def cumulative(b: Builder, node: Node) -> Value:
    x, (axis,) = b.value(), b.integers(1)
    formula = "x.flip(dim)" if node.attrs.get("reverse") else "x"
    if node.attrs.get("exclusive"):
        first = f"torch.{'zeros' if node.kind == 'Cumsum' else 'ones'}_like(x.narrow(dim, 0, 1))"
        formula = f"torch.cat([{first}, {formula}.narrow(dim, 0, x.shape[dim] - 1)], dim)"
    formula += f".{node.kind.lower()}(dim)" + (".flip(dim)" if node.attrs.get("reverse") else "")
    return b.let(code(formula, x=x, dim=x.dim(axis)), x)


@op("TopK TopKV2", "k sorted index_type")
def top_k(b: Builder, node: Node) -> Sequence[Term]:
    x, k = b.value(), b.sizes(1)[0] if len(node.inputs) > 1 else node.attrs["k"]
    values, indices = b.unpack(call("tf2torch.nn.top_k", x, k, x.dim(-1)), "values", "indices")
    shape = x.shape and (*x.shape[:-1], k if isinstance(k, int) else None)
    return [
        b.result(values, x.permuted, TensorType(x.dtype, shape)),
        b.result(indices, x.permuted, TensorType("int32", shape), index=1),
    ]


@op("Where")
def where(b: Builder, node: Node) -> Value:
    x = b.plain()
    return b.result(method(x, "nonzero"), like=TensorType("int64", (None, x.rank)))


@op("Bucketize", "boundaries")
def bucketize(b: Builder, node: Node) -> Value:
    x, edges = b.value(), b.value(b.constant(node.attrs["boundaries"], "float32", f"{node.origin}_boundaries"))
    return b.result(code("torch.bucketize(x.float(), edges, right=True)", x=x, edges=edges), x.permuted, x)


@op("UnsortedSegmentSum SegmentSum")
def segment_sum(b: Builder, node: Node) -> Value:
    x, ids = b.plain(0), b.plain(1)
    number = b.sizes(2)[0] if len(node.inputs) > 2 else code("int(ids.max()) + 1", ids=ids)
    formula = "x.new_zeros(number, *x.shape[rank:]).index_add(0, ids[ids >= 0], x[ids >= 0])"
    return b.result(code(formula, x=x, ids=ids, number=number, rank=ids.rank), like=TensorType(x.dtype))


@op("NonMaxSuppressionV2 NonMaxSuppressionV3")
def non_max_suppression(b: Builder, node: Node) -> Value:
    limits = [b.sizes(at)[0] for at in range(2, len(node.inputs))]
    return b.result(
        call("tf2torch.nn.non_max_suppression", b.plain(0), b.plain(1), *limits), like=TensorType("int32", (None,))
    )
