"""Fit a module of the port to a layer of the source: try the recipes, and then plain ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tf2torch.checkpoint import Tensor
from tf2torch.inference.like.fingerprints import Place, Port, Source, is_vector, module_of
from tf2torch.inference.like.fit import Fit, Match
from tf2torch.inference.like.hints import Hints
from tf2torch.inference.like.matching import Matcher
from tf2torch.inference.like.readings import Reading, Readings, read
from tf2torch.inference.like.retrieval import Lead, likeliest, same_values
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan import build

_MAX_OF_A_LAYER = 16  # a scope with more tensors is a heap of many layers' tensors


@dataclass
class PlainFitter:
    source: Source
    port: Port
    hints: Hints
    leads: dict[str, list[Lead]]

    def fits(self, layers: Sequence[Place], module: str) -> list[Fit]:
        fit, matcher, rivals = Fit(None, module), Matcher(self.port), []
        held = {tensor for layer in layers for tensor in self.source.layers[layer]}
        keys = sorted(self.port.modules[module], key=lambda key: is_vector(self.port.tensors[key].shape))
        for key in keys:
            leads = [lead for lead in self.leads.get(key, ()) if held.issuperset(lead)]
            found = [match for lead in leads if (match := matcher.match("", [*map(build.source, lead)], key))]
            fit.matches |= {key: found[0]} if found else {}
            rivals += [(key, match) for match in found[1:]]
        spare = held - {tensor for match in fit.matches.values() for tensor in match.sources}
        untraced = [key for key in keys if key not in fit.matches]
        followers = [(key, match) for key in untraced for match in self._follow(key, spare, layers, matcher)]

        # The layer vouches for its other tensors only if this module took all of it that can be traced.
        unplaced = spare - {tensor for _, match in followers for tensor in match.sources}
        is_whole = len(held) <= _MAX_OF_A_LAYER * len(layers) and self.source.telling.isdisjoint(unplaced)
        alone = []
        for key, match in followers:
            if is_whole and sum(key == k or match.sources == m.sources for k, m in followers) == 1:
                fit.matches[key] = match
            else:
                alone.append(Fit(None, module, {key: match}))
        return [fit, *(Fit(None, module, fit.matches | {key: match}) for key, match in rivals), *alone]

    def _follow(self, key: str, spare: set[Tensor], layers: Sequence[Place], matcher: Matcher) -> Iterator[Match]:
        if len(spare) > _MAX_OF_A_LAYER * len(layers):
            alike = [*same_values(self.source, self.port, key), *self.hints.named_for(key)]
            spare = set(likeliest(spare.intersection(alike), key, self.source, self.port, self.hints))
        by_name = defaultdict(list)
        for tensor in sorted(spare, key=lambda t: (layers.index(self.source.layer_of[t]), self.source.rank[t])):
            by_name[self.source.checkpoint.split(self.source.spellings[tensor])[-1]].append(tensor)
        for lead in (lead for lead in by_name.values() if len(lead) == len(layers) and self.hints.allow(lead, key)):
            values = [build.source(tensor) for tensor in lead]
            match = matcher.match("", values, key)
            if match := match or (matcher.trust("", values, key) if self.hints.vouch(lead, key) else None):
                yield match


_LEVELS = 3  # from a cell up to its Bidirectional layer


class Fitter:
    def __init__(self, source: Source, port: Port, hints: Hints, leads: dict[str, list[Lead]]) -> None:
        self._source, self._port, self._hints = source, port, hints
        self._keys_of: dict[Tensor, list[str]] = defaultdict(list)
        for key, found in leads.items():
            for tensor in dict.fromkeys(tensor for lead in found for tensor in lead):
                self._keys_of[tensor].append(key)
        self._readings, self._plain = Readings(), PlainFitter(source, port, hints, leads)
        self._tried: set[tuple[object, ...]] = set()
        self._explained: set[tuple[str, frozenset[Tensor]]] = set()

    def fits(self, lead: Lead, key: str) -> list[Fit]:
        """The accounts of this key that have not been given yet."""
        if (key, frozenset(lead)) in self._explained:
            return []
        layers, found = tuple(dict.fromkeys(self._source.layer_of[tensor] for tensor in lead)), []
        for fit in self._by_recipes(layers, key):
            found.append(fit)
            if fit.is_exact and key in fit.matches:
                self._explained |= {(key, frozenset(match.sources)) for key, match in fit.matches.items()}
                break
        else:
            found += self._plain.fits(layers, module_of(key)) if self._is_new(layers, module_of(key)) else []
        return [fit for fit in found if fit.evidence]

    def _is_new(self, *attempt: object) -> bool:
        is_new = attempt not in self._tried
        self._tried.add(attempt)
        return is_new

    def _by_recipes(self, layers: Sequence[Place], key: str) -> Iterator[Fit]:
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
        given = [op.get("rearrange") for match in fit.matches.values() for op in match.ways[0]]
        for channels in [size for op in given if isinstance(op, dict) for size in op["sizes"].values()]:
            if reading := read(fit.reading.places, "dense", {"flatten": channels}):
                yield self._by_recipe(reading, fit.module)

    def _by_recipe(self, reading: Reading, module: str) -> Fit:
        fit, matcher = Fit(reading, module), Matcher(self._port, reading.bias_axes)

        def turn(name: str) -> tuple[bool, bool, bool]:
            value = reading.values[name][0]
            return self._source.telling.isdisjoint(value.sources()), name in reading.supplied, is_vector(value.shape)

        for name in sorted(reading.values, key=turn):
            values = reading.values[name]
            sources = [tensor for value in values for tensor in value.sources()]
            usual, others = self._keys_for(name, sources, fit)
            match = matcher.match(name, values, usual) if usual else None
            found = {usual: match} if match else {k: m for k in others if (m := matcher.match(name, values, k))}
            # A hint that names the layer also vouches for its recipe, where the values do not speak against that.
            is_open = not found or (match and match.doubt and all("cast" in op for op in match.ways[0]))
            if is_open and self._hints.vouch(sources, usual) and (trusted := matcher.trust(name, values, usual)):
                found = {usual: trusted}
            if len(found) == 1:
                fit.matches |= found
        return fit

    def _keys_for(self, name: str, sources: list[Tensor], fit: Fit) -> tuple[str, list[str]]:
        """The key that torch would give this tensor, and those that it may have been renamed to."""
        part, _, leaf = name.rpartition(".")
        moved = (module_of(key) for key, match in fit.matches.items() if match.name.rpartition(".")[0] == part)
        module = next(moved, join_keys(fit.module, part))
        if self._source.telling.isdisjoint(sources):
            # Only a recurrent layer's two biases can trade places and mean the same.
            others = [join_keys(module, leaf.replace("bias_hh", "bias_ih"))] if not sources else []
        else:
            led = dict.fromkeys(key for tensor in sources for key in self._keys_of.get(tensor, ()))
            below = f"{fit.module}." if fit.module else ""
            others = [key for key in led if (key.startswith(below) if part else module_of(key) == module)]

        def is_free(key: str) -> bool:
            return key in self._port.fingerprints and key not in fit.matches and self._hints.allow(sources, key)

        usual = join_keys(module, leaf)
        return usual if is_free(usual) else "", [key for key in others if key != usual and is_free(key)]
