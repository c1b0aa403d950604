"""Say in torch's words what a stored optimizer was, or refuse it by name."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.optimizer import Family, StoredOptimizer
from tf2torch.common import boxes
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError
from tf2torch.common.text import count, some
from tf2torch.optimizers.kinds import (
    REQUIRED_SLOTS,
    SECOND_MOMENTS,
    SETTINGS,
    SLOTS,
    SUPPORTED,
    same_state,
    tensorflow_defaults,
)
from tf2torch.optimizers.schedules import scheduled_rate
from tf2torch.readers.keras.slots import slot_rounds

_COUNTERS = ("iter", "iteration", "iterations")
_POWERS = ("beta1_power", "beta2_power")
_RENAMED = {"learning_rate": "lr", "epsilon": "eps", "rho": "alpha"}
_NUMBERS = {"learning_rate", "current_learning_rate", "decay", "beta_1", "beta_2", "epsilon", "rho", "momentum"}
_CLIPPING = {
    "clipvalue": "clip_grad_value_(parameters, {})",
    "clipnorm": "clip_grad_norm_(parameter, {}) for each parameter",
    "global_clipnorm": "clip_grad_norm_(parameters, {})",
}
_NAME_AND_SAVE = (
    "In TensorFlow, give each layer and tf.Variable a name of its own, restore this state, and save it again."
)
_START_AFRESH = "Migrate the weights alone, and start a fresh optimizer."


@dataclass
class Run:
    """`settings` holds only what the source shows."""

    name: str
    kind: str
    family: Family
    slots: dict[str, dict[str, Tensor]]  # by torch's name, then by the weight's path
    settings: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    powers: tuple[float, float] | None = None  # TF1's Adam stores these in place of a count
    epsilon: str = ""  # where it is added, if not as in torch
    may_decay: bool = True  # whether its class has a weight decay at all
    rate_is_stale: bool = False  # it is the last step's, and a schedule has moved on
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.kind} ({self.family})"

    @property
    def folds_in_rate(self) -> bool:
        """Whether its momentum is a sum of updates, and not of gradients."""
        return "momentum_buffer" in self.slots and (self.kind, self.family) != ("SGD", "TF1")

    @property
    def trained(self) -> set[str]:
        return {path for slots in self.slots.values() for path in slots}


def kind_of(stored: StoredOptimizer) -> str:
    """Empty if nothing shows it."""
    fitting = [kind for kind in ("SGD", "Adam", "RMSprop") if stored.slots and stored.slots.keys() <= {*SLOTS[kind]}]
    return stored.kind or stored.looks_like or next(iter(fitting), "")


def read_run(stored: StoredOptimizer, wanted: str, given: Mapping[str, Any]) -> Run:
    """`wanted` and `given` are the torch optimizer's class and settings."""
    kind = kind_of(stored) or (wanted if stored.pairing or not stored.slots else f"one that keeps {some(stored.slots)}")
    _refuse_unsupported(stored, kind)
    if stored.unlinked and stored.pairing:
        stored = linked(stored, kind, given)
    run = Run(stored.name, kind, stored.family, _slots(stored, kind))
    run.may_decay = not stored.kind or stored.family in ("tf-keras", "Keras 3")
    if not stored.kind:
        run.notes.append(f"The source does not name the optimizer's class. Its state fits {kind}, and is read as that.")
    scalars = {name: _number(name, tensor.read().item()) for name, tensor in stored.scalars.items()}
    run.step = next((int(scalars[name]) for name in _COUNTERS if name in scalars), None)
    if all(name in scalars for name in _POWERS):
        run.powers = (scalars[_POWERS[0]], scalars[_POWERS[1]])
    _read_settings(run, stored, {**stored.config, **scalars})
    if kind.startswith("Adam") and not stored.config.get("adaptive_epsilon"):
        run.epsilon = "before_bias_correction"
    elif kind == "RMSprop" and (run.family != "legacy Keras" or "momentum_buffer" in run.slots):
        run.epsilon = "inside_root"
    if stored.pairing and _has_like_shapes(run):
        run.notes.append(
            "The file only numbers its slots, so they are paired in the order of model.trainable_variables, as fit "
            "uses it. If a custom loop gave the optimizer another order, save with tf.train.Checkpoint instead."
        )
    run.notes += _left_to_the_training_loop(stored)
    return run


def _has_like_shapes(run: Run) -> bool:
    """Otherwise the shapes prove the order."""
    return any(len({slot.shape for slot in slots.values()}) < len(slots) for slots in run.slots.values())


def _refuse_unsupported(stored: StoredOptimizer, kind: str) -> None:
    if not kind:
        raise SourceError(
            f"The source does not name the class of {stored.name}. "
            """Give it, as in --optimizer-args '{"class": "Adam"}'."""
        )
    if kind not in SLOTS:
        raise SourceError(
            f"The optimizer in `{stored.name}` is {kind}. Only {SUPPORTED} can be resumed. {_START_AFRESH}"
        )
    if stored.config.get("gradient_accumulation_steps") or any("gradient_accumul" in t.name for t in stored.unlinked):
        raise SourceError(
            f"{stored.name} uses gradient_accumulation_steps, for which torch's optimizers have no state. "
            + _START_AFRESH
        )
    if stored.family in ("TF1", "legacy Keras") and (kind == "AdamW" or stored.config.get("weight_decay")):
        raise SourceError(
            f"{stored.name} is an add-on {kind} whose weight decay ignores the learning rate, unlike torch's. "
            + _START_AFRESH
        )
    strange = [name for name in stored.scalars if name not in (*_NUMBERS, *_COUNTERS, *_POWERS)]
    if any(power in name for name in strange for power in _POWERS):
        raise SourceError(
            f"The source holds several Adam optimizers at different steps ({some(strange)}), and only the graph says "
            "which is whose. Put the checkpoint's .meta file beside it."
        )
    if strange:
        raise SourceError(f"{stored.name} keeps {some(strange)}, which a plain {kind} does not. {_START_AFRESH}")


