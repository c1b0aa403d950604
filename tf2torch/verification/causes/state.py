"""State that one model keeps from call to call, and the other does not. It shows only over consecutive calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from tf2torch.common.text import some
from tf2torch.verification.causes import Guess


def state_guesses(model: nn.Module) -> Iterator[Guess]:
    """Each attempt is a context, in which some recurrent layers carry their state between calls, or drop it."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.RNNBase)}
    groups = [{name: module} for name, module in layers.items()]
    if len(layers) > 1:
        groups.append(layers)
    for group in groups:
        first, names = next(iter(group)), some(group)
        fix = f"TensorFlow is stateful here. Keep the state that {names} returns, and pass it as hx in the next call"
        yield Guess("state", fix, partial(_with_state, group, carries=True), layer=first)
        fix = f"TensorFlow starts each call from zeros. Pass no hx to {names}"
        yield Guess("state", fix, partial(_with_state, group, carries=False), layer=first)


@contextmanager
def _with_state(layers: Mapping[str, nn.Module], carries: bool) -> Iterator[None]:
    states: dict[nn.Module, Any] = {}

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (args[0] if args else kwargs["input"], states.get(module)), {}

    def after(module: nn.Module, args: Any, output: Any) -> None:
        states[module] = output[1]

    with ExitStack() as stack:
        for module in layers.values():
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            if carries:
                stack.enter_context(module.register_forward_hook(after))
        yield
