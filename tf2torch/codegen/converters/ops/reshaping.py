"""Ops that change a shape, or join and part tensors. They leave the axes in torch's order wherever they can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.converters.windows import padded
from tf2torch.codegen.registry import op
from tf2torch.codegen.syntax import Code, as_code, call, code, method, source, subscript
from tf2torch.codegen.values import (
    Constant,
    Order,
    Size,
    Term,
    Unmoved,
    Value,
    as_permuted,
    channels_first_order,
    static,
)
from tf2torch.graph import Node, PartialShape, TensorType

_FREE = 1_000_003  # a prime that stands for the one free size
_Groups = list[tuple[list[int], list[int]]]  # axes of the input, and those of the output that they become


def _groups(given: Sequence[int], wanted: Sequence[int]) -> _Groups:
    """Without the axes of size 1."""
    sides = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (given, wanted)]
    groups: _Groups = []
    while sides[0]:
        old, new = [sides[0].pop(0)], [sides[1].pop(0)]
        while (gap := prod(given[axis] for axis in old) - prod(wanted[axis] for axis in new)) != 0:
            (old if gap < 0 else new).append(sides[gap > 0].pop(0))
        groups.append((old, new))
    return groups


def _as_numbers(given: PartialShape | None, wanted: PartialShape) -> tuple[list[int], list[int]] | None:
    """The two shapes with a number for what is free, if one axis of each is, or none."""
    if given is None or 0 in given or 0 in wanted or given.count(None) != wanted.count(None) or given.count(None) > 1:
        return None
    old = [size or _FREE for size in given]
    rest, remainder = divmod(prod(old), prod(size or 1 for size in wanted))
    return None if remainder else (old, [size or rest for size in wanted])


def _preferred(b: Builder, x: Value, rank: int) -> list[Order]:
    wants_channels_first = (rank > 3 or x.permuted or b.is_read_by("Conv", "Pool")) and not b.is_read_by("Dense")
    return [channels_first_order(rank), tuple(range(rank))][:: 1 if wants_channels_first else -1]


def reshaped(b: Builder, x: Value, sizes: Sequence[Size], stated: PartialShape | None = None) -> Value:
    wanted = list(static(sizes) if stated is None or len(stated) != len(sizes) else stated)
    wanted = [size if size is not None else own for size, own in zip(wanted, static(sizes), strict=True)]
    if (
        x.shape
        and wanted
        and sizes.count(-1) == 1
        and None not in x.shape[1:]
        and wanted.count(None) == 1 + (x.shape[0] is None)
    ):
        at = sizes.index(-1)
        is_batch_kept = x.shape[0] is not None or (at and _is_batch(x, sizes[0]))
        if is_batch_kept and wanted[at] is None:
            wanted[at] = prod(size or 1 for size in x.shape) // max(prod(size or 1 for size in wanted), 1)
    like, given, free = TensorType(x.dtype, tuple(wanted)), x.shape, list(wanted)
    if given and free and given[0] == free[0] == 1 and None not in (*given, *free) and len(given) > 1 and len(free) > 1:
        given, free[0] = (None, *given[1:]), None  # a batch of one need not be written into the code
    if (numbers := _as_numbers(given, tuple(free))) is None:
        if list(sizes[1:]) == [-1] and _is_batch(x, sizes[0]) and x.rank > 1:
            return b.let(method(b.plain(x), "flatten", 1), like)
        listed = [-1 if size is None else size for size in wanted] if wanted.count(None) <= 1 else sizes
        return b.let(_reshape_call(b.plain(x), listed), like)
    (old, new), groups = numbers, _groups(*numbers)
    if result := _in_place(b, x, old, new, groups, like):
        return result
    moved = b.plain(x)
    result = b.let(_reshape_code(moved, old, new), like)
    if len(new) == 2 and old[0] == new[0] and x.permuted == channels_first_order(x.rank):
        return replace(result, shortcut=Unmoved(b.let(method(x, "flatten", 1), like), old[-1]))
    return result


def _is_batch(x: Value, size: Size) -> bool:
    """Whether this size is written as that of the tensor's first axis."""
    return bool(x.shape) and source(as_code(size)) == source(as_code(x.size(0)))


def _in_place(b: Builder, x: Value, old: list[int], new: list[int], groups: _Groups, like: TensorType) -> Value | None:
    """None unless the axes that merge lie side by side in torch, in their order."""
    places = [axis for axis in x.order if old[axis] != 1]
    groups = sorted(groups, key=lambda group: places.index(group[0][0]))
    if [axis for merged, _ in groups for axis in merged] != places:
        return None
    needed = [axis for _, made in groups for axis in made]
    choices = [*_preferred(b, x, len(new)), (*needed, *(axis for axis, size in enumerate(new) if size == 1))]
    order = next(order for order in choices if [axis for axis in order if new[axis] != 1] == needed)
    return b.let(_reshape_code(x, [old[axis] for axis in x.order], [new[axis] for axis in order]), like, order)


