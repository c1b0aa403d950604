"""`tensor_parallel`: which keys are cut among ranks, and how."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from tf2torch.common.text import count, nearest, some
from tf2torch.mapping.document import Document, Split
from tf2torch.mapping.keeping import matching_keys
from tf2torch.mapping.problems import SHOWN_OF_A_KIND, Problem, mapping_error
from tf2torch.mapping.wildcards import Names
from tf2torch.plan import Plan, Target, build
from tf2torch.plan.arithmetic import Cast, Combine
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.plan.layout import Concat, Permute, Reshape, Take
from tf2torch.recipes import RECIPES


@dataclass(frozen=True)
class Cut:
    """The axis consists of sections, such as q, k and v. Each rank gets an equal run of each, side by side."""

    axis: int
    sections: tuple[int, ...]


@dataclass(frozen=True)
class TensorParallel:
    ranks: int
    cuts: Mapping[str, Cut]  # the other keys are whole on every rank

    def part(self, target: Target, rank: int) -> Target:
        if not (cut := self.cuts.get(target.key)):
            return target
        sections = build.split(target.value, cut.axis, cut.sections)
        runs = [build.split(section, cut.axis, self.ranks)[rank] for section in sections]
        return replace(target, value=build.concat(runs, cut.axis))


def plan_splits(document: Document, plan: Plan, ranks: int, config: Any) -> TensorParallel:
    """`config` is the torch model's, if it has one. What there is to say goes into the plan's notes."""
    if not document.splits:
        fault = "--tensor-parallel needs to know what to split, and the mapping has no `tensor_parallel`."
        fix = 'Add, for example, `tensor_parallel: {"*.mlp.up": column, "*.mlp.down": row}`.'
        raise mapping_error([Problem(document.name, (fault, fix))])
    chosen, problems = _choose(document.splits, plan)
    cuts, unchecked = {}, set()
    for key, split in chosen.items():
        try:
            target = plan.targets[key]
            if (axis := _axis(split, target)) is not None:
                _check_direction(split, target, axis, plan)
                heads, unknown = _heads(split, config, ranks)
                cuts[key] = Cut(axis, _sections(split, heads, target.value.shape[axis], ranks))
                _check_seams(split, target, cuts[key], 0 if unknown else sum(heads))
                unchecked |= unknown
        except ShapeError as error:
            problems.append(Problem(split.where, (f"{key}: {error}",), "split", key))
    if problems:
        raise mapping_error(problems)
    whole = len(plan.targets) - len(cuts)
    plan.notes.append(f"Split {count(len(cuts), 'key')} among {count(ranks, 'rank')}, and left {whole:,} whole.")
    if unchecked:
        plan.notes.append(f"Not checked without --model: {ranks} must divide {some(sorted(unchecked))}.")
    return TensorParallel(ranks, cuts)


def fused_keys(document: Document, plan: Plan, cut_axes: Mapping[str, set[int]]) -> list[str]:
    """Those that hold several sections, such as q, k and v, along one of their `cut_axes`."""
    chosen, _ = _choose(document.splits if cut_axes else [], plan)

    def is_fused(target: Target, axis: int) -> bool:
        split = chosen.get(target.key)
        if split and (split.parts or len(split.heads) > 1):
            with suppress(ShapeError):
                return max(split.parts, len(split.heads)) > 1 and _axis(split, target) == axis
        return len(joined_lengths(target.value, axis)) > 1

    return [key for key, target in plan.targets.items() if any(is_fused(target, a) for a in cut_axes.get(key, ()))]


def _choose(splits: list[Split], plan: Plan) -> tuple[dict[str, Split], list[Problem]]:
    chosen: dict[str, Split] = {}
    problems: list[Problem] = []
    modules: dict[str, list[str]] = {}
    for key in plan.targets:
        modules.setdefault(key.rpartition(".")[0] or ".", []).append(key)
    key_names, module_names = Names(plan.targets), Names(modules)
    for split in splits:
        keys, held = matching_keys(split.glob, key_names), matching_keys(split.glob, module_names)
        if split.kind:
            keys += [key for module in held for key in modules[module]]
        chosen |= dict.fromkeys(keys, split)
        if not keys:
            if held:
                fix = "It names a module, so add `split: column` or `split: row`, which says what its bias does."
            else:
                close = nearest(split.glob, [*modules, *plan.targets][:2000]) if len(problems) < SHOWN_OF_A_KIND else []
                fix = f"Nearest: {', '.join(close)}" if close else "`--dry-run` lists the keys."
            problems.append(Problem(split.where, (f"{split.glob} matches no key that is written.", fix), "split"))
    return chosen, problems


def _axis(split: Split, target: Target) -> int | None:
    value = target.value
    if split.kind == "whole":
        return None
    if split.kind and value.ndim < 2:  # a bias follows the outputs, which a row-wise layer does not split
        return 0 if split.kind == "column" and value.ndim else None
    return build.axis_of(value, int(split.kind == "row") if split.axis is None else split.axis)


def _check_direction(split: Split, target: Target, axis: int, plan: Plan) -> None:
    """The default axes are a Linear's or a convolution's. Other layers hold their outputs elsewhere."""
    if not split.kind or split.axis is not None or target.value.ndim < 2:
        return
    wanted = f"`split: {split.kind}` should cut the layer's {'inputs' if split.kind == 'row' else 'outputs'}"
    axes = RECIPES[target.layer].axes if target.layer else None
    if axes and axes.output_axis:
        raise ShapeError(
            f"{wanted}, but `{target.layer}` writes its inputs along axis 0 and its outputs along axis 1, "
            "unlike a Linear. Say which `axis` to cut."
        )
    bias = plan.targets.get(f"{target.key.removesuffix('weight')}bias")
    outputs = [at for at, size in enumerate(target.value.shape) if bias and bias.value.shape == (size,)]
    if outputs and 0 not in outputs:
        raise ShapeError(
            f"{wanted} and would cut axis {axis}, but its bias shows that the outputs are along axis {outputs[0]}. "
            "Say which `axis` to cut."
        )


def _check_seams(split: Split, target: Target, cut: Cut, heads: int) -> None:
    """Cut as one section, a fused q, k and v would give the first rank only queries, in the right shape."""
    lengths = joined_lengths(target.value, cut.axis)
    is_head_by_head = len(lengths) == heads and len(set(lengths)) == 1
    if split.parts == 1 or is_head_by_head or set(accumulate(lengths)) <= set(accumulate(cut.sections)):
        return
    raise ShapeError(
        f"the mapping joins it from pieces of {list(lengths)} along axis {cut.axis}, but the split takes it for "
        f"{list(cut.sections)}, so a rank would not get its share of each. List the `heads` of each piece, or give "
        "their number as `parts`. To cut across them on purpose, write `parts: 1`."
    )


def _heads(split: Split, config: Any, ranks: int) -> tuple[list[int], set[str]]:
    """The heads in each section, and the names among them that there is no config to look up in."""
    names = {given for given in split.heads if isinstance(given, str)}
    if names and config is None:
        if len(set(split.heads)) > 1:
            raise ShapeError(f"`heads` takes {some(sorted(names))} from the model's config. Pass --model.")
        return [ranks] * len(split.heads), names
    heads = [getattr(config, given, None) if isinstance(given, str) else given for given in split.heads]
    for given, number in zip(split.heads, heads, strict=True):
        if not isinstance(number, int) or number < 1:
            raise ShapeError(f"the model's config has no count called {given}. Write the number in `heads`.")
    return [number for number in heads if number], set()


def _sections(split: Split, heads: list[int], size: int, ranks: int) -> tuple[int, ...]:
    fix = "Choose another --tensor-parallel, or leave this key whole."
    for number in heads:
        if number % ranks:
            raise ShapeError(f"{count(number, 'head')} cannot be shared equally among {ranks} ranks. {fix}")
    shares = heads or [1] * (split.parts or 1)
    if size % sum(shares):
        raise ShapeError(f"its axis of {size} does not consist of {sum(shares)} equal {'heads' if heads else 'parts'}.")
    sections = tuple(size // sum(shares) * share for share in shares)
    if sections[0] % ranks:
        raise ShapeError(f"a length of {sections[0]} cannot be shared equally among {ranks} ranks. {fix}")
    return sections


def joined_lengths(value: Expr, axis: int) -> list[int]:
    """The length of each piece along the axis. Padding, and further pieces of one tensor, start no new one."""
    lengths: list[int] = []
    last = None
    for length, piece in _pieces(value, axis):
        sources = piece.sources()
        if lengths and (not sources or not last or sources == last):
            lengths[-1] += length
        else:
            lengths.append(length)
        last = sources or last
    return lengths


def _pieces(value: Expr, axis: int) -> list[tuple[int, Expr]]:
    if isinstance(value, Concat) and value.axis == axis:
        return [piece for part in value.values for piece in _pieces(part, axis)]
    if isinstance(value, Permute):
        return _pieces(value.value, value.order[axis])
    if isinstance(value, Cast | Combine | Concat) or (isinstance(value, Take) and value.axis != axis):
        alike = [part for part in value.inputs() if part.ndim == value.ndim and part.shape[axis] == value.shape[axis]]
        return max((_pieces(part, axis) for part in alike), key=len, default=[(value.shape[axis], value)])
    if isinstance(value, Reshape) and axis == 0 and value.value.ndim and value.value.shape[0]:
        rows, rest = divmod(value.shape[0], value.value.shape[0])  # as after `stack`, merged with the next axis
        if not rest:
            return [(length * rows, piece) for length, piece in _pieces(value.value, 0)]
    return [(value.shape[axis], value)]
