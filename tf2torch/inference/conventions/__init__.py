"""Pair the weights of a transformers TensorFlow model with its torch twin, by the names that both sides share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tf2torch.checkpoint import Checkpoint
from tf2torch.frontends.torch.pretrained import is_transformers_model
from tf2torch.inference.conventions.exceptions import differences
from tf2torch.inference.conventions.names import is_from_transformers
from tf2torch.inference.conventions.pairing import Pairing
from tf2torch.inference.proposal import Proposal

if TYPE_CHECKING:
    from torch import nn


def propose_by_convention(checkpoint: Checkpoint, model: nn.Module, must_be_whole: bool) -> Proposal | None:
    """None unless transformers made both sides."""
    if not is_transformers_model(model) or not is_from_transformers(checkpoint):
        return None
    pairing = Pairing(checkpoint, model)
    if not pairing.is_whole and (must_be_whole or not pairing.proposal.rules):
        return None
    pairing.proposal.notes += [f"The outputs will differ: {reason}." for reason in differences(model)]
    return pairing.proposal
