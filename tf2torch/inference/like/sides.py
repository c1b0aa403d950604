"""The source and the port, each with what one reading of its values shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tf2torch.checkpoint import Checkpoint, Node, Tensor
from tf2torch.common.dtypes import Array, DType
from tf2torch.common.text import natural_key
from tf2torch.inference.like.values import Fingerprint, fingerprint, is_telling, load
from tf2torch.inference.source_layers import source_layers
from tf2torch.mapping.patterns import Pattern, escape_path
from tf2torch.mapping.resolver import Resolver, Scope
from tf2torch.plan import build

_NUMERIC = ("float", "int", "bool")


def module_of(key: str) -> str:
    return key.rpartition(".")[0]


@dataclass(frozen=True)
class Place:
    """A layer of the source, or a scope that holds a few."""

    scope: str
    node: Node


class Port:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors = {key: t for key, t in checkpoint.tensors.items() if t.role == "weight"}
        self.fingerprints: dict[str, Fingerprint] = {}
        self.telling: set[str] = set()
        self.modules: dict[str, list[str]] = defaultdict(list)
        for key, tensor in self.tensors.items():
            if tensor.dtype.kind in _NUMERIC and tensor.size:
                values = self.load(key)
                self.fingerprints[key] = fingerprint(values)
                self.modules[module_of(key)].append(key)
                if is_telling(values, tensor.dtype):
                    self.telling.add(key)
        self.rank = {key: at for at, key in enumerate(sorted(self.tensors, key=natural_key))}

    def load(self, key: str) -> Array:
        return load(build.source(self.tensors[key]))

    def dtypes(self, keys: Iterable[str]) -> list[DType]:
        return list(dict.fromkeys(self.tensors[key].dtype for key in keys))


class Source:
    def __init__(self, checkpoint: Checkpoint, dtypes: Iterable[DType]) -> None:
        self.checkpoint = checkpoint
        self._resolver = Resolver(checkpoint, {})
        self.spellings: dict[Tensor, str] = {}
        self.layer_of: dict[Tensor, Place] = {}
        self.layers: dict[Place, list[Tensor]] = {}
        for layer in source_layers(checkpoint):
            place = Place(layer.scope, self.find(layer.scope) or Node())
            self.spellings |= {tensor: spelled for spelled, tensor in layer.tensors.items()}
            numeric = [tensor for tensor in layer.tensors.values() if tensor.dtype.kind in _NUMERIC and tensor.size]
            self.layers.setdefault(place, []).extend(numeric)
            self.layer_of |= dict.fromkeys(numeric, place)
        in_order = sorted(self.spellings, key=lambda tensor: natural_key(self.spellings[tensor]))
        self.rank = {tensor: at for at, tensor in enumerate(in_order)}

        self.holders: dict[tuple[DType, Fingerprint], list[Tensor]] = defaultdict(list)
        self.telling: set[Tensor] = set()
        dtypes = list(dtypes)
        for tensor in self.layer_of:
            values = load(build.source(tensor))
            exact = fingerprint(values)
            if is_telling(values, tensor.dtype):
                self.telling.add(tensor)
            for dtype in dtypes:
                rounded = fingerprint(load(build.source(tensor), dtype)) if rounds(tensor.dtype, dtype) else exact
                self.holders[dtype, rounded].append(tensor)

    def find(self, path: str) -> Node | None:
        """What a rule with this `from` would take."""
        matches = next(self._resolver.matches(Pattern(escape_path(path) or "."), Scope()), [])
        return matches[0].node if len(matches) == 1 else None

    def enclosing(self, layer: Place, levels: int) -> list[Place]:
        """The scopes around a layer, the outermost first."""
        route = self.checkpoint.split(layer.scope)
        scopes = [self.checkpoint.separator.join(route[:-up]) for up in range(min(levels, len(route) - 1), 0, -1)]
        return [Place(scope, node) for scope in scopes if (node := self.find(scope))]


def rounds(given: DType, wanted: DType) -> bool:
    return given.kind == wanted.kind == "float" and given != wanted and wanted.itemsize <= given.itemsize
