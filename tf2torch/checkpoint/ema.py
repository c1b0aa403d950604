"""Swap weights for their exponential moving averages."""

from dataclasses import replace

from tf2torch.checkpoint.view import Checkpoint
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count, some


def ema_note(checkpoint: Checkpoint) -> str | None:
    """What a user who did not ask for the shadows should know about them."""
    shadows = [tensor for tensor in checkpoint.tensors.values() if tensor.role == "ema"]
    if not shadows:
        return None
    alone = sum(shadow.owner not in checkpoint.tensors for shadow in shadows if shadow.owner)
    if alone:
        return f"Only an EMA shadow is stored for {count(alone, 'weight')}. Pass --ema to take the shadows."
    return (
        f"The source holds {count(len(shadows), 'EMA shadow')}, which often score better than the raw "
        "weights. Pass --ema to take them instead."
    )


def with_ema(checkpoint: Checkpoint) -> Checkpoint:
    """The same checkpoint with each shadow under its weight's names."""
    shadows = [tensor for tensor in checkpoint.tensors.values() if tensor.role == "ema"]
    if not shadows:
        raise SourceError(f"{checkpoint.location} holds no EMA shadows. Leave out --ema.")
    if not any(shadow.read().any() for shadow in sorted(shadows, key=lambda shadow: shadow.nbytes)):
        raise SourceError("Every EMA shadow is zero: the optimizer never took a step. Leave out --ema.")
    tensors = dict(checkpoint.tensors)
    taken: dict[str, str] = {}
    for shadow in shadows:
        weight = checkpoint.tensors.get(shadow.owner)
        if not shadow.owner or (weight and weight.shape != shadow.shape):
            raise SourceError(
                f"Cannot tell which weight the EMA shadow {shadow.path} belongs to. "
                "Leave out --ema and name the shadows in the mapping."
            )
        if taken.setdefault(shadow.owner, shadow.path) != shadow.path:
            raise SourceError(
                f"{shadow.owner} has two EMA shadows, {taken[shadow.owner]} and {shadow.path}. "
                "Leave out --ema and name the ones that you want in the mapping."
            )
        del tensors[shadow.path]
        if weight:
            tensors[weight.path] = replace(weight, storage=shadow.storage, dtype=shadow.dtype)
        else:
            tensors[shadow.owner] = replace(shadow, path=shadow.owner, role="weight", owner="", slot="")

    note = f"Took the EMA shadows of {count(len(taken), 'weight')}."
    raw = [path for path, tensor in tensors.items() if tensor.role == "weight" and path not in taken]
    if raw:
        note += f" No shadow is stored for {some(raw)}: the raw values are used."
    averaged = checkpoint.with_tensors(tensors.values())
    averaged.notes = [*checkpoint.notes, note]
    return averaged
