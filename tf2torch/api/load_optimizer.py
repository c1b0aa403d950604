"""The verb `load_optimizer`: fill a torch optimizer from a source, to resume training."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tf2torch.api.arguments import PathLike, opened
from tf2torch.api.keywords import log, public
from tf2torch.api.planning import checked_plan
from tf2torch.api.summary import Summary, summarise
from tf2torch.checkpoint import Checkpoint
from tf2torch.distributed.fingerprints import fingerprints
from tf2torch.frontends.torch.dtensors import team_holding
from tf2torch.frontends.torch.state import describe, state_of
from tf2torch.mapping import load_mapping
from tf2torch.optimizers.hooks import abandon_step, unwrapped
from tf2torch.optimizers.transfer import install, plan_transfer

if TYPE_CHECKING:
    import torch


@public
def load_optimizer(
    optimizer: torch.optim.Optimizer,
    model: torch.nn.Module,
    source: PathLike | Checkpoint,
    mapping: PathLike,
    *,
    exact: bool = True,
    which: str | None = None,
) -> Summary:
    """Give a torch optimizer the source's moments, count of steps and settings. `load_into` loads the weights.

    Args:
        optimizer: Settings that the source does not store stay as given, and must be TensorFlow's.
        model: The owner of the optimizer's parameters. If it holds DTensors, every rank of their mesh must call this.
        source: A path or a URL, or a `Checkpoint` that is open.
        mapping: The one that fills the model.
        exact: Where TensorFlow's update differs from torch's, add step hooks that follow it.
        which: The name of one of several stored optimizers.

    Returns:
        A summary, whose notes list every change.

    Raises:
        Tf2TorchError: The source holds no state that fits this optimizer, which is then unchanged.

    Example:
        >>> net = Net()
        >>> optimizer = torch.optim.Adam(net.parameters())
        >>> summary = tf2torch.load_optimizer(optimizer, net, "model.keras", "net.yaml")
        >>> int(optimizer.state[net.hidden.weight]["step"])
        2
    """
    optimizer = unwrapped(optimizer)
    abandon_step(optimizer)
    team = team_holding(state_of(model).values())
    with team.together(), opened(source) as checkpoint:
        document = load_mapping(mapping)
        plan = checked_plan(document, checkpoint, describe(model), None, False)
        if team.size > 1:
            team.agree({**fingerprints(checkpoint, document, plan), "options": (exact, which)})
        transfer = plan_transfer(optimizer, model, checkpoint, plan, exact=exact, which=which)
        install(optimizer, transfer, team)
    if team.leads:
        log(transfer.notes, source, mapping)
    targets = {target.key: target for target in transfer.targets}
    used = dict.fromkeys(tensor for target in targets.values() for tensor in target.value.sources())
    rest = [tensor for tensor in plan.set_aside if tensor not in used]
    loaded = replace(
        plan, targets=targets, mapped=list(used), set_aside=rest, notes=[*checkpoint.notes, *transfer.notes]
    )
    return summarise(checkpoint, loaded, None)
