"""Which of the source's tensors each of the port's may come from, by fingerprints alone."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import nsmallest

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import Array, DType
from tf2torch.inference.like.fingerprints import Port, Source, fingerprint, hashed, is_vector, load, slice_digests
from tf2torch.inference.like.hints import Hints
from tf2torch.inference.like.readings import joined_by_recipes
from tf2torch.plan import build

Lead = tuple[Tensor, ...]  # several are joined, in this order

MAX_LEADS = 8
_WINDOW = 4  # a vector's slices are single values, which recur by chance, so they are taken a few at a time
_COMMON = 64  # a slice that so many tensors hold says nothing


def find_leads(source: Source, port: Port, hints: Hints) -> dict[str, list[Lead]]:
    telling = [key for key in port.tensors if key in port.telling]
    leads: dict[str, list[Lead]] = {
        key: [(t,) for t in likeliest(same_values(source, port, key), key, source, port, hints)] for key in telling
    }
    for dtype in port.dtypes(key for key in telling if not leads[key]):
        lacking = [key for key in telling if not leads[key] and port.tensors[key].dtype == dtype]
        sizes, joined = {port.tensors[key].size for key in lacking}, defaultdict(list)
        for value in (value for layer in source.layers for value in joined_by_recipes(layer)):
            if int(np.prod(value.shape)) in sizes:
                joined[fingerprint(load(value, dtype))].append(tuple(value.sources()))
        index = _SliceIndex([tensor for tensor in source.layer_of if tensor in source.telling], dtype)
        for key in lacking:
            found = [*joined[port.fingerprints[key]], *index.leads(port.load(key))]
            leads[key] = [lead for lead in dict.fromkeys(found) if hints.allow(lead, key)][:MAX_LEADS]
    return leads


def same_values(source: Source, port: Port, key: str) -> list[Tensor]:
    return source.holders.get((port.tensors[key].dtype, port.fingerprints[key]), [])


def likeliest(tensors: Iterable[Tensor], key: str, source: Source, port: Port, hints: Hints) -> list[Tensor]:
    """Names and order rank the candidates. They never decide."""
    words, place = _words(key), port.rank[key] / len(port.rank)

    def distance(tensor: Tensor) -> tuple[bool, int, float]:
        shared = len(words & _words(source.spellings[tensor]))
        return not hints.favour([tensor], key), -shared, abs(source.rank[tensor] / len(source.rank) - place)

    return nsmallest(MAX_LEADS, (tensor for tensor in tensors if hints.allow([tensor], key)), key=distance)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def _slicings(values: Array) -> Iterator[Array]:
    """The digests of its slices, for each way to cut it."""
    hashes = hashed(values).squeeze()
    yield hashes.sum(dtype=np.uint64).reshape(1)
    if is_vector(values.shape):
        if values.size >= _WINDOW:
            yield np.lib.stride_tricks.sliding_window_view(hashes, _WINDOW).sum(1, np.uint64)
        return
    yield from (slice_digests(hashes, axis) for axis in range(hashes.ndim))
    if hashes.ndim == 3:  # heads and their size, which torch keeps in one axis
        yield from (hashes.sum(axis, np.uint64).reshape(-1) for axis in (0, 2))


class _SliceIndex:
    """Finds tensors that share rows or columns: what was split, joined, cut down or padded."""

    def __init__(self, tensors: list[Tensor], dtype: DType) -> None:
        self._cuts: list[tuple[Tensor, int]] = []
        digests = [np.empty(0, np.uint64)]
        for tensor in tensors:
            for slicing in _slicings(load(build.source(tensor), dtype)):
                digests.append(np.unique(slicing[slicing != 0]))
                self._cuts.append((tensor, len(digests[-1])))
        every = np.concatenate(digests)
        order = np.argsort(every)
        self._digests = every[order]
        self._owners = np.repeat(np.arange(len(self._cuts)), [count for _, count in self._cuts])[order]

    def leads(self, values: Array) -> Iterator[Lead]:
        for slicing in _slicings(values):
            low, high = (np.searchsorted(self._digests, slicing, side) for side in ("left", "right"))
            positions: dict[int, list[int]] = defaultdict(list)
            for at in np.flatnonzero((low < high) & (high - low < _COMMON)).tolist():
                for cut in self._owners[low[at] : high[at]].tolist():
                    positions[cut].append(at)
            asked = len(np.unique(slicing))
            shared = {
                self._cuts[cut][0]: found
                for cut, found in positions.items()
                if 3 * len(np.unique(slicing[found])) >= min(asked, self._cuts[cut][1])
            }
            covered = [at for found in shared.values() for at in found]
            if len(shared) > 1 and 2 * len(set(covered)) > len(covered):  # parts, and not copies of each other
                yield tuple(sorted(shared, key=lambda tensor: np.median(shared[tensor])))
            else:
                yield from ((tensor,) for tensor in shared)
