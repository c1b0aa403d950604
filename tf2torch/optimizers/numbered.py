"""Link slots that are only numbered, where no config says what the optimizer was or what it trained."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.optimizer import StoredOptimizer
from tf2torch.common import boxes
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count
from tf2torch.optimizers.kinds import SECOND_MOMENTS, SLOTS, same_state
from tf2torch.readers.keras.slots import slot_rounds

_SAMPLE = 4096  # values of each slot
_CONVINCING = 64  # values without a sign among them
_ALIKE = 8  # values, which then do not resemble the weights by chance
_FIX = "Load it in Keras, and save the model and its optimizer with tf.train.Checkpoint, which records the links."
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "Adam": ("Adam", {}),
    "SGD with momentum": ("SGD", {"momentum": 1}),
    "RMSprop": ("RMSprop", {}),
    "RMSprop with either momentum or centered": ("RMSprop", {"momentum": 1}),
    "RMSprop with momentum and centered": ("RMSprop", {"momentum": 1, "centered": True}),
}

Slots = dict[str, dict[Tensor, Tensor]]


def linked(stored: StoredOptimizer, kind: str, given: Mapping[str, Any]) -> StoredOptimizer:
    """`given` is the torch optimizer's settings, which stand in for a missing config."""
    fault = f"The {count(len(stored.unlinked), 'slot')} of {stored.name} have numbers but no names, and"
    try:
        readings = [slots for slots in _readings(stored, kind, given) if stored.config or _is_plausible(slots, kind)]
    except SourceError as error:
        raise SourceError(f"{fault} {str(error).rstrip('.')}. {_FIX}") from None
    if len(readings) > 1:
        raise SourceError(f"{fault} their shapes fit the weights in more than one way. {_FIX}")
    if not readings:
        fitting = [] if stored.config else _others_that_fit(stored)
        fix = f"They would fit {' or '.join(fitting)}: build the torch optimizer so." if fitting else _FIX
        raise SourceError(f"{fault} they are not what this {kind} would keep for these weights. {fix}")
    if not stored.config and _momentum_is_a_copy(readings[0]):
        raise SourceError(
            f"{fault} they hold a second copy of the weights, as a schedule-free optimizer keeps, which cannot be "
            "resumed. Migrate the weights alone, and start a fresh optimizer."
        )
    slots = {name: {weight.path: slot for weight, slot in pairs.items()} for name, pairs in readings[0].items()}
    slots.pop("average", None)
    return replace(stored, slots=slots, unlinked=[])


def _others_that_fit(stored: StoredOptimizer) -> list[str]:
    fitting = []
    for title, (kind, given) in _VARIANTS.items():
        with suppress(SourceError):
            is_possible = not stored.kind or same_state(stored.kind, kind)
            if is_possible and any(_is_plausible(slots, kind) for slots in _readings(stored, kind, given)):
                fitting.append(f"torch.optim.{title}")
    return fitting


def _readings(stored: StoredOptimizer, kind: str, given: Mapping[str, Any]) -> Iterator[Slots]:
    choices = [{**given, "amsgrad": amsgrad, "use_ema": ema} for amsgrad in (False, True) for ema in (False, True)]
    layouts = {
        (*[("average",)] * bool(o.get("use_ema")), *(slot_rounds(kind, o, stored.family == "Keras 3") or ()))
        for o in ([stored.config] if stored.config else choices)
    }
    for rounds in filter(None, layouts):
        weights, left_over = divmod(len(stored.unlinked), sum(map(len, rounds)))
        if left_over:
            continue
        columns: dict[str, list[Tensor]] = {}
        stream = iter(stored.unlinked)
        for name in (name for names in rounds for _ in range(weights) for name in names):
            columns.setdefault(name, []).append(next(stream))
        shapes = {tuple(slot.shape for slot in column) for column in columns.values()}
        for order in stored.pairing(shapes.pop()) if len(shapes) == 1 and stored.pairing else ():
            yield {name: dict(zip(order, column, strict=True)) for name, column in columns.items()}


def _is_plausible(slots: Slots, kind: str) -> bool:
    """Shapes cannot tell one optimizer's slots from another's. Signs can, and an average resembles its weight."""
    for name, pairs in slots.items():
        values = _sample(list(pairs.values()))
        if name == "average":
            weights = _sample(list(pairs))
            fits = values @ weights > 0.5 * np.linalg.norm(values) * np.linalg.norm(weights)
        elif SLOTS[kind][name] in SECOND_MOMENTS:
            fits = not (values < 0).any()
        else:
            fits = (values < 0).any() or np.count_nonzero(values) < _CONVINCING
        if not fits:
            return False
    return True


def _momentum_is_a_copy(slots: Slots) -> bool:
    pairs = slots.get("momentum") or slots.get("m") or {}
    values, weights = _sample(list(pairs.values())), _sample(list(pairs))
    return len(values) >= _ALIKE and bool(np.linalg.norm(values - weights) < 0.5 * np.linalg.norm(weights))


def _sample(tensors: Sequence[Tensor]) -> Array:
    starts = [t.read(tuple((0, size) for size in boxes.leading_tile(t.shape, _SAMPLE))) for t in tensors if t.size]
    return np.concatenate([np.zeros(0), *(start.astype(np.float64).reshape(-1) for start in starts)])
