"""Compare a plan's targets with the state dict that a torch model expects, both ways."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from math import prod

from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import Array, DType
from tf2torch.common.text import count, group_paths, nearest, some
from tf2torch.mapping.problems import Problem
from tf2torch.plan import Plan, Target
from tf2torch.recipes import RECIPES

_SUGGESTED = 3


@dataclass(frozen=True)
class PartOf:
    """A tensor from which torch computes what would be `key` in a plain layer."""

    key: str
    shape: Shape
    kind: str  # weight norm, spectral norm or LoRA
    role: str
    axis: int | None = None  # that a norm keeps
    rank: int = 0
    scale: float = 1
    is_turned: bool = False  # a LoRA factor is stored transposed


@dataclass(frozen=True)
class Parameter:
    """One entry of a model's state dict."""

    shape: Shape
    dtype: DType
    tied_to: str = ""  # the first key that names the same tensor
    settings: Mapping[str, object] = field(default_factory=dict)  # of its module, where a recipe knows them too
    is_trained: bool = True
    takes_any_size: bool = False  # as a vocabulary does
    unwrapped: str = ""  # its key without the names that wrappers add, if the model has any
    read: Callable[[], Array] | None = field(default=None, compare=False)  # None if it has no values
    part_of: PartOf | None = None
    lora_kind: str = ""  # how PEFT would adapt its module: linear, conv, embedding or turned


def check_model(plan: Plan, model: Mapping[str, Parameter], where: str, excused: Sequence[str]) -> list[Problem]:
    """Also fills in tied keys, and drops neutral values that this model has no place for."""
    for key in [key for key, target in plan.targets.items() if target.supplied and key not in model]:
        del plan.targets[key]
    problems = [
        problem for key, target in plan.targets.items() if key in model and (problem := _compare(target, model[key]))
    ]
    _resolve_ties(plan, model)

    open_keys, modules = set(excused), {key.rpartition(".")[0] for key in model}
    missing = [key for key in model if key not in plan.targets and open_keys.isdisjoint(_with_its_modules(key))]
    unexpected: dict[str, list[Target]] = {}
    for key, target in plan.targets.items():
        if key not in model:
            unexpected.setdefault(target.where, []).append(target)
    for number, targets in enumerate(unexpected.values()):
        first = targets[0]
        lines = [f"{first.origin} becomes {first.key}, but the model has no such key."]
        if number < _SUGGESTED * 4 and (close := nearest(first.key, (missing or list(model))[:2000])):
            lines.append(f"Nearest: {', '.join(close)}")
        module, _, name = first.key.rpartition(".")
        if first.layer and module in modules:
            lines.append(f"Give the module a {name}, or add `omit: {name}` and list {first.origin} under `ignore`.")
        else:
            lines.append("Correct `to`, or remove the rule and list its weights under `ignore`.")
        problems += [Problem(target.where, tuple(lines), "unexpected key", target.key) for target in targets]
    if missing:
        listed = [
            f"  {line}  {model[line].shape}" if line in model else f"  {line}" for line in group_paths(missing, ".")
        ]
        heading = f"{count(len(missing), 'key')} of the model would be missing, since no rule writes there:"
        problems.append(Problem(where, (heading, *listed, "Add a rule for each."), "missing key"))
    return problems


def _with_its_modules(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _resolve_ties(plan: Plan, model: Mapping[str, Parameter]) -> None:
    groups: dict[str, list[str]] = {}
    for key, parameter in model.items():
        if parameter.tied_to:
            groups.setdefault(parameter.tied_to, [parameter.tied_to]).append(key)
    copied = []
    for keys in groups.values():
        first = next((plan.targets[key] for key in keys if key in plan.targets), None)
        if first is None:
            continue
        for key in keys:
            if key not in plan.targets:
                plan.targets[key] = replace(first, key=key, steps=(*first.steps, f"tied to {first.key}"))
                copied.append(f"{key} (from {first.key})")
            elif plan.targets[key].value != first.value:
                plan.ties.append((first.key, key))
    if copied:
        plan.notes.append(f"Filled in what the model ties to a mapped weight: {some(copied)}.")


def _compare(target: Target, expected: Parameter) -> Problem | None:
    value, becomes = target.value, f"{target.origin} becomes {target.key}"
    settings = target.remarks.settings if target.remarks else {}
    for name, (needed, fix) in settings.items():
        if expected.settings.get(name, needed) != needed:
            return Problem(target.where, (f"{target.source}: {fix}",), "module", target.key)
    if value.shape != expected.shape and not (expected.takes_any_size and value.ndim == 1):
        fault = f"{becomes} with shape {value.shape}, but the model expects {expected.shape}."
        return Problem(target.where, (fault, _shape_fix(target, expected.shape)), "shape", target.key)
    if value.dtype.kind != expected.dtype.kind:
        fault = f"{becomes} with dtype {value.dtype}, but the model expects {expected.dtype}."
        fix = f"If the values mean the same, add `ops: [{{cast: {expected.dtype}}}]`."
        return Problem(target.where, (fault, fix), "dtype", target.key)
    return None


def _shape_fix(target: Target, expected: Shape) -> str:
    shape, rank = target.value.shape, len(expected)
    if not target.steps and len(shape) == rank:
        recipe = RECIPES["dense" if rank == 2 else "conv"]
        if recipe.axes and 2 <= rank <= 5 and tuple(shape[axis] for axis in recipe.axes.order(rank)) == expected:
            return f'Add `layer: {recipe.name}`, or `rearrange: "{recipe.axes.pattern(rank)}"`.'
    if sorted(shape) == sorted(expected) and rank <= 6:
        orders = [o for o in permutations(range(rank)) if tuple(shape[axis] for axis in o) == expected]
        if len(orders) == 1:
            pattern = f"{' '.join('abcdef'[:rank])} -> {' '.join('abcdef'[axis] for axis in orders[0])}"
            return f'Check that this is the right layer. If so, add `rearrange: "{pattern}"`.'
    if prod(shape) == prod(expected):
        return "The sizes agree, but nothing is reshaped unasked. Say how the axes map with `rearrange`."
    differing = [axis for axis in range(rank) if len(shape) == rank and shape[axis] != expected[axis]]
    if len(differing) == 1:
        op = "select" if shape[differing[0]] > expected[differing[0]] else "pad"
        return f"Build the model with the source's sizes, or `{op}` along axis {differing[0]}."
    return "Check that the rule pairs the right layers, and that the model has the source's sizes."
