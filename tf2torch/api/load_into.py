"""The verb `load_into`: fill a torch model with a source's weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tf2torch.api.arguments import PathLike, opened
from tf2torch.api.keywords import log, public
from tf2torch.api.planning import checked_plan
from tf2torch.api.summary import Summary, summarise
from tf2torch.api.verdicts import unverified_warning
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import ema_note
from tf2torch.common.text import some
from tf2torch.distributed.fingerprints import fingerprints
from tf2torch.frontends.torch.dtensors import team_holding, tensor_parallel_axes
from tf2torch.frontends.torch.filling import fill
from tf2torch.frontends.torch.state import describe, state_of
from tf2torch.mapping import load_mapping
from tf2torch.mapping.splits import fused_keys

if TYPE_CHECKING:
    from torch import nn


@public
def load_into(model: nn.Module, source: PathLike | Checkpoint, mapping: PathLike, *, ema: bool = False) -> Summary:
    """Fill a torch model with the source's weights, keeping its dtypes and devices.

    Args:
        model: If it holds DTensors, every rank of their mesh must call this, and each reads its own part.
        source: A path or a URL, or a `Checkpoint` that is open.
        mapping: A mapping file, or the name of a shipped one.
        ema: Take each weight's moving average.

    Returns:
        A summary of what was mapped, ignored and set aside.

    Raises:
        Tf2TorchError: A key, shape, tie or checksum is wrong. All are checked first, so the model is unchanged.

    Example:
        >>> tf2torch.load_into(Net(), "model.keras", "net.yaml").keys
        ('hidden.weight', 'hidden.bias', 'scores.weight', 'scores.bias')
    """
    state, warnings = state_of(model), []
    team = team_holding(state.values())
    with team.together(), opened(source) as checkpoint:
        document = load_mapping(mapping)
        plan = checked_plan(document, checkpoint, describe(model), None, ema)
        if team.size > 1:
            team.agree({**fingerprints(checkpoint, document, plan), "option `ema`": ema})
        if fused := fused_keys(document, plan, tensor_parallel_axes(model, state)):
            warnings.append(
                f"{some(fused)}: fused from several sections, such as q, k and v, and sharded in plain runs, so no "
                "rank holds its share of each. Gather the output before splitting it, or use a layer for each section."
            )
        if document.verification:
            warnings.append(f"{unverified_warning(document)} Check them with tf2torch.verify.")
        fill(model, list(plan.targets.values()), team)
    plan.notes += warnings
    if team.leads:
        log(filter(None, [*checkpoint.notes, *warnings, None if ema else ema_note(checkpoint)]), source, mapping)
    return summarise(checkpoint, plan, None)
