"""Torch layers that compute their weight from other tensors: weight norm, spectral norm, and PEFT's LoRA."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tf2torch.mapping.conversion import join_keys
from tf2torch.mapping.model_check import PartOf

if TYPE_CHECKING:
    from torch import nn

# For each class, the role of each tensor by its key within the module. The first holds the weight's shape.
_NEW = "parametrizations.{}."
_NORMS = {
    "_WeightNorm": ("weight norm", {f"{_NEW}original1": "v", f"{_NEW}original0": "g"}),
    "WeightNorm": ("weight norm", {"{}_v": "v", "{}_g": "g"}),
    "_SpectralNorm": ("spectral norm", {f"{_NEW}original": "original", f"{_NEW}0._u": "u", f"{_NEW}0._v": "v"}),
    "SpectralNorm": ("spectral norm", {"{}_orig": "original", "{}_u": "u", "{}_v": "v"}),
}


def parts_in(model: nn.Module) -> dict[str, PartOf]:
    """For each key that is one part of a plain layer's tensor, which part."""
    parts = {}
    for owner, module in model.named_modules(remove_duplicate=False):
        for key, part in (*_norm_parts(module), *_lora_parts(module)):
            parts[join_keys(owner, key)] = replace(part, key=join_keys(owner, part.key))
    return parts


def make_plain(model: nn.Module, keep_norms: bool = False) -> nn.Module:
    """Give the model plain layers in their place. Their values are arbitrary."""
    from torch import nn

    for module in list(model.modules()):
        for name, child in module.named_children():
            if _adapter_of(child):
                setattr(module, name, child.base_layer)
        norms = [] if keep_norms else _norms(module)
        for name, norm in norms:
            weight = getattr(module, name).detach().clone()
            if hasattr(norm, "remove"):
                norm.remove(module)
                _drop_hooks(module, norm)
            else:
                # torch's own removal changes the class, which a copy of the model shares with the original.
                module._modules["parametrizations"].pop(name)  # type: ignore[operator, union-attr]
                module._parameters[name] = nn.Parameter(weight)
        if norms and len(module._modules.get("parametrizations", [None])) == 0:  # type: ignore[arg-type]
            del module._modules["parametrizations"]
            module.__class__ = type(module).__bases__[0]
    return model


def _drop_hooks(module: nn.Module, norm: object) -> None:
    """torch's own removal misses the hook for loading, which it has wrapped."""
    for hooks in (module._forward_pre_hooks, module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if norm in (hook, getattr(getattr(hook, "hook", hook), "fn", None)):
                del hooks[key]


def _norms(module: Any) -> list[tuple[str, Any]]:
    chains = dict(module._modules.get("parametrizations") or {})
    found = [(name, chain[0]) for name, chain in chains.items() if len(chain) == 1]
    if not all(type(norm).__name__ in _NORMS for _, norm in found) or len(found) < len(chains):
        found = []
    found += [(getattr(hook, "name", ""), hook) for hook in module._forward_pre_hooks.values()]
    return [(name, norm) for name, norm in found if type(norm).__name__ in _NORMS and _is_from(norm, "torch")]


def _norm_parts(module: nn.Module) -> Iterator[tuple[str, PartOf]]:
    for name, norm in _norms(module):
        kind, roles = _NORMS[type(norm).__name__]
        shape = tuple(_tensor(module, next(iter(roles)).format(name)).shape)
        is_whole = kind == "weight norm" and norm.dim == -1
        for key, role in roles.items():
            yield key.format(name), PartOf(name, shape, kind, role, None if is_whole else norm.dim % len(shape))


def _adapter_of(module: Any) -> str | None:
    """The name of a PEFT layer's only adapter, if that is plain LoRA on a layer of one weight."""
    if not (_is_from(module, "peft") and hasattr(module, "lora_A") and hasattr(module.base_layer, "weight")):
        return None
    names = list(module.r)
    is_plain = len(names) == 1 and not getattr(module, "lora_variant", None) and not module.lora_bias[names[0]]
    return names[0] if is_plain and getattr(module.base_layer, "groups", 1) == 1 else None


def _lora_parts(module: Any) -> Iterator[tuple[str, PartOf]]:
    if (adapter := _adapter_of(module)) is None:
        return
    for name, tensor in module.base_layer.named_parameters(recurse=False):
        yield f"base_layer.{name}", PartOf(name, tuple(tensor.shape), "LoRA", "base")
    is_table = adapter in module.lora_embedding_A
    is_turned = is_table or getattr(module, "fan_in_fan_out", False)
    shape = tuple(module.base_layer.weight.shape)
    for letter, role in zip("AB", ("rows", "columns") if is_turned else ("columns", "rows"), strict=True):
        key = f"lora_embedding_{letter}.{adapter}" if is_table else f"lora_{letter}.{adapter}.weight"
        yield key, PartOf("weight", shape, "LoRA", role, None, module.r[adapter], module.scaling[adapter], is_turned)


def _tensor(module: nn.Module, key: str) -> Any:
    owner, _, name = key.rpartition(".")
    return getattr(module.get_submodule(owner), name)


def _is_from(value: object, package: str) -> bool:
    return type(value).__module__.partition(".")[0] == package
