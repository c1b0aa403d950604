"""Find the ops that make a port's tensor of some others: joins, selections and padding, then a rearrangement."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.inference.like.rearranging import rearrangements
from tf2torch.inference.like.values import Ops, apply, hashed, slice_digests

_MAX_WAYS = 3


def explain(parts: Sequence[Array], wanted: Array, coarse: bool = False) -> list[Ops]:
    """Each way that the values allow. `coarse` values are so few that single ones recur by chance."""
    if not wanted.size or not all(part.size for part in parts):
        return []
    joins = list(_joins(parts))
    for join in joins:
        if ways := rearrangements(apply(join, parts), wanted):
            return [join + way for way in ways]
    for join in joins:
        joined = apply(join, parts)
        for choices in _selections(joined, wanted, coarse):
            ways = [join + ops + way for ops in choices for way in rearrangements(apply(ops, [joined]), wanted)]
            if ways:
                return ways[:_MAX_WAYS]
    return []


def follow(ops: Ops, leaders: Sequence[Array], axis: int, parts: Sequence[Array], wanted: Array) -> Ops | None:
    """Ops that do to a vector, such as a bias, what `ops` do to this axis of its kernel, if that gives `wanted`."""
    if any(leader.shape[axis] != part.size for leader, part in zip(leaders, parts, strict=True)):
        return None
    ends = np.cumsum([part.size for part in parts])
    labels = [np.arange(end - part.size, end, dtype=np.float32) + 1 for part, end in zip(parts, ends, strict=True)]
    along = [-1 if other == axis else 1 for other in range(leaders[0].ndim)]
    labelled = [np.broadcast_to(own.reshape(along), lead.shape) for own, lead in zip(labels, leaders, strict=True)]
    moved = apply(_padded_with(ops, 0), labelled)
    for at in (at for at, size in enumerate(moved.shape) if size == wanted.size):
        line = moved.max(tuple(other for other in range(moved.ndim) if other != at), keepdims=True)
        if ((moved == line) | (moved == 0)).all():
            line = line.reshape(wanted.shape)
            for way in explain([own.reshape(part.shape) for own, part in zip(labels, parts, strict=True)], line)[:1]:
                padding = wanted[line == 0]
                if not np.isfinite(padding).all():
                    return None
                way = _padded_with(way, float(padding[0])) if padding.size else way
                return way if np.array_equal(apply(way, parts), wanted) else None
    return None


def _padded_with(ops: Ops, value: float) -> Ops:
    def changed(pad: dict[str, Any]) -> dict[str, Any]:
        return {name: given for name, given in pad.items() if name != "value"} | ({"value": value} if value else {})

    return [{"pad": changed(op["pad"])} if "pad" in op else op for op in ops]


def _joins(parts: Sequence[Array]) -> Iterator[Ops]:
    if len(parts) == 1:
        yield []
        return
    for axis in range(parts[0].ndim):
        if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) == 1:
            yield [{"concat": axis}]
    if not any(part.ndim for part in parts):
        yield [{"stack": 0}]


def _selections(given: Array, wanted: Array, coarse: bool) -> Iterator[list[Ops]]:
    """For each pair of axes whose slices agree, the ways to choose and pad the slices."""
    wanted = wanted[None]  # the whole of it may be one slice
    before, after = hashed(given), hashed(wanted)
    for axis, at in np.ndindex(given.ndim, wanted.ndim):
        width = given.size // given.shape[axis]
        if width != wanted.size // wanted.shape[at]:
            continue
        held, asked = slice_digests(before, axis), slice_digests(after, at)
        known = np.flatnonzero(np.isin(asked, held))
        if not len(known):
            continue
        choices = []
        for start, stop, pad in _paddings(np.moveaxis(wanted, at, 0), int(known[0]), int(known[-1]) + 1, len(held)):
            padding = [{"pad": {"axis": axis, **pad}}] if pad else []
            picks = _picks(held, asked[start:stop], contiguous_only=coarse and width < 3)
            choices += [_select(axis, len(held), pick) + padding for pick in picks]
            if choices:
                break
        yield choices


def _paddings(slices: Array, first: int, last: int, length: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The part that is not padding. Slices like the padding may end the source too, so its length comes first."""
    total = len(slices)
    spans = [(0, length), (total - length, total)] if length < total else []
    for start, stop in dict.fromkeys([*spans, (first, last)]):
        outside = np.concatenate([slices[:start].reshape(-1), slices[stop:].reshape(-1)])
        if not outside.size:
            yield start, stop, {}
        elif (outside == outside[0]).all() and np.isfinite(outside[0]):
            sides = {"before": start, "after": total - stop, "value": float(outside[0])}
            yield start, stop, {name: given for name, given in sides.items() if given}


def _picks(held: Array, asked: Array, contiguous_only: bool) -> list[list[int]]:
    """The positions in `held` that give `asked`. Where slices repeat, there are several ways."""
    starts = np.flatnonzero(held[: max(len(held) - len(asked) + 1, 0)] == asked[0])
    runs = [int(start) for start in starts if np.array_equal(held[start : start + len(asked)], asked)]
    if runs or contiguous_only or not np.isin(asked, held).all():
        return [list(range(start, start + len(asked))) for start in runs[:_MAX_WAYS]]
    order = np.argsort(held, kind="stable")
    lowest = order[np.searchsorted(held[order], asked, "left")].tolist()
    highest = order[np.searchsorted(held[order], asked, "right") - 1].tolist()
    return [lowest] if lowest == highest else [lowest, highest]


def _select(axis: int, size: int, picked: list[int]) -> Ops:
    """`size` makes a source with other classes or words fail, where it would otherwise be cut wrongly."""
    if picked == list(range(size)):
        return []
    which: dict[str, Any] = {"indices": picked}
    if picked == list(range(picked[0], picked[-1] + 1)):
        which = {"start": picked[0], "stop": picked[-1] + 1}
    elif picked == sorted(set(picked)) and 2 * len(picked) > size:
        which = {"drop": sorted(set(range(size)) - set(picked))}
    return [{"select": {"axis": axis, **which, "size": size}}]