def _slots(stored: StoredOptimizer, kind: str) -> dict[str, dict[str, Tensor]]:
    if stored.unlinked:
        raise SourceError(
            f"Cannot tell which weight and slot of {kind} each of these is: {some(t.path for t in stored.unlinked)}. "
            "Their names are missing or not unique. "
            + ("Put the checkpoint's .meta file beside it." if stored.family == "TF1" else _NAME_AND_SAVE)
        )
    if strange := [name for name in stored.slots if name not in SLOTS[kind]]:
        raise SourceError(f"{stored.name} keeps the slots {some(strange)}, which {kind} does not. {_START_AFRESH}")
    slots = {SLOTS[kind][name]: members for name, members in stored.slots.items()}
    if not slots and (kind != "SGD" or stored.config.get("momentum")):
        raise SourceError(f"The {kind} in `{stored.name}` was saved before its first step. {_START_AFRESH}")
    if missing := REQUIRED_SLOTS.get(kind, set()) - slots.keys():
        raise SourceError(f"{stored.name} holds nothing for {kind}'s {some(sorted(missing))}. {_START_AFRESH}")
    owners = [set(members) for members in slots.values()]
    if owners and (partial := sorted(set.union(*owners) - set.intersection(*owners))):
        raise SourceError(
            f"{stored.name} holds only some of the slots of {count(len(partial), 'weight')}: {some(partial)}. "
            "Use a complete checkpoint."
        )
    return slots


def _read_settings(run: Run, stored: StoredOptimizer, values: Mapping[str, Any]) -> None:
    numbers = {name: _number(name, v) for name, v in values.items() if name in _NUMBERS and isinstance(v, int | float)}
    settings = tensorflow_defaults(run.kind, run.family) if stored.has_default_config else {}
    settings |= {_RENAMED.get(name, name): value for name, value in numbers.items()}
    if "beta_1" in numbers and "beta_2" in numbers:
        settings["betas"] = (numbers["beta_1"], numbers["beta_2"])
    if "nesterov" in values:
        settings["nesterov"] = bool(values["nesterov"])
    if "weight_decay" in values:
        settings["weight_decay"] = _number("weight_decay", values["weight_decay"] or 0.0)
    if "momentum_buffer" not in run.slots:
        settings |= {"momentum": 0.0, "nesterov": False}
    settings |= {"amsgrad": "max_exp_avg_sq" in run.slots, "centered": "grad_avg" in run.slots, "dampening": 0.0}

    step, schedule = run.step or 0, ""
    if isinstance(config := values.get("learning_rate"), dict):
        name = config.get("class_name")
        schedule = "a function" if name in ("function", "__lambda__") else f"the schedule {name}"
        if (rate := scheduled_rate(config, step)) is not None:
            settings["lr"] = rate
    if "lr" not in settings and "current_learning_rate" in numbers:
        schedule, settings["lr"] = schedule or "a schedule", numbers["current_learning_rate"]
        run.rate_is_stale = True
        run.notes.append("The stored learning rate is that of the last step, so an attached scheduler's rate is kept.")
    if "lr" not in settings and _stores_fixed_rate(stored):
        schedule = schedule or "a schedule or a function"
    if numbers.get("decay") and "lr" in settings:
        schedule = f"lr / (1 + {numbers['decay']:g} × step)"
        settings["lr"] /= 1 + numbers["decay"] * step
    if schedule:
        run.notes.append(
            f"The learning rate followed {schedule}, which does not come along. "
            f"Continue it from step {step:,} with a torch scheduler."
        )
    run.settings = {name: settings[name] for name in SETTINGS[run.kind] if name in settings}


def _stores_fixed_rate(stored: StoredOptimizer) -> bool:
    """Whether a learning rate that was a plain number would be there. TF1 has a config only from its graph."""
    return stored.family == "Keras 3" or "decay" in stored.scalars or (stored.family == "TF1" and bool(stored.config))


def _number(name: str, value: object) -> float:
    """0.9, where float32 made 0.8999999761581421 of it."""
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise SourceError(f"The optimizer's {name} is {value!r}, which cannot be right. Use another checkpoint.")
    if isinstance(value, float) and math.isclose(value, float(np.float32(value)), rel_tol=1e-15):
        return float(str(np.float32(value)))
    return value


def _left_to_the_training_loop(stored: StoredOptimizer) -> list[str]:
    notes = [
        f"TensorFlow clipped the gradients ({name}={limit}), which torch's optimizers do not. Before each step, call "
        f"torch.nn.utils.{call.format(limit)}."
        for name, call in _CLIPPING.items()
        if (limit := stored.config.get(name))
    ]
    if stored.scales_loss:
        notes.append("The loss was scaled. The state does not depend on that; for float16, use torch.amp.GradScaler.")
    if stored.config.get("use_ema"):
        notes.append("The weights' moving average (use_ema) is not continued: see torch.optim.swa_utils.AveragedModel.")
    return notes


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
        (*([("average",)] if o.get("use_ema") else []), *(slot_rounds(kind, o, stored.family == "Keras 3") or ()))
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
        if len(shapes) == 1 and stored.pairing:
            for order in stored.pairing(shapes.pop()):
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
