"""Check `--optimizer-args` before it reaches a torch optimizer, whose groups accept any value."""

import math
from collections.abc import Mapping
from typing import Any

from tf2torch.common.errors import Tf2TorchError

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
