"""One time step of a GRU or an LSTM, in torch's gate orders: r, z, n and i, f, g, o."""

from collections.abc import Callable, Collection
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

RecurrentActivation = Literal["sigmoid", "keras2_hard_sigmoid", "keras3_hard_sigmoid"]
Activation = Literal[
    "tanh", "relu", "linear", "relu6", "elu", "selu", "softsign", "softplus", "silu", "gelu", RecurrentActivation
]

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "keras2_hard_sigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "keras3_hard_sigmoid": functional.hardsigmoid,
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "linear": lambda x: x,
    **{n: getattr(functional, n) for n in ("relu", "relu6", "elu", "selu", "softsign", "softplus", "silu", "gelu")},
    **_GATES,
}


class Activated:
    """The two activations of a gated layer: `recurrent_activation` for its gates, and `activation` for the rest."""

    activation: Activation = "tanh"  # older pickles do not hold it
    recurrent_activation: RecurrentActivation
    cell_clip: float | None = None  # of an LSTM

    def _set_activations(self, activation: Activation, recurrent_activation: RecurrentActivation) -> None:
        _check("activation", activation, _ACTIVATIONS)
        _check("recurrent_activation", recurrent_activation, _GATES)
        self.activation, self.recurrent_activation = activation, recurrent_activation

    def _has_torch_activations(self) -> bool:
        return (self.activation, self.recurrent_activation) == ("tanh", "sigmoid")

    def _activations_repr(self) -> str:
        own = "" if self.activation == "tanh" else f"activation={self.activation!r}, "
        return f"{own}recurrent_activation={self.recurrent_activation!r}"


def _check(setting: str, name: str, known: Collection[str]) -> None:
    if name in known:
        return
    if name == "hard_sigmoid":
        raise ValueError(
            '"hard_sigmoid" names two functions. Use "keras2_hard_sigmoid" (slope 1/5) if the model ran in TF1, '
            'Keras 2 or tf-keras, and "keras3_hard_sigmoid" (slope 1/6) if it ran in Keras 3.'
        )
    raise ValueError(f"{setting} must be one of {', '.join(known)}, not {name!r}.")


def gru_step(
    from_input: Tensor,
    hidden: Tensor,
    weight_hh: Tensor,
    bias_hh: Tensor | None,
    layer: Activated,
    reset_after: bool,
    kept: Tensor | None = None,
) -> Tensor:
    """`from_input` is the input's product with weight_ih, plus bias_ih. `kept` is the mask of recurrent dropout."""
    seen = hidden if kept is None else hidden * kept
    sizes = [2 * hidden.shape[-1], hidden.shape[-1]]
    input_gates, input_new = torch.split(from_input, sizes, -1)
    weight_gates, weight_new = torch.split(weight_hh, sizes)
    bias_gates, bias_new = (None, None) if bias_hh is None else torch.split(bias_hh, sizes)
    gate, activation = _GATES[layer.recurrent_activation], _ACTIVATIONS[layer.activation]
    reset, update = gate(input_gates + functional.linear(seen, weight_gates, bias_gates)).chunk(2, -1)
    if reset_after:
        recalled = reset * functional.linear(seen, weight_new, bias_new)
    else:
        recalled = functional.linear(reset * seen, weight_new, bias_new)
    return update * hidden + (1 - update) * activation(input_new + recalled)


def rnn_step(total: Tensor, layer: Activated) -> Tensor:
    return _ACTIVATIONS[layer.activation](total)


def lstm_step(gates: Tensor, cell: Tensor, layer: Activated, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The next (h, c), given the four gates before their activations, side by side along `axis`."""
    gate, activation = _GATES[layer.recurrent_activation], _ACTIVATIONS[layer.activation]
    admit, forget, new, emit = gates.chunk(4, axis)
    cell = gate(forget) * cell + gate(admit) * activation(new)
    if layer.cell_clip:
        cell = cell.clamp(-layer.cell_clip, layer.cell_clip)
    return gate(emit) * activation(cell), cell


def initial_state(given: Tensor | None, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if given is None:
        return like.new_zeros(shape)
    if given.shape != shape:  # it might broadcast, and so go unnoticed
        raise ValueError(f"Expected an initial state of shape {shape}, not {tuple(given.shape)}.")
    return given
