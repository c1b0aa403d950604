"""Find layers whose weights the mapping swapped, by swapping them back and running again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

from tf2torch.replay.patched_run import PatchedRun, Subject
from tf2torch.replay.units import MappedModule
from tf2torch.verification.outputs import pair_outputs

_MAX_TRIES = 10  # each is a run of the model
_MAX_SWAPS = 4


@dataclass(frozen=True)
class Swap:
    first: MappedModule
    second: MappedModule
    names: tuple[str, ...]

    def apply(self, subject: Subject) -> None:
        """Doing it twice undoes it."""
        a, b = (unit.module.state_dict(keep_vars=True) for unit in (self.first, self.second))
        for name in self.names:
            a[name].data, b[name].data = b[name].data, a[name].data
            self.first.targets[name], self.second.targets[name] = self.second.targets[name], self.first.targets[name]
        self.first.locate(subject.flow)
        self.second.locate(subject.flow)


def undo_swaps(run: PatchedRun) -> list[Swap]:
    """Leaves the model with the swaps undone, so that other faults can be diagnosed."""
    subject, found = run.subject, []
    for _ in range(_MAX_SWAPS):
        passed, suspects = _passed(run), list(islice(dict.fromkeys(_suspects(run)), _MAX_TRIES))
        for swap in suspects:
            swap.apply(subject)
            trial = PatchedRun(subject, run.feed)
            if _passed(trial) > passed and {swap.first, swap.second} <= set(trial.with_status("ok")):
                found.append(swap)
                run = trial
                break
            swap.apply(subject)
        else:
            break
    return found


def _passed(run: PatchedRun) -> int:
    return len(run.with_status("ok")) + sum(pair.finding.status == "ok" for pair in pair_outputs(run))


def _suspects(run: PatchedRun) -> Iterator[Swap]:
    flow, units = run.subject.flow, run.subject.units

    def swaps(group: list[MappedModule], singly: bool = False) -> Iterator[Swap]:
        for first, second in combinations(sorted(group, key=units.index), 2):
            if first.signature == second.signature and first.paths != second.paths:
                each = [(name,) for name in first.targets if first.targets[name].value.sources()]
                yield from (Swap(first, second, names) for names in (each if singly else [tuple(first.targets)]))

    # A layer that gets another one's input stands in that one's place.
    for unit, others in run.fed_as.items():
        for other in others:
            yield from swaps([unit, other])
    # With one tensor swapped, a layer's weights belong to no single TensorFlow layer.
    used = [unit for unit in units if unit.is_stock and unit.paths & flow.users.keys()]
    yield from swaps([unit for unit in used if not unit.uses][:8], singly=True)
    # Parallel layers, such as query and key, each pass alone. The swap shows only where they meet.
    meetings = [unit.uses[0].spans[0].inputs[:1] for unit in run.fed_as if unit.uses]
    meetings += [[pair.value] for pair in pair_outputs(run) if pair.finding.status == "mismatch"][:2]
    for values in meetings:
        before = frozenset().union(*flow.weights_before(values))
        yield from swaps([unit for unit in units if unit.paths & before and not unit.has_units_inside][-6:])
    yield from swaps([unit for unit in run.with_status("mismatch") if unit.is_stock][:2], singly=True)
