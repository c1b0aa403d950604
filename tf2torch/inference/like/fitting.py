"""Fits: explanations of a module of the port by a layer of the source, and the search for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import Array
from tf2torch.inference.like.fingerprints import PortIndex, SourceScope, apply, is_vector, load, module_of
from tf2torch.inference.like.readings import Reading, Readings, read
from tf2torch.inference.like.retrieval import Retrieval, Sources
from tf2torch.inference.like.transforms import explain, follow, reshaping
from tf2torch.inference.proposal import FlatRule, Ops, layer_rule, tensor_rule
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan import build
from tf2torch.plan.expr import Expr

_PLAIN_COST = 8.0  # a recipe with a few ops reads better than a rule for each tensor; one that must be undone does not


@dataclass
class TensorMatch:
    """How one tensor of the port can be made from the source."""

    name: str  # what the recipe calls it
    sources: tuple[Tensor, ...]
    alternatives: list[Ops]  # each gives the port's values, and the first is the simplest
    distinctive: bool = False  # its own values prove where it came from
    ambiguity: str = ""
    unconfirmed: bool = False  # it rests on a hint, or is a counter, so the port's values may differ


@dataclass(eq=False)
class Fit:
    """One explanation of some tensors of a module, usually by one recipe from one layer."""

    reading: Reading | None  # without one, each tensor gets a rule of its own
    module: str
    matches: dict[str, TensorMatch] = field(default_factory=dict)  # by the port's keys

    @property
    def evidence(self) -> int:
        return sum(bool(match.sources) for match in self.matches.values())

    @property
    def rank(self) -> tuple[int, int, int, float]:
        """Sort the best fit first."""
        certain = sum(bool(match.sources) and not match.ambiguity for match in self.matches.values())
        return -certain, -self.evidence, -len(self.matches), self._cost()

    @property
    def is_exact(self) -> bool:
        """Whether a recipe wrote all that it has, as it is, so that no other fit need be tried."""
        return (
            self.reading is not None
            and self.evidence == len(self.reading.values) - len(self.reading.supplied)
            and not any(match.ambiguity or match.unconfirmed for match in self.matches.values() if match.sources)
            and not self._cost()
        )

    def _cost(self) -> float:
        if self.reading is None:
            return _PLAIN_COST
        ops = [op for match in self.matches.values() for op in match.alternatives[0] if "cast" not in op]
        undone = any(isinstance(op.get("rearrange"), str) for op in ops)
        renamed = sum(1 + key.count(".") - self.module.count(".") for key in self._renames(self.matches).values())
        return min(len(ops) + renamed / 4, _PLAIN_COST - 1) + (_PLAIN_COST if undone else 0)

    def _renames(self, keys: Collection[str]) -> dict[str, str]:
        return {self.matches[key].name: key for key in keys if self.matches[key].name != self._within(key)}

    def _within(self, key: str) -> str:
        return key[len(self.module) + 1 :] if self.module else key

    def rules(self, keys: Collection[str], spellings: Mapping[Tensor, str], alternative: int = 0) -> list[FlatRule]:
        """The rules that write these keys, and no others."""
        chosen = {key: match for key, match in self.matches.items() if key in keys}
        ops = {key: match.alternatives[min(alternative, len(match.alternatives) - 1)] for key, match in chosen.items()}
        if self.reading is None:
            return [
                tensor_rule([spellings[t] for t in match.sources], [key], ops[key]) for key, match in chosen.items()
            ]
        reading, written = self.reading, {match.name for match in chosen.values()}
        omitted = [name for name in reading.values if name not in written]
        # Ops for the whole layer pass over a counter.
        shaped = [ops[key] for key, match in chosen.items() if match.sources or reading.values[match.name][0].shape]
        by_name = {match.name: ops[key] for key, match in chosen.items() if ops[key]}
        renames = _shortened({name: self._within(key) for name, key in self._renames(chosen).items()}, written)
        layer_ops = shaped[0] if shaped and all(own == shaped[0] for own in shaped) else by_name
        scopes = [place.scope for place in reading.places]
        return [layer_rule(scopes, [self.module], reading.recipe, reading.options, omitted, renames, layer_ops)]


def _shortened(renames: dict[str, str], written: Collection[str]) -> dict[str, str]:
    """Rename a submodule once, where all of its tensors move together."""
    short = {}
    for name, new in renames.items():
        part, new_part = name.rpartition(".")[0], new.rpartition(".")[0]
        inside = [other for other in written if other.startswith(f"{part}.")]
        together = part and new_part and all(renames.get(other) == new_part + other[len(part) :] for other in inside)
        short[part if together else name] = new_part if together else new
    return short


SYMMETRIC = "its values repeat or are symmetric, so they fit more than one layout"
UNIFORM = "its values are too uniform to show the layout"


@dataclass
class _Leader:
    name: str
    outlines: list[Array]  # shapes without memory
    alternatives: list[Ops]


class LayerMatcher:
    """Matches the tensors of one layer in turn. Distinctive ones lead, and the others follow their layout."""

    def __init__(self, port: PortIndex, bias_axes: Sequence[int] = ()) -> None:
        """Without a recipe there are no `bias_axes`, and a bias may run along any axis of its kernel."""
        self._port = port
        self._bias_axes = bias_axes
        self._leaders: list[_Leader] = []

    def match(self, name: str, values: Sequence[Expr], key: str) -> TensorMatch | None:
        tensor, distinctive = self._port.tensors[key], key in self._port.distinctive
        sources = tuple(dict.fromkeys(source for value in values for source in value.sources()))
        if not sources and not values[0].shape:  # num_batches_tracked
            return None if tensor.shape else TensorMatch(name, (), [[]], unconfirmed=True)
        if len({value.dtype for value in values}) > 1:
            return None
        parts, wanted = [load(value, tensor.dtype) for value in values], self._port.load(key)
        alternatives, ambiguity = [], SYMMETRIC
        if all(is_vector(array.shape) for array in (*parts, wanted)):
            alternatives = self._follow(name, parts, wanted, distinctive)
        elif (
            not distinctive and len(parts) == 1 and parts[0].shape == wanted.shape and np.array_equal(parts[0], wanted)
        ):
            alternatives, ambiguity = [[]], UNIFORM
        if distinctive and len(alternatives) != 1:
            alternatives = explain(parts, wanted, coarse=min(tensor.dtype.itemsize, values[0].dtype.itemsize) < 4)
        if not alternatives:
            return None
        if distinctive:
            self._leaders.append(_Leader(name, [np.broadcast_to(0, part.shape) for part in parts], alternatives))
        ambiguity = ambiguity if len(alternatives) > 1 or ambiguity == UNIFORM else ""
        return TensorMatch(
            name,
            sources,
            [ops + self._cast(values, key) for ops in alternatives],
            distinctive and bool(sources),
            ambiguity,
        )

    def trust(self, name: str, values: Sequence[Expr], key: str) -> TensorMatch | None:
        """Match by shape alone, for a pair that is trusted by a hint."""
        given, wanted = values[0].shape, self._port.tensors[key].shape
        as_it_is = given == wanted and bool(self._bias_axes)
        is_a_line = is_vector(given) and is_vector(wanted) and np.prod(given) == np.prod(wanted)
        if len(values) > 1 or not (as_it_is or is_a_line):
            return None
        ops = reshaping(given, wanted) + self._cast(values, key)
        return TensorMatch(name, tuple(values[0].sources()), [ops], unconfirmed=True)

    def _cast(self, values: Sequence[Expr], key: str) -> Ops:
        dtype = self._port.tensors[key].dtype
        return [] if values[0].dtype == dtype else [{"cast": dtype.name}]

    def _follow(self, name: str, parts: list[Array], wanted: Array, distinctive: bool) -> list[Ops]:
        """A bias of zeros cannot show that its units were reordered or cut, but its kernel does."""
        part = name.rpartition(".")[0]
        leaders = [leader for leader in self._leaders if leader.name.rpartition(".")[0] == part]
        leader = next((leader for leader in leaders if len(leader.outlines) == len(parts)), None)
        if leader is None and distinctive:
            return []
        if leader is None or leader.alternatives == [[]]:
            if len(parts) > 1 or parts[0].size != wanted.size:
                return []
            ops = reshaping(parts[0].shape, wanted.shape)
            return [ops] if np.array_equal(apply(ops, parts), wanted) else []
        rank = leader.outlines[0].ndim
        axes = [axis for axis in range(rank) if axis in self._bias_axes or not self._bias_axes]
        alternatives: list[Ops] = []
        for lead_ops in leader.alternatives:
            for axis in axes:
                found = follow(lead_ops, leader.outlines, axis, parts, wanted)
                if found is not None and found not in alternatives:
                    alternatives.append(found)
        return alternatives


_MAX_OF_A_LAYER = 16  # a scope with more tensors is a heap of many layers' tensors
_LEVELS = 3  # from a cell up to its Bidirectional layer


class FitSearch:
    """Turns candidates into fits: by each recipe that may apply, and failing that by plain ops on each tensor."""

    def __init__(self, retrieval: Retrieval) -> None:
        self._retrieval, self._source, self._port = retrieval, retrieval.source, retrieval.port
        self._keys_of: dict[Tensor, list[str]] = defaultdict(list)
        for key, candidates in retrieval.candidates.items():
            for tensor in dict.fromkeys(tensor for sources in candidates for tensor in sources):
                self._keys_of[tensor].append(key)
        self._readings = Readings()
        self._tried: set[tuple[object, ...]] = set()
        self._explained: set[tuple[str, frozenset[Tensor]]] = set()

    def of_distinctive_keys(self) -> Iterator[Fit]:
        """The fits of the keys that have candidates, or that a hint pairs with a layer."""
        candidates = self._retrieval.candidates
        keys = sorted(candidates, key=lambda key: -len(self._port.tensors[key].shape))  # kernels show the most
        # A recurrent module's first layer comes first, since one rule from there may take all of them.
        for key in sorted(keys, key=lambda key: "_l0" not in key or key.endswith("_reverse")):
            for sources in candidates[key]:
                yield from self._fits(sources, key)
        for constraint in self._retrieval.constraints:
            if constraint.is_pair:
                for key in sorted(constraint.keys):
                    yield from self._fits((min(constraint.tensors, key=self._source.rank.__getitem__),), key)

    def of_uniform_keys(self, settled: Collection[str], used: Collection[Tensor]) -> Iterator[Fit]:
        """The fits of layers that hold only zeros and ones. They stay candidates, unless a hint chooses one."""
        for key in self._port.fingerprints:
            if key not in settled and key not in self._port.distinctive:
                spare = [tensor for tensor in self._retrieval.same_values(key) if tensor not in used]
                for tensor in self._retrieval.likeliest(spare, key):
                    yield from self._fits((tensor,), key)

    def _fits(self, sources: Sources, key: str) -> list[Fit]:
        """The fits of this key that have not been returned yet."""
        if (key, frozenset(sources)) in self._explained:
            return []
        layers, found = tuple(dict.fromkeys(self._source.layer_of[tensor] for tensor in sources)), []
        for fit in self._by_recipes(layers, key):
            found.append(fit)
            if fit.is_exact and key in fit.matches:
                self._explained |= {(key, frozenset(match.sources)) for key, match in fit.matches.items()}
                break
        else:
            if self._is_new(layers, module_of(key)):
                found += self._by_plain_ops(layers, module_of(key))
        return [fit for fit in found if fit.evidence]

    def _is_new(self, *attempt: object) -> bool:
        is_new = attempt not in self._tried
        self._tried.add(attempt)
        return is_new

    def _by_recipes(self, layers: Sequence[SourceScope], key: str) -> Iterator[Fit]:
        scopes = [
            r for place in self._source.enclosing(layers[0], _LEVELS) for r in self._readings.of_scope(place, key)
        ]
        own = self._readings.of_layers(layers, key)
        shape = self._port.tensors[key].shape
        own.sort(key=lambda reading: not any(values[0].shape == shape for values in reading.values.values()))
        for reading in [*scopes, *own]:
            depth = 3 if any("." in name for name in reading.values) else 1
            route = key.split(".")
            for module in (".".join(route[:-up]) for up in range(1, min(depth, len(route)) + 1)):
                if not self._is_new(tuple(reading.places), module, reading.recipe, str(reading.options)):
                    continue
                fit = self._by_recipe(reading, module)
                wanted = [name for name in reading.values if "weight" in name]
                if len(wanted) == 1 or {match.name for match in fit.matches.values()}.issuperset(wanted):
                    yield from self._after_flatten(fit)
                    yield fit

    def _after_flatten(self, fit: Fit) -> Iterator[Fit]:
        """A Dense whose inputs are regrouped may be what `flatten` describes."""
        if fit.reading is None or fit.reading.recipe != "dense":
            return
        given = [op.get("rearrange") for match in fit.matches.values() for op in match.alternatives[0]]
        for channels in [size for op in given if isinstance(op, dict) for size in op["sizes"].values()]:
            if reading := read(fit.reading.places, "dense", {"flatten": channels}):
                yield self._by_recipe(reading, fit.module)

    def _by_recipe(self, reading: Reading, module: str) -> Fit:
        fit, matcher = Fit(reading, module), LayerMatcher(self._port, reading.bias_axes)

        def order(name: str) -> tuple[bool, bool, bool]:
            value = reading.values[name][0]
            return (
                self._source.distinctive.isdisjoint(value.sources()),
                name in reading.supplied,
                is_vector(value.shape),
            )

        for name in sorted(reading.values, key=order):
            values = reading.values[name]
            sources = [tensor for value in values for tensor in value.sources()]
            usual, others = self._keys_for(name, sources, fit)
            match = matcher.match(name, values, usual) if usual else None
            found = {usual: match} if match else {k: m for k in others if (m := matcher.match(name, values, k))}
            # A hint that names the layer is trusted for its recipe too, unless the values speak against that.
            is_open = not found or (match and match.ambiguity and all("cast" in op for op in match.alternatives[0]))
            if (
                is_open
                and self._retrieval.is_trusted(sources, usual)
                and (trusted := matcher.trust(name, values, usual))
            ):
                found = {usual: trusted}
            if len(found) == 1:
                fit.matches |= found
        return fit

    def _keys_for(self, name: str, sources: list[Tensor], fit: Fit) -> tuple[str, list[str]]:
        """The key that torch would give this tensor, and those that it may have been renamed to."""
        part, _, leaf = name.rpartition(".")
        moved = (module_of(key) for key, match in fit.matches.items() if match.name.rpartition(".")[0] == part)
        module = next(moved, join_keys(fit.module, part))
        if self._source.distinctive.isdisjoint(sources):
            # Only a recurrent layer's two biases can trade places and mean the same.
            others = [join_keys(module, leaf.replace("bias_hh", "bias_ih"))] if not sources else []
        else:
            retrieved = dict.fromkeys(key for tensor in sources for key in self._keys_of.get(tensor, ()))
            below = f"{fit.module}." if fit.module else ""
            others = [key for key in retrieved if (key.startswith(below) if part else module_of(key) == module)]

        def is_free(key: str) -> bool:
            return (
                key in self._port.fingerprints and key not in fit.matches and self._retrieval.is_allowed(sources, key)
            )

        usual = join_keys(module, leaf)
        return usual if is_free(usual) else "", [key for key in others if key != usual and is_free(key)]

    def _by_plain_ops(self, layers: Sequence[SourceScope], module: str) -> list[Fit]:
        fit, matcher, ties = Fit(None, module), LayerMatcher(self._port), []
        held = {tensor for layer in layers for tensor in self._source.layers[layer]}
        keys = sorted(self._port.modules[module], key=lambda key: is_vector(self._port.tensors[key].shape))
        for key in keys:
            candidates = filter(held.issuperset, self._retrieval.candidates.get(key, ()))
            found = [match for own in candidates if (match := matcher.match("", [*map(build.source, own)], key))]
            if found:
                fit.matches[key] = found[0]
                ties += [(key, match) for match in found[1:]]
        spare = held - {tensor for match in fit.matches.values() for tensor in match.sources}
        unmatched = [key for key in keys if key not in fit.matches]
        followers = [(key, match) for key in unmatched for match in self._followers(key, spare, layers, matcher)]

        # A uniform tensor goes with its layer only if this module took all of the layer's distinctive ones.
        unplaced = spare - {tensor for _, match in followers for tensor in match.sources}
        is_whole = len(held) <= _MAX_OF_A_LAYER * len(layers) and self._source.distinctive.isdisjoint(unplaced)
        alone = []
        for key, match in followers:
            if is_whole and sum(key == k or match.sources == m.sources for k, m in followers) == 1:
                fit.matches[key] = match
            else:
                alone.append(Fit(None, module, {key: match}))
        return [fit, *(Fit(None, module, fit.matches | {key: match}) for key, match in ties), *alone]

    def _followers(
        self, key: str, spare: set[Tensor], layers: Sequence[SourceScope], matcher: LayerMatcher
    ) -> Iterator[TensorMatch]:
        """Match a key that retrieval could not place to the layers' spare tensors."""
        source, retrieval = self._source, self._retrieval
        if len(spare) > _MAX_OF_A_LAYER * len(layers):
            alike = [*retrieval.same_values(key), *retrieval.paired_by_hint(key)]
            spare = set(retrieval.likeliest(spare.intersection(alike), key))
        by_name = defaultdict(list)
        for tensor in sorted(spare, key=lambda t: (layers.index(source.layer_of[t]), source.rank[t])):
            by_name[source.checkpoint.split(source.spellings[tensor])[-1]].append(tensor)
        for sources in by_name.values():
            if len(sources) == len(layers) and retrieval.is_allowed(sources, key):
                values = [build.source(tensor) for tensor in sources]
                match = matcher.match("", values, key)
                if not match and retrieval.is_trusted(sources, key):
                    match = matcher.trust("", values, key)
                if match:
                    yield match
