"""Candidate retrieval: which of the source's tensors each of the port's may come from, by fingerprints and hints."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from heapq import nsmallest
from typing import NamedTuple

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import Array, DType
from tf2torch.inference.hints import Hint
from tf2torch.inference.like.fingerprints import (
    PortIndex,
    SourceIndex,
    fingerprint,
    hashed,
    is_vector,
    load,
    module_of,
    slice_digests,
)
from tf2torch.inference.like.readings import joined_by_recipes
from tf2torch.plan import build

Sources = tuple[Tensor, ...]  # several are joined, in this order

MAX_CANDIDATES = 8
_WINDOW = 4  # a vector's slices are single values, which recur by chance, so they are taken a few at a time
_COMMON = 64  # a slice that so many tensors hold says nothing
_MAX_MODULES_OF_A_LAYER = 4  # attention's projections


class Constraint(NamedTuple):
    hint: Hint
    tensors: frozenset[Tensor]
    keys: frozenset[str]
    is_pair: bool  # it names one tensor or layer on each side, and not a subtree


class Retrieval:
    """The candidates for each key of the port, within what the hints allow. Nothing changes once it is built."""

    def __init__(self, source: SourceIndex, port: PortIndex, hints: Sequence[Hint]) -> None:
        self.source, self.port = source, port
        self.constraints = [self._constraint(hint) for hint in hints]
        self._narrowest: dict[Tensor, list[Constraint]] = {}
        self._paired: dict[str, set[Tensor]] = {}
        for constraint in sorted(self.constraints, key=lambda constraint: len(constraint.tensors)):
            for tensor in constraint.tensors:
                narrowest = self._narrowest.setdefault(tensor, [])
                if not narrowest or narrowest[0].tensors == constraint.tensors:
                    narrowest.append(constraint)
            if constraint.is_pair:
                for key in constraint.keys:
                    self._paired.setdefault(key, set()).update(constraint.tensors)
        self.candidates = self._find_candidates()

    def same_values(self, key: str) -> list[Tensor]:
        """The source's tensors that hold this key's values, in any layout."""
        return self.source.holders.get((self.port.tensors[key].dtype, self.port.fingerprints[key]), [])

    def likeliest(self, tensors: Iterable[Tensor], key: str) -> list[Tensor]:
        """Names and order rank the candidates. They never decide."""
        source, words, place = self.source, _words(key), self.port.rank[key] / len(self.port.rank)

        def distance(tensor: Tensor) -> tuple[bool, int, float]:
            shared = len(words & _words(source.spellings[tensor]))
            return not self.is_hinted([tensor], key), -shared, abs(source.rank[tensor] / len(source.rank) - place)

        return nsmallest(MAX_CANDIDATES, (tensor for tensor in tensors if self.is_allowed([tensor], key)), key=distance)

    def is_hinted(self, tensors: Collection[Tensor], key: str) -> bool:
        return any(key in constraint.keys for tensor in tensors for constraint in self._narrowest.get(tensor, ()))

    def is_allowed(self, tensors: Collection[Tensor], key: str) -> bool:
        """A hinted subtree stays within its counterpart. A hinted layer may also be tied to keys elsewhere."""
        if tensors and key in self._paired and self._paired[key].isdisjoint(tensors):
            return False
        held = (self._narrowest[tensor] for tensor in tensors if tensor in self._narrowest)
        return all(any(each.is_pair or key in each.keys for each in constraints) for constraints in held)

    def paired_by_hint(self, key: str) -> set[Tensor]:
        return self._paired.get(key, set())

    def is_trusted(self, tensors: Collection[Tensor], key: str) -> bool:
        """Whether a hint pairs these tensors with the key, so that the values need not confirm it."""
        return bool(tensors) and self.paired_by_hint(key).issuperset(tensors)

    def _constraint(self, hint: Hint) -> Constraint:
        source = self.source
        weights = [(layer.scope, tensor) for tensor, layer in source.layer_of.items()]
        weights += [(source.spellings[tensor], tensor) for tensor in source.layer_of]
        tensors, keys = hint.resolve(source.checkpoint, weights, self.port.fingerprints, "port")
        layers, modules = {source.layer_of[tensor] for tensor in tensors}, {module_of(key) for key in keys}
        is_pair = len(layers) == 1 and len(modules) <= min(len(tensors), _MAX_MODULES_OF_A_LAYER)
        return Constraint(hint, tensors, keys, is_pair)

    def _find_candidates(self) -> dict[str, list[Sources]]:
        """Only distinctive keys get candidates: tensors with the same values, or else with slices in common."""
        source, port = self.source, self.port
        keys = [key for key in port.tensors if key in port.distinctive]
        found: dict[str, list[Sources]] = {
            key: [(t,) for t in self.likeliest(self.same_values(key), key)] for key in keys
        }
        for dtype in port.dtypes(key for key in keys if not found[key]):
            lacking = [key for key in keys if not found[key] and port.tensors[key].dtype == dtype]
            sizes, joined = {port.tensors[key].size for key in lacking}, defaultdict(list)
            for value in (value for layer in source.layers for value in joined_by_recipes(layer)):
                if int(np.prod(value.shape)) in sizes:
                    joined[fingerprint(load(value, dtype))].append(tuple(value.sources()))
            index = _SliceIndex([tensor for tensor in source.layer_of if tensor in source.distinctive], dtype)
            for key in lacking:
                similar = dict.fromkeys([*joined[port.fingerprints[key]], *index.search(port.load(key))])
                found[key] = [sources for sources in similar if self.is_allowed(sources, key)][:MAX_CANDIDATES]
        return found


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

    def search(self, values: Array) -> Iterator[Sources]:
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
