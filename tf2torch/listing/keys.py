"""A source's keys as a tree that is short enough to write a mapping from. What repeats is said once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint.keras_names import is_layer_number
from tf2torch.common.text import count, natural_key, number_ranges, shared_depth, size_text, some

_NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})(?![0-9])")
_WORTH_A_REFERENCE = 8  # tensors; a smaller subtree is as short as a pointer to its twin


class Line(NamedTuple):
    indent: int
    path: str
    name: str  # the readable name, where the path is only a position
    detail: str


@dataclass(eq=False)
class _Branch:
    children: dict[str, _Branch] = field(default_factory=dict)
    tensor: Tensor | None = None
    tensors: list[Tensor] = field(default_factory=list)  # here and below
    scope: list[str] | None = None
    form: int = 0  # equal for subtrees with the same names, shapes and dtypes


def render(tensors: Sequence[Tensor], separator: str, depth: int | None, fold: bool) -> list[Line]:
    root = _Branch()
    for tensor in tensors:
        branch = root
        for segment in tensor.path.split(separator):
            if segment not in branch.children:
                branch.children[segment] = _Branch()
            branch = branch.children[segment]
            branch.tensors.append(tensor)
        branch.tensor = tensor
    _number_forms(root, {})
    return list(_Renderer(separator, depth, fold).below(root, (), 1))


def _number_forms(branch: _Branch, forms: dict[object, int]) -> int:
    inner = frozenset((name, _number_forms(child, forms)) for name, child in branch.children.items())
    branch.form = forms.setdefault((branch.tensor and _describe(branch.tensor), inner), len(forms))
    return branch.form


def _describe(tensor: Tensor) -> str:
    role = "" if tensor.role == "weight" else f"  [{tensor.role}]"
    tie = f"  tied to {tensor.owner}" if tensor.role == "weight" and tensor.owner else ""
    return f"{tensor.shape} {tensor.dtype}{role}{tie}"


class _Renderer:
    def __init__(self, separator: str, depth: int | None, fold: bool) -> None:
        self._separator = separator
        self._depth = depth
        self._fold = fold
        self._shown: dict[int, str] = {}

    def below(self, parent: _Branch, route: tuple[str, ...], indent: int) -> Iterator[Line]:
        for label, group in self._groups(parent):
            first, branch = group[0], parent.children[group[0]]
            name, here = self._readable_names(parent, group), (*route, first)
            while self._fold and not (branch.tensor or name or self._at_limit(here)) and len(branch.children) == 1:
                (only,) = branch.children
                name = self._readable_names(branch, [only]) if len(group) == 1 else ""
                label, here, branch = label + self._separator + only, (*here, only), branch.children[only]
            if branch.tensor:
                yield Line(indent, label, name, _describe(branch.tensor))
                if not branch.children:
                    continue
            totals = _totals(branch, len(group))
            if self._at_limit(here):
                yield Line(indent, label + self._separator, name, totals)
            elif self._fold and branch.form in self._shown and len(branch.tensors) >= _WORTH_A_REFERENCE:
                yield Line(indent, label + self._separator, name, f"{totals}; same as {self._shown[branch.form]}")
            else:
                self._shown.setdefault(branch.form, self._separator.join(here))
                yield Line(indent, label + self._separator, name, totals)
                yield from self.below(branch, here, indent + 1)

    def _at_limit(self, route: tuple[str, ...]) -> bool:
        return self._depth is not None and len(route) >= self._depth

    def _groups(self, parent: _Branch) -> list[tuple[str, list[str]]]:
        """Siblings with the same form, whose names differ in one number, share a line."""
        names = sorted(parent.children, key=natural_key)
        if not self._fold:
            return [(name, [name]) for name in names]
        families: dict[tuple[str, str, int], dict[str, int]] = {}
        options: dict[str, list[tuple[str, str, int]]] = {name: [] for name in names}
        for name in names:
            for number in _NUMBER.finditer(name):
                family = (name[: number.start()], name[number.end() :], parent.children[name].form)
                families.setdefault(family, {})[name] = int(number[0])
                options[name].append(family)

        groups: list[tuple[str, list[str]]] = []
        taken: set[str] = set()
        for name in names:
            if name in taken:
                continue
            free = [(f, [member for member in families[f] if member not in taken]) for f in options[name]]
            family, members = max(free, key=lambda option: len(option[1]), default=(("", "", 0), [name]))
            taken.update(members)
            if len(members) > 1 and not (parent.children[name].tensor and self._readable_names(parent, [name])):
                numbers = number_ranges(families[family][member] for member in members)
                groups.append((f"{family[0]}{numbers}{family[1]}", members))
            else:
                groups += [(member, [member]) for member in members]
        return self._join_alike_tensors(parent, groups)

    def _join_alike_tensors(self, parent: _Branch, groups: list[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
        """`beta, gamma, moving_mean, moving_variance` on one line."""
        joined: list[tuple[str, list[str]]] = []
        for label, group in groups:
            branch = parent.children[group[0]]
            alike = joined and not branch.children and parent.children[joined[-1][1][0]].form == branch.form
            if alike and len(joined[-1][0]) < 60 and not self._readable_names(parent, joined[-1][1] + group):
                joined[-1] = (f"{joined[-1][0]}, {label}", joined[-1][1] + group)
            else:
                joined.append((label, group))
        return joined

    def _readable_names(self, parent: _Branch, group: list[str]) -> str:
        if not all(member.isdecimal() or is_layer_number(member) for member in group):
            return ""
        names = [name for member in group if (name := self._readable_name(parent.children[member], parent))]
        return some(names, 6) if len(names) <= 6 else f"{names[0]} … {names[-1]}"

    def _readable_name(self, branch: _Branch, parent: _Branch) -> str:
        """A variable's own name, or the scope that a layer's variables share, less the enclosing model's."""
        if branch.tensor:
            return branch.tensor.name if self._separator in branch.tensor.name else ""
        scope, outer = self._shared_scope(branch), self._shared_scope(parent)
        return self._separator.join(scope[len(outer) :] or scope[-2:])

    def _shared_scope(self, branch: _Branch) -> list[str]:
        if branch.scope is None:
            named = (t.name for t in branch.tensors if t.name and t.role == "weight")
            scopes = [name.split(self._separator)[:-1] for name in named]
            branch.scope = scopes[0][: shared_depth(scopes)] if scopes else []
        return branch.scope


