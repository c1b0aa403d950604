"""`migrate --optimizer`: the optimizer's state dict, beside the weights in a torch file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.dtypes import DTYPES
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import did_you_mean, size_text
from tf2torch.common.user_code import users_code
from tf2torch.optimizers.choosing import choose_run
from tf2torch.optimizers.hooks import HELD
from tf2torch.optimizers.kinds import SLOTS, same_state, tensorflow_defaults
from tf2torch.optimizers.settings import plain_settings
from tf2torch.optimizers.transfer import Transfer, plan_transfer, torch_kind, weight_paths
from tf2torch.plan import Plan, Target, build
from tf2torch.writers.output import TORCH_SUFFIXES, Destination
from tf2torch.writers.torch_pickle import Placed

if TYPE_CHECKING:
    import torch

_TORCH_NAMES = {"learning_rate": "lr", "epsilon": "eps", "rho": "alpha", "use_nesterov": "nesterov"}
_TORCH_NAMES |= dict.fromkeys(("beta_1", "beta_2", "beta1", "beta2"), "betas")
_NUMBERS = ("lr", "eps", "alpha", "momentum", "weight_decay", "dampening")
_SWITCHES = ("nesterov", "amsgrad", "centered", "maximize", "decoupled_weight_decay")


def checked_arguments(arguments: object) -> dict[str, Any]:
    if arguments is True:
        return {}
    if not isinstance(arguments, Mapping):
        raise Tf2TorchError(f"`optimizer` is of type {type(arguments).__name__}. Pass True, or a dict of settings.")
    for name, value in arguments.items():
        if name in _TORCH_NAMES:
            raise Tf2TorchError(f"--optimizer-args takes torch's names: give `{name}` as `{_TORCH_NAMES[name]}`.")
        if wanted := _unmet(name, value):
            raise Tf2TorchError(f"In --optimizer-args, `{name}` is {value!r}. Give {wanted}.")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}


def _unmet(name: str, value: object) -> str:
    if name in _NUMBERS and not _is_number(value):
        return "a number that is not negative"
    if name in _SWITCHES and not isinstance(value, bool):
        return "true or false, without quotes"
    if name == "betas" and not (isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value))):
        return "two numbers, as in [0.9, 0.999]"
    return ""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


_LONG_RUN = 1_000_000


def configured_optimizers(model: Any, notes: list[str]) -> list[torch.optim.Optimizer]:
    """Those that a LightningModule builds. Only they show the groups, and the order, that Lightning will load."""
    if not hasattr(model, "configure_optimizers"):
        return []
    try:
        return _configure(model)
    except Tf2TorchError as error:
        failure = error
    if getattr(model, "_trainer", True) is None:
        # Schedulers often ask the trainer how long the run is. They are not stored, so any length will do.
        model.trainer = SimpleNamespace(estimated_stepping_batches=_LONG_RUN, max_steps=_LONG_RUN, max_epochs=_LONG_RUN)
        try:
            with suppress(Tf2TorchError):
                return _configure(model)
        finally:
            model.trainer = None
    notes.append(
        f"{failure} So its groups and settings are not used. Unless it passes model.parameters() as they are, the "
        "state will reach the wrong parameters: call tf2torch.load_optimizer in it instead."
    )
    return []


def apply_arguments(optimizer: torch.optim.Optimizer, arguments: Mapping[str, Any]) -> None:
    kind, settings = torch_kind(optimizer), dict(arguments)
    if (named := settings.pop("class", kind)) != kind:
        raise Tf2TorchError(f"--optimizer-args names the class {named}, but configure_optimizers builds {kind}.")
    if strange := settings.keys() - optimizer.defaults.keys():
        raise Tf2TorchError(f"{kind} has no setting `{min(strange)}`. Check --optimizer-args.")
    some_decay = any(group.get("weight_decay") for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        is_excluded = some_decay and not group.get("weight_decay")
        group.update({name: value for name, value in settings.items() if not (is_excluded and name == "weight_decay")})


def _configure(model: Any) -> list[torch.optim.Optimizer]:
    with users_code("configure_optimizers"):
        return list(dict.fromkeys(_optimizers_in(model.configure_optimizers())))


def _optimizers_in(value: object) -> Iterator[torch.optim.Optimizer]:
    import torch

    if isinstance(value, torch.optim.Optimizer):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _optimizers_in(item)


_NO_HOOKS = (
    "A file cannot carry step hooks. To continue exactly, call tf2torch.resume_exactly(optimizer) wherever the "
    "optimizer is built. Without that, torch's own conventions apply."
)


class OptimizerEntries(NamedTuple):
    wrap: str  # the key of the model's state dict
    entries: dict[str, Any]  # beside it
    targets: list[Target]  # the tensors that those refer to
    notes: list[str]


def optimizer_entries(
    output: Destination,
    checkpoint: Checkpoint,
    plan: Plan,
    model: torch.nn.Module | None,
    arguments: bool | Mapping[str, Any],
    ema: bool,
) -> OptimizerEntries:
    if output.path.suffix.lower() not in TORCH_SUFFIXES:
        raise Tf2TorchError("--optimizer needs a torch or Lightning file. Name one, as in -o run.pt or -o run.ckpt.")
    if model is None:
        raise Tf2TorchError("--optimizer needs --model: torch pairs state with parameters by their order alone.")
    if ema:
        raise Tf2TorchError("The optimizer's state belongs to the raw weights. Leave out --ema, or --optimizer.")
    given = checked_arguments(arguments)
    which = given.pop("which", None)
    notes: list[str] = []
    optimizers = configured_optimizers(model, notes)
    origin = "--optimizer-args or configure_optimizers" if given else "configure_optimizers"
    for optimizer in optimizers:
        apply_arguments(optimizer, given)
    if not optimizers:
        optimizers, origin = (
            [_stock(model, checkpoint, plan, given, which)],
            "--optimizer-args or TensorFlow's defaults",
        )
        notes.append(f"The state is for torch.optim.{type(optimizers[0]).__name__}(model.parameters()).")
    transfers = [plan_transfer(each, model, checkpoint, plan, which=which, origin=origin) for each in optimizers]
    targets: dict[str, Target] = {}
    states = [_state_dict(*pair, targets) for pair in zip(optimizers, transfers, strict=True)]

    wrap = output.wrap or "model"
    if output.is_lightning:
        entries = {"optimizer_states": states, **_lightning_progress(sum(transfer.step for transfer in transfers))}
        notes.append("Lightning resumes at that global_step, in epoch 0. Its schedulers start from their beginning.")
    else:
        entries = {"optimizer": states[0] if len(states) == 1 else states, "step": transfers[0].step}
    if clash := entries.keys() & {wrap, *output.extra} - {"global_step"}:
        raise Tf2TorchError(f"--optimizer writes the entry `{min(clash)}`. Use another name in --wrap or --extra.")
    notes += dict.fromkeys(note for transfer in transfers for note in transfer.notes)
    notes.append(f"The optimizer's state adds {size_text(sum(t.value.nbytes for t in targets.values()))}.")
    if any(transfer.needs_hooks for transfer in transfers):
        is_held = any(HELD in state.marks for transfer in transfers for state in transfer.states.values())
        notes.append(f"{_NO_HOOKS} It would also train what TensorFlow did not." if is_held else _NO_HOOKS)
    return OptimizerEntries(wrap, entries, list(targets.values()), notes)


def _stock(
    model: torch.nn.Module, checkpoint: Checkpoint, plan: Plan, given: dict[str, Any], which: str | None
) -> torch.optim.Optimizer:
    import torch

    kind = str(given.pop("class", ""))
    if kind and kind not in SLOTS:
        raise Tf2TorchError(f"--optimizer-args names the class {kind}. {did_you_mean(kind, list(SLOTS))}")
    trained = [plan.targets[key] for key, _ in model.named_parameters() if key in plan.targets]
    run = choose_run(checkpoint, weight_paths(trained), kind, given, which)
    # load_state_dict replaces every setting of the user's optimizer, so none can be left open.
    needed = ["lr"]
    if "momentum_buffer" in run.slots and (run.kind, run.family) != ("RMSprop", "TF1"):
        needed.append("momentum")
    if missing := [name for name in needed if name not in run.settings and name not in given]:
        example = ", ".join(f'"{name}": {0.001 if name == "lr" else 0.9}' for name in missing)
        raise Tf2TorchError(
            f"The source does not store the {' and '.join(missing)} of {run.title}. "
            f"Give TensorFlow's, as in --optimizer-args '{{{example}}}'."
        )
    settings = tensorflow_defaults(run.kind, run.family) | run.settings | given
    kind = kind or ("AdamW" if run.kind == "Adam" and settings["weight_decay"] else run.kind)
    if not settings.get("momentum"):
        settings.pop("nesterov", None)  # which torch refuses without momentum
    if not same_state(kind, run.kind):
        raise Tf2TorchError(f"The source holds {run.title}, not {kind}. Correct the class in --optimizer-args.")
    with users_code(f"Building torch.optim.{kind}", " Check --optimizer-args."):
        built: torch.optim.Optimizer = getattr(torch.optim, kind)(model.parameters(), **settings)
    return built


def _state_dict(optimizer: torch.optim.Optimizer, transfer: Transfer, targets: dict[str, Target]) -> dict[str, Any]:
    """Adds the tensors that it refers to to `targets`."""

    def placed(target: Target) -> Placed:
        key = f"optimizer.{len(targets)}:{target.key}"
        targets[key] = Target(key, target.value, target.where, target.steps)
        return Placed(key)

    states: dict[int, dict[str, Any]] = {}
    groups, first = [], 0
    step = Target("step", build.full((), float(transfer.step), DTYPES["float32"]))
    for position, group in enumerate(optimizer.param_groups):
        for number, parameter in enumerate(group["params"], first):
            if state := transfer.states.get(parameter):
                tensors = ({} if transfer.run.kind == "SGD" else {"step": step}) | state.moments
                states[number] = {name: placed(target) for name, target in tensors.items()} | state.marks
        numbers = list(range(first, first := first + len(group["params"])))
        groups.append(plain_settings(group) | transfer.groups.get(position, {}) | {"params": numbers})
    return {"state": states, "param_groups": groups}


def _lightning_progress(steps: int) -> dict[str, Any]:
    """Lightning takes global_step from its loops, and restores just those of their counters that are present."""
    stepped = {"total": {"ready": steps, "completed": steps}, "current": {"ready": 0, "completed": 0}}
    zeroed = {part: {"ready": 0, "started": 0, "completed": 0} for part in ("total", "current")}
    fit_loop = {
        "epoch_loop.state_dict": {"_batches_that_stepped": steps},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": {"step": stepped, "zero_grad": zeroed}},
        "epoch_loop.manual_optimization.optim_step_progress": stepped,
    }
    loops = {"fit_loop": fit_loop, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}
    return {"global_step": steps, "lr_schedulers": [], "loops": loops}
