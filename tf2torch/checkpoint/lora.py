"""Keras' LoRA factors, found by their names."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from tf2torch.checkpoint.tensor import Tensor
from tf2torch.checkpoint.view import Checkpoint

if TYPE_CHECKING:
    from tf2torch.checkpoint.computed import Computation

_FACTOR = re.compile(r"(.*/)?lora_(kernel|embeddings)_([ab])")


def is_lora_factor(name: str) -> bool:
    return _FACTOR.fullmatch(name) is not None


def lora_factors(checkpoint: Checkpoint) -> list[Tensor]:
    weights = (tensor for tensor in checkpoint.tensors.values() if tensor.role == "weight")
    return [tensor for tensor in weights if is_lora_factor(tensor.path) or is_lora_factor(tensor.name)]


def lora_by_name(checkpoint: Checkpoint) -> list[Computation]:
    """The factors that share a scope with one kernel. Their alpha is known only where the layer's config is."""
    from tf2torch.checkpoint.computed import Computation  # with NumPy, which listing a source does not need

    found = []
    for first in lora_factors(checkpoint):
        for spelled in filter(None, map(_FACTOR.fullmatch, (first.path, first.name))):
            scope, kernel, letter = spelled.groups("")
            second = checkpoint.find(f"{scope}lora_{kernel}_b")
            base = checkpoint.find(f"{scope}_{kernel}") or checkpoint.find(scope + kernel)
            if letter == "a" and base and second and checkpoint.find(spelled[0]) is first:
                alpha = (base.settings or {}).get("lora_alpha")
                factors = (checkpoint.spelling(first), checkpoint.spelling(second))
                known = alpha if isinstance(alpha, int | float) else None
                found.append(Computation(checkpoint.spelling(base), factors, known))
                break
    return found
