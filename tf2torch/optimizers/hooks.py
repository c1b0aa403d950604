"""Make a stock torch optimizer take TensorFlow's steps.

The hooks hold nothing themselves. They follow marks in the param groups and in the state, which `state_dict` saves,
and undo each change after the step. So between steps the optimizer is a plain one, and loads without them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.optimizers.kinds import gradient_power

if TYPE_CHECKING:
    import torch
    from torch.optim import Optimizer

RECORD, VERSION = "tf2torch", 1  # in a param group: the conventions that it follows
HELD = "tf2torch_held"  # in a parameter's state: TensorFlow did not train it
AFFINE = "tf2torch_affine"  # in a parameter's state: it is scale × TensorFlow's weight + offset
_PENDING = "_tf2torch_pending"
_ALMOST_NO_RATE = 1e-20
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "grad_avg", "momentum_buffer")

Group = dict[str, Any]
Change = Generator[None, bool, None]  # makes a change, is told whether the step took place, and undoes it
AnyOptimizer = TypeVar("AnyOptimizer")


def resume_exactly(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Add the step hooks that no file can carry, before or after `load_state_dict`.

    They act only on state that came from `load_optimizer` or `migrate --optimizer`.

    Args:
        optimizer: A torch optimizer.

    Returns:
        The same optimizer. Nothing is raised: one that needs no hooks steps as before.

    Example:
        >>> summary = tf2torch.migrate("model.keras", "net.yaml", "out.pt", model=Net(), optimizer=True)
        >>> optimizer = tf2torch.resume_exactly(torch.optim.Adam(Net().parameters()))
        >>> optimizer.load_state_dict(torch.load("out.pt")["optimizer"])
    """
    inner = unwrapped(optimizer)
    remove_hooks(inner)
    inner.register_step_pre_hook(_before_step)
    inner.register_step_post_hook(_after_step)
    inner.register_state_dict_pre_hook(abandon_step)
    inner.register_load_state_dict_pre_hook(abandon_step)
    return optimizer


