"""Work out all that a torch optimizer gets, and only then put it in, so that an error changes nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint.computed import computed_storage
from tf2torch.common.dtypes import DTYPES
from tf2torch.common.errors import MappingError, SourceError, Tf2TorchError
from tf2torch.common.text import count, some
from tf2torch.distributed.team import Team
from tf2torch.frontends.torch.filling import fill
from tf2torch.optimizers.caveats import doubts
from tf2torch.optimizers.choosing import choose_run, count_steps
from tf2torch.optimizers.hooks import AFFINE, HELD, RECORD, remove_hooks, resume_exactly
from tf2torch.optimizers.kinds import gradient_power
from tf2torch.optimizers.moments import NoRightAnswer, Piece, first_repeat, moment, pieces_of
from tf2torch.optimizers.settings import Settings, check_kind, decays_apart, merge, plain_settings
from tf2torch.optimizers.stored_run import Run
from tf2torch.plan import Plan, Target, build

if TYPE_CHECKING:
    import torch

_LEAVE_OUT = "Leave it out of the optimizer"
_LISTS = {
    "absent": "TensorFlow trained {}, which the torch optimizer does not hold. That state is left behind.",
    "foreign": "Left without state: {} of the torch optimizer that the model's state dict does not hold.",
    "padded": "Part of {} is a constant, such as padding. That part starts with zero moments, and is trained.",
    "narrow": "The state of {} is kept in float16, as the parameters are. Small second moments become zero in it.",
    "held": "TensorFlow did not train {}: frozen, or supplied by the mapping. A step hook keeps them as they are.",
    "loose": "TensorFlow did not train {}: frozen, or supplied by the mapping. Call requires_grad_(False) on them, "
    "or torch will; a second bias of a recurrent layer would double its update.",
    "converted": "The mapping scales or shifts {}. A step hook takes their steps in TensorFlow's units.",
    "drifting": "The mapping scales or shifts {}. Their moments are converted, but their steps will differ.",
}


@dataclass
class State:
    """Of one parameter."""

    moments: dict[str, Target]
    marks: dict[str, Any] = field(default_factory=dict)  # for the hooks


@dataclass
class Transfer:
    run: Run
    step: int
    groups: dict[int, Settings]  # by position; a group without a parameter of the model is left alone
    states: dict[torch.Tensor, State]
    notes: list[str]

    @property
    def targets(self) -> list[Target]:
        return [target for state in self.states.values() for target in state.moments.values()]

    @property
    def needs_hooks(self) -> bool:
        exact = [group for group in self.groups.values() if group[RECORD]]
        # With weight decay, the user may yet mark it as decoupled.
        has_convention = any(
            len(group[RECORD]) > 1 or (group["weight_decay"] and self.run.may_decay) for group in exact
        )
        return has_convention or any(state.marks for state in self.states.values())


def torch_kind(optimizer: torch.optim.Optimizer) -> str:
    import torch

    stock = (name for name in ("AdamW", "Adam", "SGD", "RMSprop") if isinstance(optimizer, getattr(torch.optim, name)))
    return next(stock, type(optimizer).__name__)


def weight_paths(targets: Iterable[Target]) -> set[str]:
    return {_path(tensor) for target in targets for tensor in target.value.sources()}


def plan_transfer(
    optimizer: torch.optim.Optimizer,
    model: torch.nn.Module,
    checkpoint: Checkpoint,
    plan: Plan,
    *,
    exact: bool = True,
    which: str | None = None,
    origin: str = "the torch optimizer",
) -> Transfer:
    targets: dict[torch.Tensor, list[Target]] = {}  # several, if it is tied
    parameters = set(model.parameters())
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key in plan.targets and tensor in parameters:
            targets.setdefault(tensor, []).append(target := plan.targets[key])
            if target.plain is not None or any(map(computed_storage, target.value.sources())):
                fault = "is computed from other weights on one side, so the stored optimizer state is not its own."
                raise _refusal(
                    target, fault, "Start a new optimizer, or map each stored weight to a parameter as it is"
                )
    members = {n: [p for p in group["params"] if p in targets] for n, group in enumerate(optimizer.param_groups)}
    given = {n: plain_settings(optimizer.param_groups[n]) for n in members if members[n]}
    if not given:
        raise Tf2TorchError(
            "The optimizer holds none of the model's parameters. Build it from model.parameters(), after any "
            "`to_empty` or sharding."
        )
    kind, held = torch_kind(optimizer), dict.fromkeys(p for group in members.values() for p in group)
    weights = weight_paths(target for parameter in held for target in targets[parameter])
    run = choose_run(checkpoint, weights, kind, next(iter(given.values())), which)
    check_kind(run, kind, list(given.values()))
    merged, notes = merge(run, kind, list(given.values()), exact, origin)
    groups = dict(zip(given, merged, strict=True))
    step = [count_steps(run, checkpoint, betas) for betas in {group.get("betas") for group in merged}][-1]

    follower = _Follower(run, exact)
    states: dict[torch.Tensor, State] = {}
    for n, group in groups.items():
        for parameter in members[n]:
            state = follower.follow(parameter, targets[parameter], group, decays_apart(kind, given[n], group))
            states |= {parameter: state} if state else {}
        group |= {} if exact else {RECORD: {}}
    follower.refuse_repeats()
    follower.listed["absent"] = sorted(run.trained - weights)
    if foreign := sum(p not in targets for group in optimizer.param_groups for p in group["params"]):
        follower.listed["foreign"] = [count(foreign, "tensor")]
    heading = f"Resuming {run.title} after {count(step, 'step')}."
    notes += [text.format(some(names)) for topic, text in _LISTS.items() if (names := follower.listed.get(topic))]
    moving = {parameter for parameter, state in states.items() if HELD not in state.marks}
    notes += doubts(run, list(given.values()), model, moving)
    if any("initial_lr" in group for group in given.values()):
        notes.append(
            "A scheduler is attached, with the base rate and the count of steps that you gave it. Unless it is at "
            f"step {step:,}, it will replace or multiply the rate as if the run had just begun."
        )
    return Transfer(run, step, groups, states, [heading, *notes, *run.notes])


def _path(tensor: Tensor) -> str:
    """A copy of a shared layer stands for its original."""
    return tensor.owner if tensor.role == "other" and tensor.owner else tensor.path


def _refusal(target: Target, fault: str, fix: str) -> MappingError:
    return MappingError(f"{target.where}: {target.key} {fault}\n{fix}.", malformed=False)


class _Follower:
    """Makes each parameter's state from the rule that makes the parameter."""

    def __init__(self, run: Run, exact: bool) -> None:
        self.run, self.exact, self.trained = run, exact, run.trained
        self.listed: dict[str, list[str]] = {}
        self._followed: list[Target] = []

    def follow(self, parameter: torch.Tensor, tied: list[Target], group: Settings, decays: bool) -> State | None:
        target = self._one_of(tied)
        trained = self._trained_in(target)
        if shadow := next((tensor for tensor in target.value.sources() if tensor.role == "ema"), None):
            fault = f"comes from the moving average {shadow.path}, but the optimizer's state belongs to the raw weight."
            raise _refusal(target, fault, "Map the raw weights")
        if not trained and not parameter.requires_grad:
            return None
        marks: dict[str, Any] = {}
        if trained:
            self._followed.append(target)
            try:
                marks = self._marks(target, pieces_of(target.value), trained, decays)
            except NoRightAnswer as op:
                fault = f"is made with {op}. The optimizer's state has no right value after that."
                raise _refusal(target, fault, f"{_LEAVE_OUT}, or have the torch model do this op") from None
        else:
            self.listed.setdefault("held" if self.exact else "loose", []).append(target.key)
            marks = {HELD: True} if self.exact else {}
        if str(parameter.dtype) == "torch.float16" and self.run.kind != "SGD":
            self.listed.setdefault("narrow", []).append(target.key)
        names = [name for name in self.run.slots if name != "momentum_buffer" or group["momentum"]]
        return State({name: self._moment(target, trained, name, group) for name in names}, marks)

    def refuse_repeats(self) -> None:
        if repeat := first_repeat(self._followed, {t for target in self._followed for t in self._trained_in(target)}):
            weight, (target, *others) = repeat
            also = f", as {some(other.key for other in others)} does" if others else " more than once"
            fault = f"takes values of {weight.path}{also}. TensorFlow trained them as one, and torch would not."
            raise _refusal(target, fault, f"Tie the parameters in the torch model, or {_LEAVE_OUT.lower()}")

    def _trained_in(self, target: Target) -> list[Tensor]:
        """Without slots, as for plain SGD, nothing shows which weights were frozen."""
        return [tensor for tensor in target.value.sources() if not self.run.slots or _path(tensor) in self.trained]

    def _one_of(self, tied: list[Target]) -> Target:
        first, *others = [target for target in tied if self._trained_in(target)] or tied[:1]
        for other in others:
            if weight_paths([other]) != weight_paths([first]):
                fault = f"is tied to {first.key}, but TensorFlow trained {other.origin} and {first.origin} apart."
                raise _refusal(other, fault, "Untie them in the torch model")
        return first

    def _marks(self, target: Target, pieces: list[Piece], trained: Collection[Tensor], decays: bool) -> dict[str, Any]:
        frozen = [piece.weight.path for piece in pieces if piece.weight and piece.weight not in trained]
        # Neither a sign nor, without decay towards zero, an offset makes a difference to the step.
        units = {(abs(piece.scale), piece.offset if decays else 0.0) for piece in pieces if piece.weight}
        if self.exact and (frozen or len(units) > 1):
            fault = "has parts that `scale` or `add` treat differently, so they would need steps of their own."
            if frozen:
                fault = f"joins trained weights with {some(frozen)}, which TensorFlow did not train."
            raise _refusal(target, fault, "Give each part its own parameter, or use load_optimizer with exact=False")
        if frozen or any(piece.weight is None for piece in pieces):
            self.listed.setdefault("padded", []).append(target.key)
        if units <= {(1, 0)}:
            return {}
        self.listed.setdefault("converted" if self.exact else "drifting", []).append(target.key)
        return {AFFINE: units.pop()} if self.exact else {}

    def _moment(self, target: Target, trained: Collection[Tensor], name: str, group: Settings) -> Target:
        slots = {weight: self.run.slots[name][_path(weight)] for weight in trained}
        for weight, slot in slots.items():
            if slot.shape != weight.shape or slot.dtype.kind != "float":
                raise SourceError(f"{slot.path} is {slot.dtype} {slot.shape}, so it is no slot of {weight.path}.")
        factor = 1.0
        if name == "momentum_buffer" and self.run.folds_in_rate:  # SGD adds its velocity; RMSprop subtracts it
            factor = (-1 if self.run.kind == "SGD" else 1) / group[RECORD]["lr"]
        dtype = DTYPES["float64" if any(slot.dtype.itemsize == 8 for slot in slots.values()) else "float32"]
        value = target.value if trained else build.full(target.value.shape, 0, dtype)
        value = moment(value, slots, gradient_power(self.run.kind, name), factor, dtype)
        return Target(f"{target.key}:{name}", value, target.where, target.steps)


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
