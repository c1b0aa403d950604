"""Locally connected layers. Torch has no such module, so a port may hold the axes in any order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations, product
from math import prod

from tf2torch.common.boxes import Shape
from tf2torch.inference.layers import SourceLayer, TargetLayer
from tf2torch.inference.proposal import FlatRule, Ops, tensor_rule
from tf2torch.inference.reshaping import rearrange

_MAX_WINDOW = 9

Group = Mapping[str, int]  # axes that stay next to each other, and their sizes


def is_locally_connected(layer: SourceLayer) -> bool:
    """Its kernel is (positions, window × inputs, outputs), and its bias has a value for each position and output."""
    if len(layer.shape) != 3 or layer.family != "plain" or layer.compound or layer.cuts:
        return False
    kernel, *others = layer.tensors.values()
    if kernel.settings and "kernel_size" in kernel.settings:
        return "implementation" in kernel.settings
    bias = others[0].shape if others else ()
    # With one axis of positions, a stack of dense layers has the same shapes.
    has_positions = len(bias) == 3 or (len(bias) == 2 and "local" in layer.name.lower())
    return has_positions and (prod(bias[:-1]), bias[-1]) == (layer.shape[0], layer.shape[2])


def with_local_biases_joined(targets: list[TargetLayer], sources: Sequence[SourceLayer]) -> list[TargetLayer]:
    """A bias of such a size looks like a layer of its own until the source shows what it is."""
    sizes = {(s.size, s.shape[0] * s.shape[2]) for s in sources if s.has_bias and is_locally_connected(s)}
    if not sizes:
        return targets
    lone = [layer for layer in targets if len(layer.members) == 1 and not layer.is_stock]
    joined = set()
    for kernel, bias in permutations(lone, 2):
        is_free = not kernel.has_bias and bias not in joined
        if is_free and kernel.owner == bias.owner and (kernel.size, bias.size) in sizes:
            kernel.keys["bias"], kernel.shapes["bias"], kernel.has_bias = bias.members[0], bias.shape, True
            joined.add(bias)
    return [layer for layer in targets if layer not in joined]


def local_conversions(source: SourceLayer, target: TargetLayer) -> list[list[FlatRule]]:
    """The rules for each order of the axes that gives the torch model's shapes."""
    if not is_locally_connected(source) or target.is_stock or len(source.tensors) != len(target.members):
        return []
    kernel, *biases = source.tensors.values()
    count, patch, outputs = kernel.shape
    grid = biases[0].shape[:-1] if biases else (count,)
    positions = dict(zip("hw", grid, strict=False))
    layouts: list[list[Ops]] = [[]]
    for window in _windows((kernel.settings or {}).get("kernel_size"), len(grid), patch):
        groups = [positions, window, {"i": patch // prod(window.values())}, {"o": outputs}]
        stored = f"({' '.join(positions)}) ({' '.join(window)} i) o"
        layouts[0] += _orders(stored, groups, target.shapes["weight"])
    if biases:
        layouts.append(list(_orders(f"{' '.join(positions)} o", [positions, {"o": outputs}], target.shapes["bias"])))
    return [
        [tensor_rule([path], [key], ops) for path, key, ops in zip(source.tensors, target.members, chosen, strict=True)]
        for chosen in product(*layouts)
    ]


def _windows(stated: object, rank: int, patch: int) -> list[Group]:
    if isinstance(stated, list | tuple):
        return [dict(zip("yx", stated, strict=False))]
    return [dict.fromkeys("yx"[:rank], size) for size in range(2, _MAX_WINDOW + 1) if patch % size**rank == 0]


def _orders(stored: str, groups: Sequence[Group], wanted: Shape) -> Iterator[Ops]:
    sizes = {axis: size for group in groups for axis, size in group.items()}
    seen = set()
    for order in permutations(groups):
        axes = [axis for group in order for axis in group]
        moved = tuple(axis for axis in axes if sizes[axis] > 1)
        if moved not in seen and (merged := _merged(axes, sizes, wanted)):
            seen.add(moved)
            yield [rearrange(f"{stored} -> {merged}", **sizes)]


def _merged(axes: list[str], sizes: Mapping[str, int], wanted: Shape) -> str:
    """The side of a pattern that merges neighbouring axes into the wanted shape. Empty if there is none."""
    left, parts = list(axes), list[list[str]]()
    for size in wanted:
        parts.append([])
        while left and prod(sizes[axis] for axis in parts[-1]) < size:
            parts[-1].append(left.pop(0))
        if prod(sizes[axis] for axis in parts[-1]) != size:
            return ""
    if not parts or any(sizes[axis] > 1 for axis in left):
        return ""
    parts[-1] += left
    return " ".join(f"({' '.join(part)})" if len(part) > 1 else "".join(part) or "1" for part in parts)