def _reshape_code(x: Value, old: list[int], new: list[int]) -> Code:
    if old == new:
        return x.code
    start = next(
        (at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), min(len(old), len(new))
    )
    gained = len(new) - len(old)
    if gained > 0 and new[start : start + gained] == [1] * gained and new[start + gained :] == old[start:]:
        return method(x, "unsqueeze", start) if gained == 1 else subscript(x, *[slice(None)] * start, *[None] * gained)
    if gained == -1 and start < len(old) and old[start] == 1 and old[start + 1 :] == new[start:]:
        return method(x, "squeeze", start)
    for first in (start, start - 1) if gained < 0 else ():
        last = first - gained
        if 0 <= first < len(new) and old[last + 1 :] == new[first + 1 :] and old[:first] == new[:first]:
            return method(x, "flatten", *([first] if last == len(old) - 1 else [first, last]))
    return _reshape_call(x, [-1 if size % _FREE == 0 else size for size in new])


def _reshape_call(x: Value, sizes: Sequence[Size]) -> Code:
    return method(x, "reshape", *sizes) if sizes else method(x, "reshape", ())


@op("Reshape")
def reshape(b: Builder, node: Node) -> Term:
    given, sizes = b.term(0), b.sizes(1)
    if isinstance(given, Constant) and not given.is_weight and all(isinstance(size, int) for size in sizes):
        return b.constant(given.array.reshape(b.integers(1)), given.dtype, given.tensor.path)
    return reshaped(b, b.value(given), sizes, b.output_type().shape)


@op("Transpose")
def transpose(b: Builder, node: Node) -> Value:
    """It costs nothing here, since only the meaning of the axes changes."""
    axes = b.integers(1)
    x = b.value(0, len(axes))
    axes = [axis % x.rank for axis in axes]
    return Value(
        x.code, x.dtype, tuple((x.shape or ())[axis] for axis in axes), as_permuted(tuple(map(axes.index, x.order)))
    )


def with_axis(order: Order, axis: int, choices: Sequence[Order]) -> Order:
    """The order once a new axis is there: the first of the choices that leaves the others as they are."""
    others = [own + (own >= axis) for own in order]
    usual = (*others[:axis], axis, *others[axis:])
    return next((choice for choice in choices if [own for own in choice if own != axis] == others), usual)


@op("ExpandDims")
def expand_dims(b: Builder, node: Node) -> Value:
    x, (axis,) = b.value(), b.integers(1)
    if x.shape is None:
        return b.result(method(x, "unsqueeze", axis), like=TensorType(x.dtype))
    axis %= x.rank + 1
    choices = _preferred(b, x, x.rank + 1) if x.permuted or b.is_read_by("Conv", "Pool") else []
    order, like = with_axis(x.order, axis, choices), TensorType(x.dtype, (*x.shape[:axis], 1, *x.shape[axis:]))
    return b.let(method(x, "unsqueeze", order.index(axis)), like, order)


@op("Squeeze", "squeeze_dims")
def squeeze(b: Builder, node: Node) -> Value:
    x = b.value()
    axes = list(node.attrs.get("squeeze_dims") or ())
    if not axes and (x.shape is None or None in x.shape):  # a free size may turn out to be 1
        return b.result(method(b.plain(x), "squeeze"), like=TensorType(x.dtype))
    axes = axes or [axis for axis, size in enumerate(x.shape or ()) if size == 1]
    shape, order = x.without(axes)
    return b.let(method(x, "squeeze", x.dims(axes)), TensorType(x.dtype, shape), order) if axes else x


@op("Concat ConcatV2")
def concat(b: Builder, node: Node) -> Value:
    positions = list(range(len(node.inputs)))
    (axis,) = b.integers(positions.pop(0 if node.kind == "Concat" else -1))
    rank = max(len(b.term(at).shape or ()) for at in positions)
    terms = [b.value(term, rank) if isinstance(term := b.term(at), Value) else term for at in positions]
    parts, order = b.aligned(*terms, scalars=False)
    shape = terms[0].shape
    if shape is not None:
        lengths = [(term.shape or ())[axis] for term in terms]
        total = None if None in lengths else sum(length or 0 for length in lengths)
        shape = tuple(total if own == axis % rank else size for own, size in enumerate(shape))
    dim = order.index(axis % rank) if order else axis
    joined = call("torch.cat", parts, dim=dim) if len(parts) > 1 else parts[0]
    return b.result(joined, order, TensorType(terms[0].dtype, shape))


