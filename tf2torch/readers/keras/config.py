"""What a model's JSON config says about its layers. Anything of an odd shape counts as not said."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from tf2torch.common.errors import SourceError

_MODELS = ("Sequential", "Functional", "Model")
_WRAPPED = ("layer", "backward_layer", "cell")
_MAX_DEPTH = 100


@dataclass(eq=False)
class LayerConfig:
    kind: str  # the class, as Keras spells it in group names
    name: str
    built_in: bool
    options: dict[str, Any]
    has_module: bool = False  # without one, somebody's own class may pass for a built-in
    is_model: bool = False
    repeated: bool = False  # the same layer comes earlier, and not just a namesake
    members: list[LayerConfig] = field(default_factory=list)  # a model's layers, or stacked cells
    wrapped: dict[str, LayerConfig] = field(default_factory=dict)


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def snake_case(class_name: str) -> str:
    words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", class_name)
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()


def parse_config(entry: object) -> LayerConfig | None:
    return _parse(as_dict(entry), {}, 0)


def _parse(entry: dict[str, Any], seen: dict[tuple[str, str], LayerConfig], depth: int) -> LayerConfig | None:
    class_name, stored = entry.get("class_name"), entry.get("config")
    package, *modules = str(entry.get("module", "keras")).split(".")
    if not isinstance(class_name, str) or (package == "keras" and "ops" in modules):  # an operation is no layer
        return None
    if depth > _MAX_DEPTH:
        raise SourceError(f"The model's config nests its layers more than {_MAX_DEPTH} deep, which is refused.")
    registered_in, _, class_name = class_name.rpartition(">")
    options = as_dict({"layers": stored} if isinstance(stored, list) else stored)  # an early Sequential is a list
    name = next((name for name in (entry.get("name"), options.get("name")) if isinstance(name, str)), "")
    layer = LayerConfig(snake_case(class_name), name, package in ("keras", "tf_keras") and not registered_in, options)
    layer.has_module = "module" in entry
    layer.is_model = class_name in _MODELS or "input_layers" in options
    # An entry without a module is of the older kind, which may not mark shared layers.
    if namesake := seen.get((class_name, name)):
        layer.repeated = "shared_object_id" in entry or not (layer.has_module and namesake.has_module)
    seen[class_name, name] = layer
    members = options.get("layers" if layer.is_model else "cells")
    if isinstance(members, list):
        layer.members = [found for member in members if (found := _parse(as_dict(member), seen, depth + 1))]
    if layer.built_in:
        for attribute in _WRAPPED:
            if found := _parse(as_dict(options.get(attribute)), seen, depth + 1):
                layer.wrapped[attribute] = found
    return layer
