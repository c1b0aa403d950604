"""Gate orders, TF1's forget bias, and what nn.LSTM and nn.GRU cannot compute."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product
from typing import Any, cast, get_args

import torch
from torch import Tensor, nn

from tf2torch import nn as tf_nn
from tf2torch.nn.gates import Activation, RecurrentActivation
from tf2torch.replay.units import MappedModule
from tf2torch.verification.causes import Guess, Original
from tf2torch.verification.causes.masks import packing_guesses


def recurrent_guesses(unit: MappedModule, original: Original, given: Tensor) -> Iterator[Guess]:
    if not isinstance(unit.module, nn.RNNBase):
        yield from _unmasked_guesses(unit)
        return
    yield from packing_guesses(unit.variant(), original, given)
    yield from (guesses := list(_unmasked_guesses(unit)))
    for guess in (guess for guess in guesses if guess.cause in ("activation", "reset_after")):
        for packing in packing_guesses(cast(nn.RNNBase, guess.attempt), original, given):
            yield replace(packing, cause=guess.cause, fix=f"{guess.fix}. There is a second fault: {packing.fix}")


def _unmasked_guesses(unit: MappedModule) -> Iterator[Guess]:
    module: Any = unit.module
    gates = ""
    if isinstance(module, nn.LSTM | nn.LSTMCell | nn.GRU | nn.GRUCell):
        gates = "ifgo" if isinstance(module, nn.LSTM | nn.LSTMCell) else "rzn"
    tensors = {name: t for name, t in module.named_parameters(recurse=False) if not name.startswith("weight_hr")}
    recipe = f"`layer: {'lstm' if len(gates) == 4 else 'gru'}`"
    orders = list(permutations(range(len(gates)))) if gates else []
    for offset, order in product((0, 1, -1) if len(gates) == 4 else (0,), orders):
        changed = {name: torch.cat([t.chunk(len(gates))[gate] for gate in order]) for name, t in tensors.items()}
        for name in changed:
            if name.startswith("bias_ih") and offset:
                changed[name].chunk(4)[1].add_(offset)
        if list(order) != sorted(order):
            stored = ", ".join(gates[order.index(place)] for place in range(len(gates)))
            fix = f"its gates are in the order {stored}; torch wants {', '.join(gates)}. Use {recipe}"
            yield Guess(
                "gate_order", fix + (" and adds TF1's forget_bias" if offset > 0 else ""), unit.variant(**changed)
            )
        elif offset:
            fix = f"its forget gate's bias is {'short of' if offset > 0 else 'above'} TensorFlow's by 1"
            advice = (
                "TF1 adds forget_bias at run time and Keras does not. Use `layer: lstm`, with `forget_bias` for TF1"
            )
            yield Guess("forget_bias", f"{fix}. {advice}", unit.variant(**changed))

    if getattr(module, "bidirectional", False):
        swapped = {name: tensors[_other_direction(name)] for name in tensors}
        fix = "its two directions are swapped. The backward layer belongs in the _reverse keys"
        yield Guess("swapped_weights", fix, unit.variant(**swapped))
    if gates:
        yield from _other_equations(unit, "LSTM" if len(gates) == 4 else "GRU")
    elif hasattr(module, "nonlinearity"):
        other = "relu" if module.nonlinearity == "tanh" else "tanh"
        fix = f"TensorFlow's activation is {other}. Set nonlinearity={other!r}"
        yield Guess("activation", fix, unit.variant(nonlinearity=other, mode=f"RNN_{other.upper()}"))


def _other_direction(name: str) -> str:
    return name.removesuffix("_reverse") if name.endswith("_reverse") else f"{name}_reverse"


def _other_equations(unit: MappedModule, kind: str) -> Iterator[Guess]:
    module: Any = unit.module
    name = kind + ("Cell" if isinstance(module, nn.RNNCellBase) else "")
    shape = {
        key: getattr(module, key)
        for key in ("bias", "num_layers", "batch_first", "bidirectional")
        if hasattr(module, key)
    }
    resets = [{"reset_after": True}, {"reset_after": False}] if kind == "GRU" else [{}]
    for activation, gates, reset in product(get_args(Activation), get_args(RecurrentActivation), resets):
        settings: dict[str, Any] = {**reset, "activation": activation, "recurrent_activation": gates}
        with torch.device("meta"):
            twin = getattr(tf_nn, name)(module.input_size, module.hidden_size, **shape, **settings)
        if twin.state_dict().keys() != module.state_dict().keys():
            return
        state: dict[str, Tensor] = module.state_dict()
        twin.load_state_dict(state, assign=True)
        call = f"tf2torch.nn.{name}(..., {', '.join(f'{key}={value!r}' for key, value in settings.items())})"
        if reset and reset["reset_after"] != getattr(module, "reset_after", True):
            fix = f"TensorFlow's GRU has reset_after={reset['reset_after']}, which no remapping can fix. Use {call}"
            yield Guess("reset_after", fix, twin.eval())
        else:
            yield Guess(
                "activation", f"TensorFlow's {kind} uses {activation}, and {gates} gates. Use {call}", twin.eval()
            )
