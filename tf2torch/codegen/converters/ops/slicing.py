"""Ops that take parts of a tensor, or put them in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, op
from tf2torch.codegen.syntax import call, code, method, subscript
from tf2torch.codegen.values import Symbol, Value, as_permuted
from tf2torch.graph import Node, TensorType

_WHOLE = slice(None)


def indexed(b: Builder, x: Value, key: Sequence[Any]) -> Value:
    """NumPy's basic indexing, by TensorFlow's axes."""
    key = [_tidy(item) for item in key]
    backwards = [isinstance(item, slice) and isinstance(item.step, int) and item.step < 0 for item in key]
    if x.shape is None and not any(backwards):
        return b.result(subscript(x, *key), like=TensorType(x.dtype))
    named = sum(item is not None and item is not ... for item in key)
    at = next((at for at, item in enumerate(key) if item is ...), len(key))
    key[at : at + 1] = [_WHOLE] * (x.rank - named)
    items = [item for item in key if item is not None]
    lengths = iter(
        [_length(item, size) for item, size in zip(items, x.shape or (), strict=True) if isinstance(item, slice)]
    )
    shape = tuple(1 if item is None else next(lengths) for item in key if item is None or isinstance(item, slice))
    x = b.plain(x) if len(items) < len(key) else x
    flipped = [
        axis
        for axis, item in enumerate(items)
        if isinstance(item, slice) and isinstance(item.step, int) and item.step < 0
    ]
    for axis in flipped:  # torch has no negative steps
        start, stop = (None if end is None else -1 - end for end in (items[axis].start, items[axis].stop))
        items[axis] = _tidy(slice(start, stop, -items[axis].step))
    result = method(x, "flip", x.dims(flipped)) if flipped else x.code
    ordered = iter([items[axis] for axis in x.order])
    own = [None if item is None else next(ordered) for item in key]
    while own and own[-1] == _WHOLE:
        own.pop()
    if len(own) == len(key) > 2 and own[:2] == [_WHOLE] * 2:
        own = [..., *own[next(at for at, item in enumerate(own) if item != _WHOLE) :]]
    _, order = x.without(axis for axis, item in enumerate(items) if not isinstance(item, slice))
    return b.result(subscript(result, *own) if own else result, as_permuted(order), TensorType(x.dtype, shape))


def _tidy(item: Any) -> Any:
    if not isinstance(item, slice):
        return item
    step = None if item.step == 1 else item.step
    return slice(None if item.start == 0 and step is None else item.start, item.stop, step)


def _length(item: slice, size: int | None) -> int | None:
    if size is None or any(isinstance(end, Symbol) for end in (item.start, item.stop, item.step)):
        return None
    return len(range(size)[item])


@op("StridedSlice", "Index begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask")
def strided_slice(b: Builder, node: Node) -> Value:
    return indexed(b, b.value(), slice_key(b, node))


def slice_key(b: Builder, node: Node) -> list[Any]:
    key: list[Any] = []
    for axis, (start, stop, step) in enumerate(zip(b.sizes(1), b.sizes(2), b.integers(3), strict=True)):
        flags = {
            name.removesuffix("_mask") for name, bits in node.attrs.items() if "_mask" in name and bits >> axis & 1
        }
        whole = slice(None if "begin" in flags else start, None if "end" in flags else stop, step)
        key.append(
            ... if "ellipsis" in flags else None if "new_axis" in flags else start if "shrink_axis" in flags else whole
        )
    return key


@op("Slice", "Index")
def slice_(b: Builder, node: Node) -> Value:
    starts, lengths = b.sizes(1), b.sizes(2)
    x = b.value(0, len(starts))
    ends = (
        None if n == -1 or (at, n) == (0, size) else at + n
        for at, n, size in zip(starts, lengths, x.sizes, strict=True)
    )
    return indexed(b, x, [slice(start, end) for start, end in zip(starts, ends, strict=True)])


@op("Gather GatherV2 ResourceGather", "batch_dims validate_indices dtype")
def gather(b: Builder, node: Node) -> Value:
    (axis,), batch = (
        b.integers(2) if node.kind == "GatherV2" else [node.attrs.get("batch_dims", 0)],
        node.attrs.get("batch_dims", 0),
    )
    x, indices = b.value(), b.term(1)
    if not isinstance(indices, Value) and not indices.shape and not batch:
        return indexed(b, x, [*[_WHOLE] * (axis % x.rank), b.sizes(indices)[0]])
    ids = b.plain(indices)
    axis, batch = axis % x.rank, batch + ids.rank if batch < 0 else batch
    shape = None if ids.shape is None else (*(x.shape or ())[:axis], *ids.shape[batch:], *(x.shape or ())[axis + 1 :])
    like = TensorType(x.dtype, shape)
    if batch:
        return b.result(call("tf2torch.nn.batch_gather", b.plain(x), ids, axis, batch), like=like)
    if len(ids.shape or ()) == 1 and x.permuted:
        return b.result(subscript(x, *[_WHOLE] * x.order.index(axis), ids), x.permuted, like)
    return b.result(subscript(b.plain(x), *[_WHOLE] * axis, ids), like=like)


@op("GatherNd ResourceGatherNd", "dtype", only={"bad_indices_policy": ""})
def gather_nd(b: Builder, node: Node) -> Value:
    x = b.plain()
    return b.result(code("x[ids.unbind(-1)]", x=x, ids=b.plain(1)), like=TensorType(x.dtype))


@op("ScatterNd TensorScatterUpdate TensorScatterAdd", only={"bad_indices_policy": ""})
def scatter_nd(b: Builder, node: Node) -> Value:
    first = 0 if node.kind == "ScatterNd" else 1
    ids, updates = b.plain(first), b.plain(first + 1)
    base = b.plain().code if first else method(updates, "new_zeros", tuple(b.sizes(2)))
    keywords = {} if node.kind == "TensorScatterUpdate" else {"accumulate": True}
    return b.result(
        method(base, "index_put", method(ids, "unbind", -1), updates, **keywords), like=TensorType(updates.dtype)
    )


@op("Reverse ReverseV2")
def reverse(b: Builder, node: Node) -> Value:
    x, axes = b.value(), b.integers(1)
    axes = [axis for axis, is_flipped in enumerate(axes) if is_flipped] if b.term(1).dtype == "bool" else axes
    return b.let(method(x, "flip", x.dims(axes)), x) if axes else x


@op("ReverseSequence", "seq_dim batch_dim")
def reverse_sequence(b: Builder, node: Node) -> Value:
    x = b.value()
    dims = (x.order.index(node.attrs.get(name, 0)) for name in ("batch_dim", "seq_dim"))
    return b.let(call("tf2torch.nn.reverse_sequence", x, b.plain(1), *dims), x)


@op("Roll")
def roll(b: Builder, node: Node) -> Value:
    x = b.value()
    return b.let(method(x, "roll", tuple(b.sizes(1)), tuple(map(x.dim, b.integers(2)))), x)


@op("MatrixBandPart", "Tindex")
def band_part(b: Builder, node: Node) -> Value:
    x, (below,), (above,) = b.plain(), b.sizes(1), b.sizes(2)
    if isinstance(below, Symbol) or isinstance(above, Symbol):
        raise Unsupported("the width of its band is computed")
    return b.each("x" + ".triu(below)" * (below >= 0) + ".tril(above)" * (above >= 0), x, below=-below, above=above)
