"""The optimizers that can be resumed, and what each framework calls their slots and settings."""

from typing import Any

from tf2torch.checkpoint.optimizer import SLOTS as STORED_SLOTS
from tf2torch.checkpoint.optimizer import Family

SLOTS = {
    kind: {name: slot.torch for slot in slots for name in (slot.legacy, slot.tf_keras, slot.keras3)}
    for kind, slots in STORED_SLOTS.items()
}
REQUIRED_SLOTS = {"Adam": {"exp_avg", "exp_avg_sq"}, "AdamW": {"exp_avg", "exp_avg_sq"}, "RMSprop": {"square_avg"}}
SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg")
SETTINGS = {
    "Adam": ("lr", "betas", "eps", "weight_decay", "amsgrad"),
    "AdamW": ("lr", "betas", "eps", "weight_decay", "amsgrad"),
    "SGD": ("lr", "momentum", "nesterov", "weight_decay", "dampening"),
    "RMSprop": ("lr", "alpha", "eps", "momentum", "centered", "weight_decay"),
}
SUPPORTED = "Adam, AMSGrad, AdamW, SGD and RMSprop"


def same_state(kind: str, other: str) -> bool:
    return kind.removesuffix("W") == other.removesuffix("W")


def tensorflow_defaults(kind: str, family: Family) -> dict[str, Any]:
    """Under torch's names, and without the learning rate."""
    eps = 1e-7 if family != "TF1" else 1e-10 if kind == "RMSprop" else 1e-8
    defaults = {"betas": (0.9, 0.999), "eps": eps, "alpha": 0.9, "momentum": 0.0, "nesterov": False}
    defaults["weight_decay"] = 0.004 if kind == "AdamW" else 0.0
    return {name: value for name, value in defaults.items() if name in SETTINGS[kind]}


def gradient_power(kind: str, slot: str) -> int:
    """A slot grows with this power of the gradients. RMSprop's momentum is a sum of ratios."""
    return 2 if slot in SECOND_MOMENTS else 0 if (kind, slot) == ("RMSprop", "momentum_buffer") else 1
