"""The settings that transformers and Lightning store beside a model's weights."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tf2torch.plan import Plan
from tf2torch.readers.manifests import read_json

if TYPE_CHECKING:
    from torch import nn


def has_transformers_config(model: nn.Module | None) -> bool:
    return hasattr(getattr(model, "config", None), "to_json_string")


def transformers_config(
    model: nn.Module | None, plan: Plan, stored: Mapping[str, Any] | None = None
) -> dict[str, Any] | None:
    """`stored` is the config file that the model was built from, if the output is to keep its wording."""
    if not has_transformers_config(model):
        return None
    config: Any = getattr(model, "config", None)
    settings: dict[str, Any] = dict(stored or json.loads(config.to_json_string()))
    settings.pop("_name_or_path", None)
    settings["architectures"] = [type(model).__name__]
    # from_pretrained casts the weights to this type, so it must be the one that was written.
    sizes: Counter[str] = Counter()
    for target in plan.targets.values():
        if target.value.dtype.kind == "float" and target.value.dtype.itemsize > 1:
            sizes[target.value.dtype.name] += target.value.nbytes
    for name, _ in sizes.most_common(1):
        settings["torch_dtype" if "torch_dtype" in settings else "dtype"] = name
    return settings


def kept_config_note(model: Any, settings: Mapping[str, Any], file: Path) -> str:
    """For a config that stays because it is an input: what `settings` would have changed in it."""
    stored = read_json(file)
    read = json.loads(type(model.config).from_dict(dict(stored)).to_json_string())
    changed = {
        name: value
        for name, value in settings.items()
        if value not in (stored.get(name), read.get(name)) and name != "transformers_version"
    }
    advice = f" Before loading the folder, set {json.dumps(changed)} in it." if changed else ""
    return f"Kept {file}, since the model was built from it.{advice}"


def lightning_entries(model: nn.Module | None) -> tuple[dict[str, Any], list[str]]:
    """The entries from which `load_from_checkpoint` calls the constructor, and notes on what they cannot hold."""
    given = getattr(model, "hparams", None)
    plain, left_out = {}, []
    for name, value in (given if isinstance(given, Mapping) else getattr(given, "__dict__", {})).items():
        try:
            plain[name] = _plain(value)
        except TypeError:
            left_out.append(str(name))
    entries: dict[str, Any] = {"hyper_parameters": plain} if plain else {}
    if plain and (argument := getattr(model, "_hparams_name", None)):
        entries["hparams_name"] = argument  # the constructor may take them all as this one argument
    if not left_out:
        return entries, []
    return entries, [
        f"Left out the hyperparameters that are not plain data: {', '.join(left_out)}. "
        "Pass them to `load_from_checkpoint`, or it builds the model with their defaults."
    ]


def _plain(value: object) -> object:
    """As `torch.load(weights_only=True)` accepts it."""
    if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
        value = value.item()
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError
