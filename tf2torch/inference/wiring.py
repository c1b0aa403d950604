"""From the ops of a run to a graph of layers, in a form that does not depend on the framework.

An edge that a longer path implies is left out. That drops skip connections, masks and ops that only read a
shape, which are what two ports of one model most often write differently.
"""

from __future__ import annotations

import heapq
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

from tf2torch.graph.dataflow import DataOp
from tf2torch.graph.op_table import MULTIPLIES
from tf2torch.inference.layers import Part, SourceLayer, TargetLayer, WeightedLayer, parts_of


class _Uses:
    """Each use of a part is a number, so that a set of them is the bits of an int."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.edges: dict[tuple[Part, Part], None] = {}
        self._earlier: list[int] = []

    def latest(self, uses: Iterable[int]) -> set[int]:
        uses, earlier = set(uses), 0
        if len(uses) < 2:
            return uses
        for use in uses:
            earlier |= self._earlier[use]
        return {use for use in uses if not earlier >> use & 1}

    def add(self, part: Part, before: Iterable[int]) -> int:
        earlier = 0
        for use in sorted(before):
            earlier |= self._earlier[use] | 1 << use
            if self.parts[use].layer is not part.layer:
                self.edges[self.parts[use], part] = None
        self.parts.append(part)
        self._earlier.append(earlier)
        return len(self.parts) - 1


def wire(layers: Iterable[WeightedLayer], ops: Iterable[DataOp], outputs: Mapping[str, str]) -> list[Part]:
    """The parts that ran, in execution order, and then the others. `ops` is the data path of either framework."""
    parts, holders = parts_of(layers), dict[str, list[Part]]()
    for part in parts:
        for member in part.layer.members:
            holders.setdefault(member, []).append(part)
    uses, shaped_by = _Uses(), dict[str, set[int]]()
    for op in ops:
        multiplies = op.kind in MULTIPLIES  # a table that is only added, joined or looked up has nothing before it
        current = uses.latest(use for value in op.inputs for use in shaped_by.get(value, ()))
        used = list(dict.fromkeys(part for name in op.weights for part in holders.get(name, ())))
        used = [part for part in used if op.settings.get("part") in (None, part.index)]
        tables = [part for part in used if not multiplies and len(part.layer.members) == 1]
        if multiplies and any(len(part.layer.shape) > 1 for part in used):  # a bias that is kept apart
            tables = [part for part in used if part.layer.is_vector and len(part.layer.shape) == 1]
        for stage in _stages([part for part in used if part not in tables]):
            current = {uses.add(part, current) for part in stage}
        for part in tables:
            part.added_to |= {uses.parts[use] for use in current}
        shaped_by |= dict.fromkeys(op.outputs, current | {uses.add(part, ()) for part in tables})
    for name, value in outputs.items():
        for use in shaped_by.get(value, ()):
            uses.parts[use].outputs.add(name)
    ordered = _sort_and_reduce(list(dict.fromkeys(uses.parts)), uses.edges)
    return ordered + [part for part in parts if part.position < 0]


def _stages(parts: list[Part]) -> list[list[Part]]:
    """One op may run a whole stack of recurrent cells."""
    if all(part.layer.family == "recurrent" and not part.layer.stage and not part.role for part in parts):
        return [[part] for part in sorted(parts, key=lambda part: (len(part.name), part.name))]
    in_turn = sorted(parts, key=lambda part: part.layer.stage)
    return [list(stage) for _, stage in groupby(in_turn, key=lambda part: part.layer.stage)]


def _sort_and_reduce(parts: list[Part], edges: Iterable[tuple[Part, Part]]) -> list[Part]:
    """Sort the parts topologically, and link them by the transitive reduction of the edges."""
    for first, second in edges:
        if not _reaches(second, first):  # a shared layer would otherwise come after itself
            first.after.append(second)
            second.before.append(first)
    turn = {part: number for number, part in enumerate(parts)}
    waiting = {part: len(part.before) for part in parts}
    ready, ordered, earlier = [turn[part] for part in parts if not part.before], list[Part](), dict[Part, int]()
    while ready:
        part = parts[heapq.heappop(ready)]
        part.position = len(ordered)
        ordered.append(part)
        for following in part.after:
            waiting[following] -= 1
            if not waiting[following]:
                heapq.heappush(ready, turn[following])
    for part in ordered:
        implied = 0
        for other in part.before:
            implied |= earlier[other]
        part.before, part.after = [other for other in part.before if not implied >> other.position & 1], []
        earlier[part] = implied | sum(1 << other.position for other in part.before)
        for other in part.before:
            other.after.append(part)
    return ordered


def _reaches(start: Part, goal: Part) -> bool:
    seen, pending = {start}, [start]
    while pending and goal not in seen:
        fresh = [part for part in pending.pop().after if part not in seen]
        seen.update(fresh)
        pending += fresh
    return goal in seen


AnyLayer = TypeVar("AnyLayer", SourceLayer, TargetLayer)

_BIAS_WORD = re.compile(r"(?<![a-z])(b|bias|biases)(?![a-z])", re.IGNORECASE)
_KERNEL_WORD = re.compile(r"(?<![a-z])(w|weight|weights|kernel|filter|f)(?![a-z])", re.IGNORECASE)


def with_biases_joined(layers: list[AnyLayer], parts: Sequence[Part]) -> list[AnyLayer]:
    """Join each lone bias to the layer that it is added to. If it never ran, go by names such as `w_fc` and `b_fc`."""
    named = (layer for layer in layers if layer.route)  # a layer at the root has no name
    kernels = {_KERNEL_WORD.sub("*", layer.name): layer for layer in named if _KERNEL_WORD.search(layer.route[-1])}
    joined = set()
    for part in parts:
        bias, holders = part.layer, {other.layer for other in part.added_to}
        if part.position < 0 and bias.route and _BIAS_WORD.search(bias.route[-1]):
            holders = set(filter(None, [kernels.get(_BIAS_WORD.sub("*", bias.name))]))
        if any(not set(other.after) <= set(part.after) for other in part.added_to):
            continue  # a tied table, which has this bias in only one of its uses
        if len(holders) == 1 and bias.is_vector and _takes_bias(holder := holders.pop(), bias.size):
            holder.has_bias = True
            if isinstance(holder, SourceLayer):
                holder.tensors |= part.source_layer.tensors
                holder.loose["bias"], holder.rows = next(iter(part.source_layer.tensors)), bias.size
            elif isinstance(holder, TargetLayer):
                holder.keys["bias"], holder.shapes["bias"] = part.target_layer.keys["weight"], bias.shape
            joined.add(bias)
    return [layer for layer in layers if layer not in joined]


def _takes_bias(layer: WeightedLayer, size: int) -> bool:
    return layer.family == "plain" and not layer.has_bias and size in (layer.rows, *layer.shape)


def cut_fused(own: Sequence[Part], other: Sequence[Part], family_of: Callable[[Part], Hashable]) -> None:
    """Cut each layer that the other model has too few of, but has as siblings whose rows add up to it.

    Shapes do not tell it from others of its shape, so those are cut too, in both models, and pair up again.
    """
    surplus = Counter(part.label for part in own)
    surplus.subtract(part.label for part in other)
    siblings: dict[Hashable, list[Part]] = {}
    for part in other:
        if part.layer.family == "plain" and part.rows and surplus[part.label] < 0:
            siblings.setdefault((family_of(part), part.label[1] // part.rows), []).append(part)
    cuts: dict[tuple[int, int], tuple[int, ...]] = {}
    for group in siblings.values():
        # The layer that follows may be a sibling too, if the family is only a shared scope.
        for count in range(len(group), 1, -1):
            rows = tuple(sorted((part.rows for part in group[:count]), reverse=True))
            cuts.setdefault((sum(rows), sum(part.label[1] for part in group[:count])), rows)
    wanted = {(part.rows, part.layer.size) for part in own if surplus[part.label] > 0 and not part.layer.cuts}
    for layer in (part.layer for part in (*own, *other) if part.layer.family == "plain" and not part.layer.cuts):
        layer.cuts = cuts.get((layer.rows, layer.size), ()) if (layer.rows, layer.size) in wanted else ()
