"""`migrate` on a transformers folder: the config names the torch model, and conventions give the mapping."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.frontends.torch.pretrained import build_empty, classes_for, published_keys
from tf2torch.inference.conventions.exceptions import as_tensorflow_acts, differences
from tf2torch.inference.conventions.names import is_from_transformers, written_by
from tf2torch.inference.conventions.pairing import Pairing
from tf2torch.plan import Plan
from tf2torch.readers.transformers_folder import TransformersFolder, transformers_folder

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Pretrained:
    model: nn.Module
    folder: TransformersFolder
    config: dict[str, Any]  # in the folder's own words, so that settings which this transformers drops are kept
    notes: list[str]

    def finish(self, plan: Plan, is_folder: bool) -> None:
        """A folder gets the keys of published files, which every version of transformers loads."""
        plan.notes += self.notes
        if not is_folder:
            return
        keys = published_keys(self.model)
        plan.targets = {keys[key]: replace(target, key=keys[key]) for key, target in plan.targets.items()}
        if companions := self.folder.companions():
            plan.notes.append(f"Along with the weights: {', '.join(companions)}.")


def pretrained_twin(checkpoint: Checkpoint) -> Pretrained:
    folder = transformers_folder(checkpoint) if is_from_transformers(checkpoint) else None
    if folder is None:
        raise Tf2TorchError("Pass --mapping with a mapping, or --model with the torch model to infer one from.")
    config = as_tensorflow_acts(folder.config)
    pairings = [Pairing(checkpoint, build_empty(name, config)) for name in _likely_classes(checkpoint, folder)]
    pairing = next((pairing for pairing in pairings if pairing.is_whole), pairings[0])
    name = type(pairing.model).__name__
    if pairing.breaks_ties():
        config = _untied(config)
        pairing = Pairing(checkpoint, build_empty(name, config))
    _require_twin(pairing, folder)
    notes = [f"Load it with transformers' {name}."]
    if changed := [setting for setting, value in config.items() if folder.config.get(setting, value) != value]:
        notes.append(f"Changed in the config, so that torch acts as TensorFlow did: {', '.join(changed)}.")
    return Pretrained(pairing.model, folder, {**config, "architectures": [name]}, notes)


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    inner = {
        name: _untied(value) for name, value in config.items() if isinstance(value, dict) and "model_type" in value
    }
    return {**config, **inner, "tie_word_embeddings": False}


def _require_twin(pairing: Pairing, folder: TransformersFolder) -> None:
    refusal = f"Cannot migrate this {type(pairing.model).__name__} ({folder.config['model_type']})"
    by_hand = "pass --model hf:DIR, where DIR holds the config"
    if not pairing.is_whole:
        lacking = [question.target for question in pairing.proposal.questions]
        lines = [f"{refusal}, since the weights are not those of the torch class."]
        lines += [f"  torch has no place for {some(pairing.strays)}."] if pairing.strays else []
        lines += [f"  The source lacks {some(lacking)}."] if lacking else []
        lines.append(
            f"Check that {folder.config_file.name} belongs to them. For a mapping to finish by hand, {by_hand}."
        )
        raise Tf2TorchError("\n".join(lines))
    if reasons := differences(pairing.model):
        raise Tf2TorchError(
            f"{refusal}, since torch's class gives other outputs: {'; '.join(reasons)}. "
            f"To move the weights all the same, {by_hand}."
        )


def _likely_classes(checkpoint: Checkpoint, folder: TransformersFolder) -> list[str]:
    """On the Hub, one config serves several files of weights, and need not name the class that wrote this one."""
    known = {name.lower(): name for name in classes_for(folder.config["model_type"])}
    stated = [str(name) for name in folder.config.get("architectures") or []]
    spellings = [*written_by(checkpoint), *(name.removeprefix("TF").lower() for name in stated)]
    if found := list(dict.fromkeys(known[spelling] for spelling in spellings if spelling in known)):
        return found
    cause = f"transformers has no torch class {stated[0]}" if stated else "The config names no class"
    raise Tf2TorchError(f"{cause}. Set `architectures` in {folder.config_file} to one of: {', '.join(known.values())}.")