def unwrapped(optimizer: Any) -> Optimizer:
    """Lightning and Accelerate hand out wrappers."""
    base = require("torch", "A torch optimizer").optim.Optimizer
    while isinstance(inner := getattr(optimizer, "optimizer", None), base) and inner is not optimizer:
        optimizer = inner
    if not isinstance(optimizer, base):
        raise Tf2TorchError(f"The optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
    found: Optimizer = optimizer
    return found


def remove_hooks(optimizer: Optimizer) -> None:
    abandon_step(optimizer)
    for kind in ("step_pre", "step_post", "state_dict_pre", "load_state_dict_pre"):
        hooks = getattr(optimizer, f"_optimizer_{kind}_hooks")
        for key in [key for key, hook in hooks.items() if hook in (_before_step, _after_step, abandon_step)]:
            del hooks[key]


def abandon_step(optimizer: Optimizer, *_: object) -> None:
    """Undo what a step left behind that was interrupted."""
    _finish(optimizer, stepped=False)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _begin(optimizer)
    abandon_step(optimizer)

    def then_begin() -> Any:  # the gradients exist only once the closure has run, which is how Lightning steps
        loss = closure()
        _begin(optimizer)
        return loss

    return ((args[0], then_begin, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": then_begin})


def _after_step(optimizer: Optimizer, *_: object) -> None:
    overflow = getattr(optimizer, "found_inf", None)  # GradScaler lets a fused optimizer skip the step itself
    _finish(optimizer, stepped=overflow is None or not overflow)


def _begin(optimizer: Optimizer) -> None:
    import torch

    abandon_step(optimizer)
    pending = vars(optimizer).setdefault(_PENDING, [])
    with torch.no_grad():
        for change in _changes(optimizer):
            next(change)
            pending.append(change)


def _finish(optimizer: Optimizer, stepped: bool) -> None:
    import torch

    pending = vars(optimizer).get(_PENDING, [])
    with torch.no_grad():
        while pending:
            try:
                pending.pop().send(stepped)
            except StopIteration:
                continue


def _changes(optimizer: Optimizer) -> Iterator[Change]:
    groups = [group for group in optimizer.param_groups if RECORD in group]
    if any(group[RECORD].get("version") != VERSION for group in groups):
        raise Tf2TorchError("This optimizer's state was written by a newer tf2torch. Upgrade tf2torch.")
    states = {p: optimizer.state[p] for group in groups for p in group["params"] if optimizer.state.get(p)}
    step = _common_step(list(states.values())) if any("betas" in group for group in groups) else 0
    for group in groups:
        record = group[RECORD]
        for parameter in (p for p in group["params"] if p.grad is not None and p in states):
            if states[parameter].get(HELD):
                yield _gradient(parameter, None)
            elif AFFINE in states[parameter]:
                yield _gradient(parameter, parameter.grad * states[parameter][AFFINE][0])
                yield _tensorflow_units(parameter, states[parameter], "RMSprop" if "alpha" in group else "")
        moving = [parameter for parameter in group["params"] if parameter.grad is not None]
        if record.get("decoupled_decay") and group["weight_decay"]:
            yield _decayed(moving, 1 - float(group["lr"]) * group["weight_decay"])
            yield _setting(group, "weight_decay", 0)
        if "lr" in record:
            yield _momentum_at_new_rate(group, [states.get(parameter, {}) for parameter in group["params"]])
        if record.get("epsilon") == "before_bias_correction":
            yield _setting(group, "eps", group["eps"] / math.sqrt(1 - float(group["betas"][1]) ** (step + 1)))
        elif record.get("epsilon") == "inside_root":
            yield _inside_root([_square_average(optimizer, group, p) for p in moving], group["eps"], group["alpha"])
            yield _setting(group, "eps", 0.0)


def _common_step(states: list[dict[str, Any]]) -> float:
    """TensorFlow has one count, which also goes on for a weight that gets no gradient."""
    steps = [float(state["step"]) for state in states]
    latest = max(steps, default=0)
    for state, step in zip(states, steps, strict=True):
        if step != latest:
            state["step"].fill_(latest)
    return latest


def _setting(group: Group, name: str, value: float) -> Change:
    usual, group[name] = group[name], value
    yield
    group[name] = usual


def _gradient(parameter: torch.Tensor, stand_in: torch.Tensor | None) -> Change:
    own, parameter.grad = parameter.grad, stand_in
    yield
    if parameter.grad is stand_in:
        parameter.grad = own


def _tensorflow_units(parameter: torch.Tensor, state: dict[str, Any], kind: str) -> Change:
    scale, offset = state[AFFINE]
    factors = [(state[name], scale ** gradient_power(kind, name)) for name in _MOMENTS if name in state]
    parameter.sub_(offset).div_(scale)
    for slot, factor in factors:
        slot.mul_(factor)
    yield
    parameter.mul_(scale).add_(offset)
    for slot, factor in factors:
        slot.div_(factor)


def _decayed(parameters: list[torch.Tensor], factor: float) -> Change:
    for parameter in parameters:
        parameter.mul_(factor)
    stepped = yield
    if not stepped:
        for parameter in parameters:
            parameter.div_(factor)


def _momentum_at_new_rate(group: Group, states: list[dict[str, Any]]) -> Change:
    """TensorFlow sums updates, so a new rate applies only to new gradients. The record says the buffers' rate."""
    buffers = [state["momentum_buffer"] for state in states if state.get("momentum_buffer") is not None]

    def express_at(rate: float) -> None:
        if rate != group[RECORD]["lr"]:
            for buffer in buffers:
                buffer.mul_(group[RECORD]["lr"] / rate)
        group[RECORD]["lr"] = rate

    last, rate = group[RECORD]["lr"], group["lr"]
    if rate > _ALMOST_NO_RATE:
        express_at(float(rate))
        yield
    else:  # at a rate of zero, the weights still coast
        express_at(_ALMOST_NO_RATE)
        group["lr"] = _ALMOST_NO_RATE
        yield
        group["lr"] = rate
        express_at(last)


def _square_average(optimizer: Optimizer, group: Group, parameter: torch.Tensor) -> torch.Tensor:
    """RMSprop would make a missing state only within the step, which is too late."""
    import torch

    if not (state := optimizer.state[parameter]):
        state["step"] = torch.zeros((), device=parameter.device if group.get("capturable") else "cpu")
        wanted = {"square_avg": True, "momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        state |= {name: torch.zeros_like(parameter) for name, is_kept in wanted.items() if is_kept}
    average: torch.Tensor = state["square_avg"]
    return average


def _inside_root(averages: list[torch.Tensor], eps: float, alpha: float) -> Change:
    """The step multiplies the average by alpha, and so takes the root of TensorFlow's average plus eps²."""
    for average in averages:
        average.add_(eps**2 / alpha)
    stepped = yield
    for average in averages:
        average.sub_(eps**2 if stepped else eps**2 / alpha).clamp_(min=0)
