"""The torch model's layers, recognised by their modules' types, or else by what they hold."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

from torch import nn

from tf2torch.frontends.torch.state import describe
from tf2torch.inference.layers import TargetLayer, total_size
from tf2torch.mapping.conversion import join_keys
from tf2torch.recipes.registry import traits_of
from tf2torch.recipes.spellings import OWN_BIAS, OWN_WEIGHT, RECURRENT_KEY

_BATCH_NORM = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def find_target_layers(model: nn.Module) -> list[TargetLayer]:
    """A tensor that the model ties to another appears once, under its first key."""
    modules = dict(model.named_modules(remove_duplicate=False))
    trained = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    held: dict[str, dict[str, Any]] = {}
    for key, parameter in describe(model).items():
        if not parameter.tied_to and not parameter.takes_any_size:
            owner, _, name = key.rpartition(".")
            held.setdefault(owner, {})[name] = parameter.shape
    found = [layer for owner, shapes in held.items() for layer in _Reader(modules, owner, shapes).target_layers()]
    for layer in found:
        layer.is_buffer = layer.family == "plain" and trained.isdisjoint(layer.members)
    return found


class _Reader:
    def __init__(self, modules: dict[str, nn.Module], owner: str, shapes: dict[str, Any]) -> None:
        self._owner, self._left, self._module = owner, shapes, modules.get(owner)
        self._traits = traits_of(self._module)
        self._is_projection = isinstance(modules.get(owner.rpartition(".")[0]), nn.MultiheadAttention) and bool(owner)

    def target_layers(self) -> Iterator[TargetLayer]:
        if isinstance(self._module, nn.MultiheadAttention):
            yield self._attention()
        yield from self._recurrent()
        if {"running_mean", "running_var"} <= self._left.keys():
            names = {name: name for name in ("running_mean", *_BATCH_NORM) if name in self._left}
            yield self._take(names, family="batch_norm")
        main, bias = (next((name for name in names if name in self._left), None) for names in (OWN_WEIGHT, OWN_BIAS))
        if main:
            shape = self._left[main]
            is_its_bias = bias and prod(self._left[bias]) in (*shape, prod(shape))
            known: dict[str, Any] = {"role": "output", "stage": 1} if self._is_projection else {}
            known["rows"] = shape[1 if self._traits.keeps_layout else 0] if shape else 0
            yield self._take({"weight": main, **({"bias": str(bias)} if is_its_bias else {})}, **known)
        for name in list(self._left):
            yield self._take({"weight": name}, name=join_keys(self._owner, name))

    def _take(self, names: dict[str, str], **known: Any) -> TargetLayer:
        shapes = {standard: self._left.pop(name) for standard, name in names.items()}
        keys = {standard: join_keys(self._owner, name) for standard, name in names.items()}
        shape, name = next(iter(shapes.values())), known.pop("name", self._owner or next(iter(keys.values())))
        known = {"shape": shape, "size": prod(shape), "route": tuple(name.split(".")), **known}
        place = {"name": name, "module": self._module, "owner": self._owner}
        known["is_stock"] = self._traits.axes is not None and name == (self._owner or name)
        return TargetLayer(**place, **known, keys=keys, shapes=shapes, has_bias="bias" in keys)

    def _attention(self) -> TargetLayer:
        width = getattr(self._module, "embed_dim", 0)
        names = {"weight": "in_proj_weight", "bias": "in_proj_bias"}
        names |= {f"{part}_proj_weight": f"{part}_proj_weight" for part in "qkv"}
        held = {standard: names[standard] for standard in sorted(names, reverse=True) if names[standard] in self._left}
        sizes = tuple(prod(self._left[name]) for name in names.values() if name in self._left and name[1] == "_")
        return self._take(held, rows=3 * width, role="qkv", cuts=(width,) * 3, part_sizes=sizes)

    def _recurrent(self) -> Iterator[TargetLayer]:
        cells: dict[tuple[str | None, bool], dict[str, str]] = {}
        for name in self._left:
            if found := RECURRENT_KEY.fullmatch(name):
                cells.setdefault((found[2], bool(found[3])), {})[found[1]] = name
        has_two_directions = any(is_reverse for _, is_reverse in cells)
        for (depth, is_reverse), names in cells.items():
            if depth is None and "bias" in self._left:
                names["bias"] = "bias"
            size = total_size(self._left[name] for standard, name in names.items() if standard.startswith("weight"))
            role = ("backward" if is_reverse else "forward") if has_two_directions else ""
            place = f" (layer {depth}{', reverse' if is_reverse else ''})" if len(cells) > 1 else ""
            route = (*self._owner.split("."), *([str(depth)] if len(cells) > 1 else []))
            known = {"name": self._owner + place, "route": route, "stage": int(depth or 0)}
            yield self._take(names, family="recurrent", size=size, role=role, **known)
