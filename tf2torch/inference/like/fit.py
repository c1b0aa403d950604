"""One account of how some of the port's tensors were made, and the rules that say so."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tf2torch.checkpoint import Tensor
from tf2torch.inference.like.readings import Reading
from tf2torch.inference.proposal import FlatRule, Ops, layer_rule, tensor_rule

_PLAIN_COST = 8.0  # a recipe with a few ops reads better than a rule for each tensor; one that must be undone does not


@dataclass
class Match:
    name: str  # what the recipe calls it
    sources: tuple[Tensor, ...]
    ways: list[Ops]  # the first is the simplest
    telling: bool = False  # its own values prove where it came from
    doubt: str = ""
    unconfirmed: bool = False  # it rests on a hint, or is a counter, so the port's values may differ


@dataclass(eq=False)
class Fit:
    reading: Reading | None  # without one, each tensor gets a rule of its own
    module: str
    matches: dict[str, Match] = field(default_factory=dict)  # by the port's keys

    @property
    def evidence(self) -> int:
        return sum(bool(match.sources) for match in self.matches.values())

    @property
    def rank(self) -> tuple[int, int, int, float]:
        """Lower is better."""
        sure = sum(bool(match.sources) and not match.doubt for match in self.matches.values())
        return -sure, -self.evidence, -len(self.matches), self._cost()

    @property
    def is_exact(self) -> bool:
        """Whether a recipe wrote all that it has, as it is, so that no other account need be tried."""
        return (
            self.reading is not None
            and self.evidence == len(self.reading.values) - len(self.reading.supplied)
            and not any(match.doubt or match.unconfirmed for match in self.matches.values() if match.sources)
            and not self._cost()
        )

    def _cost(self) -> float:
        if self.reading is None:
            return _PLAIN_COST
        ops = [op for match in self.matches.values() for op in match.ways[0] if "cast" not in op]
        undone = any(isinstance(op.get("rearrange"), str) for op in ops)
        renamed = sum(1 + key.count(".") - self.module.count(".") for key in self._renames(self.matches).values())
        return min(len(ops) + renamed / 4, _PLAIN_COST - 1) + _PLAIN_COST * undone

    def _renames(self, keys: Collection[str]) -> dict[str, str]:
        return {self.matches[key].name: key for key in keys if self.matches[key].name != self._within(key)}

    def _within(self, key: str) -> str:
        return key[len(self.module) + 1 :] if self.module else key

    def rules(self, keys: Collection[str], spellings: Mapping[Tensor, str], way: int = 0) -> list[FlatRule]:
        """The rules that write these keys, and no others."""
        chosen = {key: match for key, match in self.matches.items() if key in keys}
        ops = {key: match.ways[min(way, len(match.ways) - 1)] for key, match in chosen.items()}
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
