"""The tensors of the source and of the port, with fingerprints of their values that do not depend on the layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tf2torch.checkpoint import Checkpoint, Node, Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.text import natural_key
from tf2torch.inference.proposal import Ops, steps_of
from tf2torch.inference.weight_groups import weight_groups
from tf2torch.mapping.patterns import Pattern, escape_path
from tf2torch.mapping.resolver import Resolver, Scope
from tf2torch.plan import build
from tf2torch.plan.blocked_copy import contiguous
from tf2torch.plan.expr import Expr, Held

_CHUNK = 1 << 16
_SAMPLE = 4096
_NAN = -1.2345678e38  # stands in for NaN, which equals nothing


class Fingerprint(NamedTuple):
    size: int
    digest: int


def load(value: Expr, dtype: DType | None = None) -> Array:
    """Read the values as floats, rounded as a port of this dtype would hold them."""
    array = contiguous(np.asarray(value.evaluate(boxes.whole(value.shape), lambda tensor, box: tensor.read(box))))
    with np.errstate(all="ignore"):
        array = array.astype(np.float32 if value.dtype.itemsize < 4 else array.dtype, copy=False)
        if dtype and dtype.kind == value.dtype.kind == "float" and dtype != value.dtype:
            array = array.astype(dtype.numpy).astype(np.float64 if dtype.itemsize == 8 else np.float32, copy=False)
    if array.dtype.kind != "f":
        return array.astype(np.float64)
    return np.where(np.isnan(array), _NAN, array) if array.size and np.isnan(array.min()) else array


def hashed(array: Array) -> Array:
    """A hash of each element. Sums of these are the same in any order."""
    flat, result = array.reshape(-1), np.empty(array.size, np.uint32)
    for start in range(0, array.size, _CHUNK):
        bits = result[start : start + _CHUNK]
        with np.errstate(over="ignore"):
            np.add(flat[start : start + _CHUNK], 0, out=bits.view(np.float32), casting="unsafe")  # -0 becomes 0
        for factor in (0x7FEB352D, 0x846CA68B):
            bits ^= bits >> 16
            bits *= np.uint32(factor)
        bits ^= bits >> 15
    return result.reshape(array.shape)


def fingerprint(array: Array) -> Fingerprint:
    return Fingerprint(array.size, int(hashed(array).sum(dtype=np.uint64)))


def slice_digests(hashes: Array, axis: int) -> Array:
    """A digest of each slice along the axis."""
    digests: Array = hashes.sum(tuple(other for other in range(hashes.ndim) if other != axis), np.uint64)
    return digests


def is_vector(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) <= 1


def is_distinctive(array: Array, dtype: DType) -> bool:
    """Whether an unrelated tensor would hardly hold these values. Zeros, ones and the like prove nothing."""
    if not array.size:
        return False
    flat = array.reshape(-1)
    distinct = np.unique(np.concatenate([flat[:: flat.size // _SAMPLE + 1], [flat.min(), flat.max()]]))
    if len(distinct) >= (2 if array.size >= 64 and not is_vector(array.shape) else 4):
        return True
    if len(distinct) < array.size or dtype.kind != "float":
        return False
    if dtype.itemsize < 4:
        return array.size > 2
    return not np.allclose(distinct, [float(f"{value:.3g}") for value in distinct], rtol=2e-7, atol=0)


def apply(ops: Ops, parts: Sequence[Array]) -> Array:
    """Run the mapping language's own ops on these arrays."""
    values: list[Expr] = [Held(part.shape, DTYPES[part.dtype.name], str(at), part) for at, part in enumerate(parts)]
    for step in steps_of(ops):
        values = step.apply(values, 1)
    return load(values[0])


_NUMERIC = ("float", "int", "bool")


def module_of(key: str) -> str:
    return key.rpartition(".")[0]


@dataclass(frozen=True)
class SourceScope:
    """A layer of the source, or a scope that holds a few."""

    scope: str
    node: Node


class PortIndex:
    """The port's tensors by their keys, with a fingerprint of each that holds numbers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors = {key: t for key, t in checkpoint.tensors.items() if t.role == "weight"}
        self.fingerprints: dict[str, Fingerprint] = {}
        self.distinctive: set[str] = set()
        self.modules: dict[str, list[str]] = defaultdict(list)
        for key, tensor in self.tensors.items():
            if tensor.dtype.kind in _NUMERIC and tensor.size:
                values = self.load(key)
                self.fingerprints[key] = fingerprint(values)
                self.modules[module_of(key)].append(key)
                if is_distinctive(values, tensor.dtype):
                    self.distinctive.add(key)
        self.rank = {key: at for at, key in enumerate(sorted(self.tensors, key=natural_key))}

    def load(self, key: str) -> Array:
        return load(build.source(self.tensors[key]))

    def dtypes(self, keys: Iterable[str]) -> list[DType]:
        return list(dict.fromkeys(self.tensors[key].dtype for key in keys))


class SourceIndex:
    """The source's weights by layer, and by the fingerprint that each would have in the port's dtypes."""

    def __init__(self, checkpoint: Checkpoint, dtypes: Iterable[DType]) -> None:
        self.checkpoint = checkpoint
        self._resolver = Resolver(checkpoint, {})
        self.spellings: dict[Tensor, str] = {}
        self.layer_of: dict[Tensor, SourceScope] = {}
        self.layers: dict[SourceScope, list[Tensor]] = {}
        for layer in weight_groups(checkpoint):
            place = SourceScope(layer.scope, self.find(layer.scope) or Node())
            self.spellings |= {tensor: spelled for spelled, tensor in layer.tensors.items()}
            numeric = [tensor for tensor in layer.tensors.values() if tensor.dtype.kind in _NUMERIC and tensor.size]
            self.layers.setdefault(place, []).extend(numeric)
            self.layer_of |= dict.fromkeys(numeric, place)
        in_order = sorted(self.spellings, key=lambda tensor: natural_key(self.spellings[tensor]))
        self.rank = {tensor: at for at, tensor in enumerate(in_order)}

        self.holders: dict[tuple[DType, Fingerprint], list[Tensor]] = defaultdict(list)
        self.distinctive: set[Tensor] = set()
        dtypes = list(dtypes)
        for tensor in self.layer_of:
            values = load(build.source(tensor))
            exact = fingerprint(values)
            if is_distinctive(values, tensor.dtype):
                self.distinctive.add(tensor)
            for dtype in dtypes:
                rounded = fingerprint(load(build.source(tensor), dtype)) if rounds(tensor.dtype, dtype) else exact
                self.holders[dtype, rounded].append(tensor)

    def find(self, path: str) -> Node | None:
        """The node that a rule with this `from` would take."""
        matches = next(self._resolver.matches(Pattern(escape_path(path) or "."), Scope()), [])
        return matches[0].node if len(matches) == 1 else None

    def enclosing(self, layer: SourceScope, levels: int) -> list[SourceScope]:
        """The scopes around a layer, the outermost first."""
        route = self.checkpoint.split(layer.scope)
        scopes = [self.checkpoint.separator.join(route[:-up]) for up in range(min(levels, len(route) - 1), 0, -1)]
        return [SourceScope(scope, node) for scope in scopes if (node := self.find(scope))]


def rounds(given: DType, wanted: DType) -> bool:
    return given.kind == wanted.kind == "float" and given != wanted and wanted.itemsize <= given.itemsize
