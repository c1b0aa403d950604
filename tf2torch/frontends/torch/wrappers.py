"""The names that torch's wrappers put into a model's keys."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # in modules' names, but not in the state dict


def as_in_state(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _HIDDEN)


def unwrapped_keys(model: torch.nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Each key as it was before DistributedDataParallel, DataParallel or torch.compile wrapped a module."""
    from torch.nn.parallel import DataParallel, DistributedDataParallel

    added = set()
    for name, module in model.named_modules(remove_duplicate=False):
        inner = "module" if isinstance(module, DataParallel | DistributedDataParallel) else "_orig_mod"
        if inner in module._modules:
            added.add(as_in_state(f"{name}.{inner}".lstrip(".")))

    def unwrapped(key: str) -> str:
        parts = key.split(".")
        return ".".join(part for end, part in enumerate(parts, 1) if ".".join(parts[:end]) not in added)

    return {key: unwrapped(key) for key in keys} if added else {}
