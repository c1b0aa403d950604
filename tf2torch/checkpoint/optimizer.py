"""What a source holds of one optimizer, in TensorFlow's own words."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tf2torch.checkpoint.tensor import Tensor
from tf2torch.common.boxes import Shape

Family = Literal["TF1", "legacy Keras", "tf-keras", "Keras 3"]
# Takes the shapes of one slot for each trained weight, and gives each list of weights that fits, or the first two.
Pairing = Callable[[Sequence[Shape]], list[list[Tensor]]]

_CLASS_NAMES = (
    "Adam AdamW SGD RMSprop Adadelta Adafactor Adagrad Adamax AdaBelief AdamWeightDecay Ftrl Lamb LARS LazyAdam Lion "
    "Muon Nadam NovoGrad RectifiedAdam ScheduleFreeAdamW SGDW Yogi"
)
_CLASSES = {name.lower(): name for name in _CLASS_NAMES.split()} | {"momentum": "SGD"}


class Slot(NamedTuple):
    """One of the tensors that an optimizer keeps for each weight, and what each library calls it."""

    torch: str
    legacy: str  # TF1 and the Keras optimizers before 2.11
    tf_keras: str
    keras3: str
    attribute: str  # the list in which tf-keras and Keras 3 keep them
    setting: str = ""  # it is kept only if this is on


_ADAM = (
    Slot("exp_avg", "m", "m", "momentum", "_momentums"),
    Slot("exp_avg_sq", "v", "v", "velocity", "_velocities"),
    Slot("max_exp_avg_sq", "vhat", "vhat", "velocity_hat", "_velocity_hats", "amsgrad"),
)
# Of the optimizers that can be resumed, in the order in which Keras makes them.
SLOTS = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "SGD": (Slot("momentum_buffer", "momentum", "m", "momentum", "momentums", "momentum"),),
    "RMSprop": (
        Slot("square_avg", "rms", "velocity", "velocity", "_velocities"),
        Slot("momentum_buffer", "momentum", "momentum", "momentum", "_momentums", "momentum"),
        Slot("grad_avg", "mg", "average_gradient", "average_gradient", "_average_gradients", "centered"),
    ),
}


@dataclass(eq=False)
class StoredOptimizer:
    name: str  # where it is stored
    family: Family
    kind: str = ""  # its class, if a config or a default name shows it
    looks_like: str = ""  # the class that its structure suggests
    config: dict[str, Any] = field(default_factory=dict)
    has_default_config: bool = False  # it was made from a string, as in compile("adam")
    scalars: dict[str, Tensor] = field(default_factory=dict)
    slots: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by name, then by the weight's path
    unlinked: list[Tensor] = field(default_factory=list)  # slots whose weight is not known, in stored order
    pairing: Pairing | None = None  # where slots are only numbered
    scales_loss: bool = False

    def add(self, tensor: Tensor, slot: str = "") -> None:
        if tensor.owner and tensor.owner not in self.slots.get(slot or tensor.slot, ()):
            self.slots.setdefault(slot or tensor.slot, {})[tensor.owner] = tensor
        else:
            self.unlinked.append(tensor)

    def configure(self, entry: object) -> None:
        """Take what Keras serialised of it, looking through a loss-scale wrapper."""
        if isinstance(entry, str):
            self.kind, self.has_default_config = class_by_name([entry]) or entry, True
        elif isinstance(entry, dict) and isinstance(config := entry.get("config"), dict):
            if isinstance(inner := config.get("inner_optimizer"), dict):
                self.scales_loss, entry, config = True, inner, inner.get("config")
            self.kind = str(entry.get("class_name")).removeprefix("Custom>")
            module = str(entry.get("module") or "keras")
            if module.partition(".")[0] not in ("keras", "tf_keras", "tensorflow"):
                self.kind = f"{module}.{self.kind}"  # somebody's own class, whatever it is called
            self.config = config if isinstance(config, dict) else {}


def class_by_name(scopes: Iterable[str]) -> str:
    """An optimizer that nobody named is called after its class: `Adam`, `adam_1`, `rm_sprop`."""
    words = (re.sub(r"_|\d+$", "", scope).lower().removesuffix("optimizer") for scope in scopes)
    return next((_CLASSES[word] for word in words if word in _CLASSES), "")
