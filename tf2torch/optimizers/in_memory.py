"""Put a transfer into a live optimizer. All that can fail comes first."""

from __future__ import annotations

from typing import Any

import torch

from tf2torch.common.errors import Tf2TorchError
from tf2torch.distributed.team import Team
from tf2torch.frontends.torch.filling import fill
from tf2torch.optimizers.hooks import RECORD, remove_hooks, resume_exactly
from tf2torch.optimizers.transfer import Transfer


def install(optimizer: torch.optim.Optimizer, transfer: Transfer, team: Team) -> None:
    if any(parameter.is_meta for parameter in transfer.states):
        raise Tf2TorchError("The model is on the meta device. Fill it with load_into, and then build the optimizer.")
    # As a module's buffers, the moments are filled as weights are: in pieces, on any device or mesh.
    holder = torch.nn.Module()
    with torch.inference_mode(False):
        for parameter, state in transfer.states.items():
            holder._buffers |= {target.key: torch.zeros_like(parameter) for target in state.moments.values()}
    fill(holder, transfer.targets, team)

    remove_hooks(optimizer)
    for position, settings in transfer.groups.items():
        group = optimizer.param_groups[position]
        group |= {name: _like(group.get(name), value) for name, value in settings.items()}
        if not group[RECORD]:
            del group[RECORD]
        for parameter in (parameter for parameter in group["params"] if parameter in transfer.states):
            state = transfer.states[parameter]
            step = {} if transfer.run.kind == "SGD" else {"step": _step(transfer.step, parameter, group)}
            moments = {name: holder._buffers[target.key] for name, target in state.moments.items()}
            optimizer.state[parameter] = {**step, **moments, **state.marks}
    if transfer.needs_hooks:
        resume_exactly(optimizer)


def _like(old: Any, new: Any) -> Any:
    """A setting that was a tensor stays one. Groups may share it, so it is not filled in place."""
    if isinstance(old, tuple | list):
        return tuple(_like(*pair) for pair in zip(old, new, strict=True))
    return torch.full_like(old, new) if isinstance(old, torch.Tensor) else new


def _step(count: int, parameter: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """As torch makes it."""
    is_double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
    device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
    with torch.inference_mode(False):
        return torch.tensor(count, dtype=torch.float64 if is_double else torch.float32, device=device)