def _totals(branch: _Branch, copies: int) -> str:
    size, nbytes = sum(t.size for t in branch.tensors), sum(t.nbytes for t in branch.tensors)
    return f"{f'{copies} × ' if copies > 1 else ''}{count(size, 'param')}, {size_text(nbytes)}"


__all__ = ["Line", "as_json", "as_lines", "matching"]


def matching(checkpoint: Checkpoint, glob: str | None) -> list[Tensor]:
    """The tensors whose path or name, or any run of its segments, fits the glob."""
    tensors = list(checkpoint.tensors.values())
    if glob is None:
        return tensors
    import fnmatch
    import re

    edge = checkpoint.separator
    regex = re.compile(fnmatch.translate(f"*{edge}{glob.strip(edge).removeprefix('**' + edge)}{edge}*"))
    return [t for t in tensors if any(regex.match(f"{edge}{name}{edge}") for name in (t.path, t.name))]


def as_json(checkpoint: Checkpoint, tensors: list[Tensor]) -> dict[str, Any]:
    from tf2torch.checkpoint.aliases import list_aliases

    aliases = list_aliases(checkpoint)
    return {
        "source": str(checkpoint.location),
        "format": checkpoint.kind,
        "tensors": [
            {
                "path": t.path,
                "shape": list(t.shape),
                "dtype": t.dtype.name,
                "role": t.role,
                "aliases": aliases[t],
            }
            for t in tensors
        ],
    }


def as_lines(
    checkpoint: Checkpoint, tensors: list[Tensor], *, depth: int | None, everything: bool, fold: bool
) -> list[Line]:
    weights = [tensor for tensor in tensors if tensor.role == "weight"]
    parameters = sum(tensor.size for tensor in weights if not tensor.owner)
    totals = f"{count(len(weights), 'weight')}, {count(parameters, 'parameter')}, {_size(weights)}"
    lines = [Line(0, str(checkpoint.location), "", f"{checkpoint.kind}: {totals}")]
    lines += render(tensors if everything else weights, checkpoint.separator, depth, fold)
    if not weights:
        lines.append(Line(0, "", "", "This source holds no weights." if not everything else ""))
    hidden: dict[str, list[Tensor]] = {}
    if not everything:
        for tensor in tensors:
            if tensor.role != "weight":
                hidden.setdefault(tensor.role, []).append(tensor)
    if hidden:
        lines += [Line(0, "", "", ""), Line(0, "", "", "Not weights (--all lists them):")]
    for role, group in sorted(hidden.items()):
        slots = Counter(tensor.slot for tensor in group if tensor.slot)
        contents = [*(f"{n:,} × {slot}" for slot, n in slots.items()), *(t.path for t in group if not t.slot)]
        lines.append(Line(1, role, "", f"{count(len(group), 'tensor')}, {_size(group)}: {some(contents)}"))
    return lines


def _size(tensors: list[Tensor]) -> str:
    return size_text(sum(tensor.nbytes for tensor in tensors if tensor.role != "weight" or not tensor.owner))
