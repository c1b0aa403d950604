"""Find the ops that make a port's tensor of some others: flips, transposes, reshapes, joins, selections and padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, permutations, product
from math import isqrt, prod
from string import ascii_lowercase
from typing import Any

import numpy as np

from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import Array
from tf2torch.inference.like.fingerprints import apply, hashed, slice_digests
from tf2torch.inference.proposal import Ops

# A position in the result is a number in a mixed radix. Each digit is (stride in the source, length), major first.
Digits = list[tuple[int, int]]
Flips = tuple[int, ...]

_MAX_AXES = 6
_MAX_TRIALS = 64
_PROBES = 48


def rearrangements(given: Array, wanted: Array) -> list[Ops]:
    """List the simplest first. There are several if the values are symmetric, and so cannot show the layout."""
    if given.size != wanted.size:
        return []
    for search in (_of_whole_axes, _of_parts_of_axes):
        trials = (_ops(flips, digits, given.shape, wanted.shape) for flips, digits in search(given, wanted))
        fitting = (ops for ops in islice(trials, _MAX_TRIALS) if np.array_equal(apply(ops, [given]), wanted))
        if found := list(islice(fitting, 3)):
            return found
    return []


def reshaping(given: Shape, wanted: Shape) -> Ops:
    return _ops((), [(1, prod(given))], given, wanted)


def _strides(shape: Shape) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _flips(shape: Shape) -> list[Flips]:
    axes = [axis for axis, size in enumerate(shape) if size > 1][:_MAX_AXES]
    choices = product((False, True), repeat=len(axes))
    return sorted((tuple(axis for axis, on in zip(axes, choice, strict=True) if on) for choice in choices), key=len)


def _of_whole_axes(given: Array, wanted: Array) -> Iterator[tuple[Flips, Digits]]:
    """Every order of the axes that gets a few probed positions right."""
    source, target, strides = given.reshape(-1), wanted.reshape(-1), _strides(given.shape)
    axes = [axis for axis, size in enumerate(given.shape) if size > 1]
    if len(axes) > _MAX_AXES or not axes:
        yield (), [(1, given.size)]
        return
    spread = np.arange(min(target.size, 1024)) * 2_654_435_761 % target.size
    varied = spread[np.unique(target[spread], return_index=True)[1]][:_PROBES]
    probes = np.array([*varied, target.argmin(), target.argmax()])
    flips, survivors = _flips(given.shape), []
    signed = np.array([[-s if axis in flip else s for axis, s in enumerate(strides)] for flip in flips])
    starts = np.array([[sum((given.shape[axis] - 1) * strides[axis] for axis in flip)] for flip in flips])
    for order in permutations(axes):
        coordinates = np.array(np.unravel_index(probes, [given.shape[axis] for axis in order]))
        agree = (source[starts + signed[:, order] @ coordinates] == target[probes]).all(axis=1)
        survivors += [(flips[at], [(strides[a], given.shape[a]) for a in order]) for at in np.flatnonzero(agree)]
    yield from sorted(survivors, key=lambda survivor: len(survivor[0]))


def _of_parts_of_axes(given: Array, wanted: Array) -> Iterator[tuple[Flips, Digits]]:
    """Read the digits off the positions of values that occur only once, as after a Flatten or among heads."""
    values, counts = np.unique(given, return_counts=True)
    lone = values[counts == 1]
    lone = lone[:: len(lone) // _PROBES + 1]
    before, after = (_positions(array.reshape(-1), lone) for array in (given, wanted))
    if not len(lone) or len(before) != len(after):
        return
    small = [n for n in range(1, isqrt(given.size) + 1) if given.size % n == 0]
    divisors = np.unique(small + [given.size // n for n in small])
    coordinates = np.unravel_index(before, given.shape)
    for flips in _flips(given.shape):
        flipped = [given.shape[axis] - 1 - at if axis in flips else at for axis, at in enumerate(coordinates)]
        if digits := _digits(np.ravel_multi_index(flipped, given.shape), after, divisors):
            yield flips, digits


def _positions(flat: Array, values: Array) -> Array:
    at = np.flatnonzero(np.isin(flat, values))
    ordered: Array = at[np.argsort(flat[at])]
    return ordered


def _digits(before: Array, after: Array, divisors: Array) -> Digits | None:
    size, done, digits = int(divisors[-1]), 1, Digits()
    shifted = before // divisors[:, None]
    while done < size:
        for length in (int(n) for n in divisors[:0:-1] if size // done % n == 0):
            usable = size // divisors % length == 0
            agree = (shifted[usable] % length == after // done % length).all(axis=1)
            if agree.any():
                digits.insert(0, (int(divisors[usable][agree][0]), length))
                done *= length
                break
        else:
            return None
    ordered = sorted(digits)
    return digits if ordered[0][0] == 1 and all(s * n == t for (s, n), (t, _) in pairwise(ordered)) else None


def _ops(flips: Flips, digits: Digits, given: Shape, wanted: Shape) -> Ops:
    flip: Ops = [{"flip": list(flips) if len(flips) > 1 else flips[0]}] if flips else []
    merged: Digits = []
    for stride, length in digits:
        if merged and merged[-1][0] == stride * length:
            length *= merged.pop()[1]
        merged.append((stride, length))
    if (direct := _rearrange(merged, given, wanted)) is not None:
        return flip + direct
    flat, whole = (prod(given),), [(1, prod(given))]  # the axes do not nest, so go by way of a vector
    steps = (_rearrange(whole, given, flat), _rearrange(merged, flat, flat), _rearrange(whole, flat, wanted))
    return flip + [op for step in steps for op in step or []]


def _rearrange(digits: Digits, given: Shape, wanted: Shape) -> Ops | None:
    if len(digits) == 1 and given == wanted:
        return []
    pieces, place = [], prod(given)  # each is (stride in the source, stride in the result, length)
    for stride, length in digits:
        place //= length
        cuts = {1, length}
        for unit, shape in ((stride, given), (place, wanted)):
            inside = [edge for edge in _strides(shape) if unit < edge < unit * length]
            if any(edge % unit for edge in inside):
                return None
            cuts |= {edge // unit for edge in inside}
        if any(high % low for low, high in pairwise(sorted(cuts))):
            return None
        pieces += [(stride * low, place * low, high // low) for low, high in pairwise(sorted(cuts))]
    names = dict(zip(sorted(pieces, reverse=True), ascii_lowercase, strict=False))

    def groups(shape: Shape, side: int) -> list[list[tuple[int, int, int]]]:
        ordered = sorted(pieces, key=lambda piece: -piece[side])
        return [[p for p in ordered if s <= p[side] < s * n] for s, n in zip(_strides(shape), shape, strict=True)]

    def words(shape: Shape, side: int) -> str:
        spelled = (" ".join(names[piece] for piece in group) or "1" for group in groups(shape, side))
        return " ".join(f"({word})" if " " in word else word for word in spelled)

    pattern = f"{words(given, 0)} -> {words(wanted, 1)}".strip()
    sizes = {names[piece]: piece[2] for group in groups(given, 0) for piece in group[1:]}
    return [{"rearrange": {"pattern": pattern, "sizes": sizes} if sizes else pattern}]


_MAX_ALTERNATIVES = 3


def explain(parts: Sequence[Array], wanted: Array, coarse: bool = False) -> list[Ops]:
    """Find each list of ops that gives `wanted`. `coarse` values are so few that single ones recur by chance."""
    if not wanted.size or not all(part.size for part in parts):
        return []
    joins = list(_joins(parts))
    for join in joins:
        if alternatives := rearrangements(apply(join, parts), wanted):
            return [join + alternative for alternative in alternatives]
    for join in joins:
        joined = apply(join, parts)
        for choices in _selections(joined, wanted, coarse):
            alternatives = [
                join + ops + alternative
                for ops in choices
                for alternative in rearrangements(apply(ops, [joined]), wanted)
            ]
            if alternatives:
                return alternatives[:_MAX_ALTERNATIVES]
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
            for alternative in explain(
                [own.reshape(part.shape) for own, part in zip(labels, parts, strict=True)], line
            )[:1]:
                padding = wanted[line == 0]
                if not np.isfinite(padding).all():
                    return None
                alternative = _padded_with(alternative, float(padding[0])) if padding.size else alternative
                return alternative if np.array_equal(apply(alternative, parts), wanted) else None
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
    """Find the span that is not padding. The source may end in such slices too, so its own length is tried first."""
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
        return [list(range(start, start + len(asked))) for start in runs[:_MAX_ALTERNATIVES]]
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