@op("Pack", "axis")
def pack(b: Builder, node: Node) -> Value:
    parts, order = b.aligned(*range(len(node.inputs)), scalars=False)
    first, axis, shape = b.term(0), node.attrs.get("axis", 0), None
    if first.shape is not None:
        axis %= len(first.shape) + 1
        shape = (*first.shape[:axis], len(parts), *first.shape[axis:])
    order = order and with_axis(order, axis, [channels_first_order(len(order) + 1)])
    return b.result(
        call("torch.stack", parts, dim=order.index(axis) if order else axis), order, TensorType(first.dtype, shape)
    )


@op("Unpack", "axis num")
def unpack(b: Builder, node: Node) -> Sequence[Term]:
    x, axis = b.value(), node.attrs.get("axis", 0)
    shape, order = x.without([axis])
    parts = b.unpack(method(x, "unbind", x.dim(axis)), *[""] * node.attrs["num"])
    return [b.result(part, order, TensorType(x.dtype, shape), at) for at, part in enumerate(parts)]


@op("Split SplitV", "num_split")
def split(b: Builder, node: Node) -> Sequence[Term]:
    number, is_even = node.attrs["num_split"], node.kind == "Split"
    x, (axis,) = b.value(int(is_even)), b.integers(0 if is_even else 2)
    if is_even:
        lengths: list[Size] = [x.size(axis) // number] * number
        parted = method(x, "chunk", number, x.dim(axis))
    else:
        lengths = b.sizes(1)
        lengths = [x.size(axis) - sum(n for n in lengths if n != -1) if length == -1 else length for length in lengths]
        parted = method(x, "split", lengths, x.dim(axis))
    results = []
    for at, (part, length) in enumerate(zip(b.unpack(parted, *[""] * number), static(lengths), strict=True)):
        shape = x.shape and tuple(length if own == axis % x.rank else size for own, size in enumerate(x.shape))
        results.append(b.result(part, x.permuted, TensorType(x.dtype, shape), at))
    return results


@op("Tile")
def tile(b: Builder, node: Node) -> Value:
    times = b.sizes(1)
    x = b.value(0, len(times))
    like = TensorType(x.dtype, static([size * number for size, number in zip(x.sizes, times, strict=True)]))
    return b.result(method(x, "repeat", *(times[axis] for axis in x.order)), x.permuted, like) if times else x


@op("BroadcastTo")
def broadcast_to(b: Builder, node: Node) -> Value:
    x, sizes = b.plain(), b.sizes(1)
    return b.result(method(x, "expand", tuple(sizes)), like=TensorType(x.dtype, static(sizes)))


@op("Pad PadV2 MirrorPad", "mode")
def pad(b: Builder, node: Node) -> Value:
    amounts = b.sizes(1)
    x = b.value(0, len(amounts) // 2)
    sides = [(amounts[2 * axis], amounts[2 * axis + 1]) for axis in x.order]
    if node.kind != "MirrorPad":
        filler = b.sizes(2)[0] if node.kind == "PadV2" else 0
        return padded(b, x, sides, **({"value": filler} if filler != 0 else {}))
    like = TensorType(x.dtype, static([size + sum(amounts[2 * at : 2 * at + 2]) for at, size in enumerate(x.sizes)]))
    is_reflected = node.attrs["mode"] == "REFLECT"
    if is_reflected and 3 <= x.rank <= 5 and sides[:2] == [(0, 0)] * 2:
        flat = tuple(amount for pair in reversed(sides[2:]) for amount in pair)
        return b.result(call("F.pad", x, flat, mode="reflect"), x.permuted, like)
    return b.result(call("tf2torch.nn.mirror_pad", x, sides, repeat_edge=not is_reflected), x.permuted, like)


@op("SpaceToBatchND BatchToSpaceND SpaceToBatchNd BatchToSpaceNd")
def space_to_batch(b: Builder, node: Node) -> Value:
    blocks, amounts = b.integers(1), b.sizes(2)
    x, sides = b.plain(), list(zip(amounts[::2], amounts[1::2], strict=True))
    if node.kind.startswith("Space"):
        flat = (0, 0) * (x.rank - 1 - len(blocks)) + tuple(amount for pair in reversed(sides) for amount in pair)
        return b.result(code("tf2torch.nn.space_to_batch(F.pad(x, flat), blocks)", x=x, flat=flat, blocks=blocks))
    whole = b.assign(call("tf2torch.nn.batch_to_space", x, blocks))
    key = (
        slice(start, code("x.shape[axis] - end", x=whole, axis=axis, end=end))
        for axis, (start, end) in enumerate(sides, 1)
    )
    return b.result(subscript(whole, slice(None), *key))
