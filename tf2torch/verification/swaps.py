"""Find layers whose weights the mapping swapped, by swapping them back and running again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice

from tf2torch.replay.subject import Subject
from tf2torch.replay.units import MappedModule, locate
from tf2torch.verification.layers import CheckedRun, check

_MAX_TRIES = 10  # each is a run of the model
_MAX_SWAPS = 4


@dataclass(frozen=True)
class Swap:
    first: MappedModule
    second: MappedModule
    names: tuple[str, ...]

    def exchange_values(self) -> None:
        """Change the model's tensors. Doing it twice undoes it."""
        a, b = (unit.module.state_dict(keep_vars=True) for unit in (self.first, self.second))
        for name in self.names:
            a[name].data, b[name].data = b[name].data, a[name].data

    def remapped(self, subject: Subject) -> Subject:
        """The subject as it would be if the mapping had these tensors the other way round."""
        changed = {}
        for unit, other in ((self.first, self.second), (self.second, self.first)):
            targets = {**unit.targets, **{name: other.targets[name] for name in self.names}}
            changed[unit] = locate(replace(unit, targets=targets), subject.flow)
        return replace(subject, units=[changed.get(unit, unit) for unit in subject.units])


def undo_swaps(checked: CheckedRun) -> tuple[CheckedRun, list[Swap]]:
    """Leaves the model with the swaps undone, so that other faults can be diagnosed."""
    found = []
    for _ in range(_MAX_SWAPS):
        for swap in list(islice(dict.fromkeys(_suspects(checked)), _MAX_TRIES)):
            swap.exchange_values()
            trial = check(swap.remapped(checked.run.subject), checked.run.feed)
            sound = {unit.name for unit in trial.with_status("ok")}
            if _passed(trial) > _passed(checked) and {swap.first.name, swap.second.name} <= sound:
                found.append(swap)
                checked = trial
                break
            swap.exchange_values()
        else:
            break
    return checked, found


def _passed(checked: CheckedRun) -> int:
    return sum(finding.status == "ok" for finding in (*checked.findings.values(), *checked.outputs.values()))


def _suspects(checked: CheckedRun) -> Iterator[Swap]:
    flow, units = checked.run.subject.flow, checked.run.subject.units

    def swaps(group: list[MappedModule], singly: bool = False) -> Iterator[Swap]:
        for first, second in combinations(sorted(group, key=units.index), 2):
            if first.signature == second.signature and first.paths != second.paths:
                each = [(name,) for name in first.targets if first.targets[name].value.sources()]
                yield from (Swap(first, second, names) for names in (each if singly else [tuple(first.targets)]))

    # A layer that gets another one's input stands in that one's place.
    for unit, others in checked.fed_as.items():
        for other in others:
            yield from swaps([unit, other])
    # With one tensor swapped, a layer's weights belong to no single TensorFlow layer.
    used = [unit for unit in units if unit.is_stock and unit.paths & flow.users.keys()]
    yield from swaps([unit for unit in used if not unit.uses][:8], singly=True)
    # Parallel layers, such as query and key, each pass alone. The swap shows only where they meet.
    meetings = [unit.uses[0].spans[0].inputs[:1] for unit in checked.fed_as if unit.uses]
    meetings += [[pair.value] for pair, finding in checked.outputs.items() if finding.status == "mismatch"][:2]
    for values in meetings:
        before = frozenset().union(*flow.weights_before(values))
        yield from swaps([unit for unit in units if unit.paths & before and not unit.has_units_inside][-6:])
    yield from swaps([unit for unit in checked.with_status("mismatch") if unit.is_stock][:2], singly=True)
