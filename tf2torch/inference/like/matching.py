"""Match the tensors of one layer, one after another. Those with telling values lead, and the others follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.inference.like.fingerprints import Port, apply, is_vector, load
from tf2torch.inference.like.fit import Match
from tf2torch.inference.like.transforms import explain, follow, reshaping
from tf2torch.inference.proposal import Ops
from tf2torch.plan.expr import Expr

SYMMETRIC = "its values repeat or are symmetric, so they fit more than one layout"
UNTELLING = "its values are too uniform to show the layout"


@dataclass
class _Leader:
    name: str
    outlines: list[Array]  # shapes without memory
    ways: list[Ops]


class Matcher:
    def __init__(self, port: Port, bias_axes: Sequence[int] = ()) -> None:
        """Without a recipe there are no `bias_axes`, and a bias may run along any axis of its kernel."""
        self._port = port
        self._bias_axes = bias_axes
        self._leaders: list[_Leader] = []

    def match(self, name: str, values: Sequence[Expr], key: str) -> Match | None:
        tensor, telling = self._port.tensors[key], key in self._port.telling
        sources = tuple(dict.fromkeys(source for value in values for source in value.sources()))
        if not sources and not values[0].shape:  # num_batches_tracked
            return None if tensor.shape else Match(name, (), [[]], unconfirmed=True)
        if len({value.dtype for value in values}) > 1:
            return None
        parts, wanted = [load(value, tensor.dtype) for value in values], self._port.load(key)
        ways, doubt = [], SYMMETRIC
        if all(is_vector(array.shape) for array in (*parts, wanted)):
            ways = self._follow(name, parts, wanted, telling)
        elif not telling and len(parts) == 1 and parts[0].shape == wanted.shape and np.array_equal(parts[0], wanted):
            ways, doubt = [[]], UNTELLING
        if telling and len(ways) != 1:
            ways = explain(parts, wanted, coarse=min(tensor.dtype.itemsize, values[0].dtype.itemsize) < 4)
        if not ways:
            return None
        if telling:
            self._leaders.append(_Leader(name, [np.broadcast_to(0, part.shape) for part in parts], ways))
        doubt = doubt if len(ways) > 1 or doubt == UNTELLING else ""
        return Match(name, sources, [way + self._cast(values, key) for way in ways], telling and bool(sources), doubt)

    def trust(self, name: str, values: Sequence[Expr], key: str) -> Match | None:
        """A match by shape alone, for a pair that a hint vouches for."""
        given, wanted = values[0].shape, self._port.tensors[key].shape
        as_it_is = given == wanted and bool(self._bias_axes)
        is_a_line = is_vector(given) and is_vector(wanted) and np.prod(given) == np.prod(wanted)
        if len(values) > 1 or not (as_it_is or is_a_line):
            return None
        ops = reshaping(given, wanted) + self._cast(values, key)
        return Match(name, tuple(values[0].sources()), [ops], unconfirmed=True)

    def _cast(self, values: Sequence[Expr], key: str) -> Ops:
        dtype = self._port.tensors[key].dtype
        return [] if values[0].dtype == dtype else [{"cast": dtype.name}]

    def _follow(self, name: str, parts: list[Array], wanted: Array, telling: bool) -> list[Ops]:
        """A bias of zeros cannot show that its units were reordered or cut, but its kernel does."""
        part = name.rpartition(".")[0]
        leaders = [leader for leader in self._leaders if leader.name.rpartition(".")[0] == part]
        leader = next((leader for leader in leaders if len(leader.outlines) == len(parts)), None)
        if leader is None and telling:
            return []
        if leader is None or leader.ways == [[]]:
            if len(parts) > 1 or parts[0].size != wanted.size:
                return []
            ops = reshaping(parts[0].shape, wanted.shape)
            return [ops] if np.array_equal(apply(ops, parts), wanted) else []
        rank = leader.outlines[0].ndim
        axes = [axis for axis in range(rank) if axis in self._bias_axes or not self._bias_axes]
        ways: list[Ops] = []
        for lead_ops in leader.ways:
            for axis in axes:
                found = follow(lead_ops, leader.outlines, axis, parts, wanted)
                ways += [found] if found is not None and found not in ways else []
        return ways
