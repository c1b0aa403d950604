"""Why a torch model may seem to lack a layer of the source, though its code has one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from torch import nn

from tf2torch.common.text import some
from tf2torch.frontends.torch.state import describe
from tf2torch.inference.layers import SourceLayer
from tf2torch.mapping.conversion import join_keys

# The switches without which a norm has no parameters, or no statistics.
_SWITCHES = ("affine", "elementwise_affine", "track_running_stats")
_NORM_RECIPES = {"batch_norm", "layer_norm", "group_norm", "rms_norm"}


def explain_missing(model: nn.Module, missing: Sequence[SourceLayer]) -> list[str]:
    """A note for each likely reason why these layers of the source found no partner."""
    if not missing:
        return []
    return [*_ties(model, missing), *_unregistered(model), *_switched_off(model, missing)]


def _ties(model: nn.Module, missing: Sequence[SourceLayer]) -> Iterator[str]:
    sizes = {layer.size for layer in missing}
    parameters = describe(model).items()
    ties = [f"{key} to {p.tied_to}" for key, p in parameters if p.tied_to and prod(p.shape) in sizes]
    if ties:
        yield (
            f"The torch model ties {some(ties)}, but the source stores separate weights. Untie them in the model; "
            """for hf:, with --model-args '{"tie_word_embeddings": false}'."""
        )


def _unregistered(model: nn.Module) -> Iterator[str]:
    registered = set(map(id, model.parameters()))
    holders = [
        join_keys(owner, name)
        for owner, module in model.named_modules()
        for name, value in vars(module).items()
        if any(id(parameter) not in registered for parameter in _parameters_in(value))
    ]
    if holders:
        yield (
            f"The torch model keeps layers or parameters in a plain list, tuple or dict: {some(holders)}. "
            "Torch does not register those, so they are not in the state dict. Use nn.ModuleList, nn.ModuleDict "
            "or nn.ParameterList."
        )


def _parameters_in(value: object, depth: int = 3) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parameters_in(item, depth - 1)


def _switched_off(model: nn.Module, missing: Sequence[SourceLayer]) -> Iterator[str]:
    norms = [layer for layer in missing if _NORM_RECIPES.intersection(layer.recipes)]
    for switch in _SWITCHES:
        needs_statistics = switch == "track_running_stats"
        sizes = {layer.size for layer in norms if layer.family == "batch_norm" or not needs_statistics}
        names = [
            name or "the model"
            for name, module in model.named_modules()
            if getattr(module, switch, True) is False and _width(module) in sizes
        ]
        if names:
            lacked = "statistics" if needs_statistics else "scale and offset"
            where = some(f"`{name}`" for name in names)
            yield f"With {switch}=False, a norm has no place for the source's {lacked}. Set it to True in {where}."


def _width(norm: nn.Module) -> int:
    if hasattr(norm, "normalized_shape"):
        return prod(norm.normalized_shape)  # type: ignore[arg-type]
    return getattr(norm, "num_features", getattr(norm, "num_channels", 0))
