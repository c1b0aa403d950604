"""The settings of each param group: what the source stores, and otherwise what the user gave."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.optimizers.hooks import RECORD, VERSION
from tf2torch.optimizers.kinds import SETTINGS, same_state
from tf2torch.optimizers.stored_run import Run

Settings = dict[str, Any]


def plain_settings(group: Mapping[str, Any]) -> Settings:
    """With numbers in place of tensors, and with epsilon as it was before any earlier call."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        return value.item() if getattr(value, "shape", None) in ((), (1,)) else value

    settings = {name: plain(value) for name, value in group.items() if name not in ("params", "param_names", RECORD)}
    if group.get(RECORD, {}).get("epsilon") == "inside_root":
        settings["eps"] = float(f"{settings['eps'] ** 2:.15g}")
    return settings


def check_kind(run: Run, kind: str, groups: Sequence[Settings]) -> None:
    """`kind` is the torch optimizer's class."""
    decays = run.settings.get("weight_decay", run.kind == "AdamW") and same_state(run.kind, "Adam")
    is_decoupled = kind == "AdamW" or all(group.get("decoupled_weight_decay") for group in groups)
    if not same_state(run.kind, kind) or (decays and not is_decoupled):
        right, with_decay = ("AdamW", " with decoupled weight decay") if decays else (run.kind, "")
        raise Tf2TorchError(
            f"The source holds {run.title}{with_decay}, but the torch optimizer is {kind}. Use torch.optim.{right}."
        )


def merge(
    run: Run, kind: str, groups: Sequence[Settings], exact: bool, origin: str
) -> tuple[list[Settings], list[str]]:
    """What each group gets, and what to tell the user. `origin` says where the groups' values came from."""
    merged, notes = [], []
    some_decay = any(group["weight_decay"] for group in groups)
    for number, group in enumerate(groups):
        stored = dict(run.settings)
        if not run.may_decay and (kind == "AdamW" or group.get("decoupled_weight_decay")):
            stored["weight_decay"] = 0.0
        elif some_decay and not group["weight_decay"]:
            stored.pop("weight_decay", None)  # the user's way to exclude weights from decay
        if run.rate_is_stale and "initial_lr" in group:
            del stored["lr"]  # most schedulers multiply the rate, so they would stay a step behind for good
        new = {name: group[name] for name in SETTINGS[run.kind]} | stored
        _check(run, new)
        label = f" in group {number}" if len(groups) > 1 else ""
        if changes := [f"{name} {group[name]} → {new[name]}" for name in stored if new[name] != group[name]]:
            notes.append(f"Set from the source{label}: {', '.join(changes)}.")
        if kept := [f"{name}={new[name]}" for name in SETTINGS[run.kind] if name not in {*run.settings, *stored}]:
            notes.append(f"Not stored, so taken from {origin}{label}: {', '.join(kept)}. They must be TensorFlow's.")
        record: Settings = {"version": VERSION}
        if run.epsilon:
            record["epsilon"] = run.epsilon
        if run.epsilon == "inside_root":
            notes.append(f"Set eps to the root of {new['eps']:g}, since TensorFlow adds it inside the square root.")
            new["eps"] = math.sqrt(new["eps"])
        if run.folds_in_rate and new["momentum"]:
            record["lr"] = new["lr"] or 1.0
        if run.settings.get("weight_decay") and not same_state(kind, "Adam"):
            record["decoupled_decay"] = True
        merged.append(new | {RECORD: record})
    notes += _remarks(run, kind, groups, merged) + _conventions(merged, exact)
    return merged, list(dict.fromkeys(notes))


def decays_apart(kind: str, given: Settings, new: Settings) -> bool:
    """Whether the group shrinks its weights, apart from their gradients."""
    is_decoupled = kind == "AdamW" or given.get("decoupled_weight_decay") or new[RECORD].get("decoupled_decay")
    return bool(new["weight_decay"] and is_decoupled)


def _check(run: Run, settings: Settings) -> None:
    always_has_slot = (run.kind, run.family) in (("SGD", "tf-keras"), ("RMSprop", "TF1"))
    is_unknown = "momentum" not in run.settings and "momentum_buffer" in run.slots
    if is_unknown and not always_has_slot and not settings["momentum"]:
        raise Tf2TorchError(
            f"{run.title} was trained with momentum, but the source does not store how much. "
            "Give the torch optimizer TensorFlow's `momentum`."
        )
    if run.epsilon == "inside_root" and not settings["alpha"]:
        raise Tf2TorchError("With rho=0, torch's RMSprop cannot add epsilon inside the root. Start a fresh optimizer.")
    if max(settings.get("betas", [0])) >= 1:
        raise Tf2TorchError(f"The betas {settings['betas']} are not below 1, as torch needs. Start a fresh optimizer.")


def _remarks(run: Run, kind: str, groups: Sequence[Settings], merged: Sequence[Settings]) -> list[str]:
    notes = []
    apart = [decays_apart(kind, given, new) for given, new in zip(groups, merged, strict=True)]
    if any(apart):
        notes.append("No source stores exclude_from_weight_decay. Such weights need a group with weight_decay=0.")
    elif any(new["weight_decay"] for new in merged):
        notes.append(f"torch's {kind} adds weight_decay to the gradient, as an L2 regularizer in the loss does.")
        if run.may_decay:
            fix = "use AdamW" if kind == "Adam" else f'set group["{RECORD}"]["decoupled_decay"] = True in each group'
            notes.append(f"If it stands for the Keras optimizer's own weight_decay, which is decoupled, {fix}.")
    if any(group.get("capturable") for group in groups):
        notes.append("A captured CUDA graph does not run step hooks again when it is replayed.")
    return notes


def _conventions(groups: Sequence[Settings], exact: bool) -> list[str]:
    records = [group[RECORD] for group in groups]
    differences = {
        "adds epsilon before the bias correction": any(r.get("epsilon") == "before_bias_correction" for r in records),
        "adds epsilon inside the square root": any(r.get("epsilon") == "inside_root" for r in records),
        "applies a changed learning rate to new gradients only": any("lr" in r for r in records),
        "decouples weight decay from the gradient": any("decoupled_decay" in r for r in records),
    }
    listed = ", and ".join(text for text, applies in differences.items() if applies)
    outcome = "A step hook does the same." if exact else "torch does not, so the steps will differ."
    return [f"TensorFlow {listed}. {outcome}"] if listed else []
