"""The optimizers that a LightningModule builds. Only they show the groups, and the order, that Lightning will load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.frontends.torch.spec import users_code
from tf2torch.optimizers.transfer import torch_kind

if TYPE_CHECKING:
    import torch

_LONG_RUN = 1_000_000


def configured_optimizers(model: Any, notes: list[str]) -> list[torch.optim.Optimizer]:
    """Empty for any other model."""
    if not hasattr(model, "configure_optimizers"):
        return []
    try:
        return _configure(model)
    except Tf2TorchError as error:
        failure = error
    if getattr(model, "_trainer", True) is None:
        # Schedulers often ask the trainer how long the run is. They are not stored, so any length will do.
        model.trainer = SimpleNamespace(estimated_stepping_batches=_LONG_RUN, max_steps=_LONG_RUN, max_epochs=_LONG_RUN)
        try:
            with suppress(Tf2TorchError):
                return _configure(model)
        finally:
            model.trainer = None
    notes.append(
        f"{failure} So its groups and settings are not used. Unless it passes model.parameters() as they are, the "
        "state will reach the wrong parameters: call tf2torch.load_optimizer in it instead."
    )
    return []


def apply_arguments(optimizer: torch.optim.Optimizer, arguments: Mapping[str, Any]) -> None:
    kind, settings = torch_kind(optimizer), dict(arguments)
    if (named := settings.pop("class", kind)) != kind:
        raise Tf2TorchError(f"--optimizer-args names the class {named}, but configure_optimizers builds {kind}.")
    if strange := settings.keys() - optimizer.defaults.keys():
        raise Tf2TorchError(f"{kind} has no setting `{min(strange)}`. Check --optimizer-args.")
    some_decay = any(group.get("weight_decay") for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        is_excluded = some_decay and not group.get("weight_decay")
        group.update({name: value for name, value in settings.items() if not (is_excluded and name == "weight_decay")})


def _configure(model: Any) -> list[torch.optim.Optimizer]:
    with users_code("configure_optimizers"):
        return list(dict.fromkeys(_optimizers_in(model.configure_optimizers())))


def _optimizers_in(value: object) -> Iterator[torch.optim.Optimizer]:
    import torch

    if isinstance(value, torch.optim.Optimizer):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _optimizers_in(item)
