"""nn.GRUCell and nn.LSTMCell, with the settings that Keras has and torch lacks."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from tf2torch.nn.gates import Activated, Activation, RecurrentActivation, gru_step, initial_state, lstm_step


class GRUCell(Activated, nn.GRUCell):
    """Takes nn.GRUCell's arguments. `reset_after` has no default, since the same weights fit either setting."""

    def __init__(
        self,
        *args: Any,
        reset_after: bool,
        activation: Activation = "tanh",
        recurrent_activation: RecurrentActivation = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.reset_after = reset_after
        self._set_activations(activation, recurrent_activation)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        hidden = initial_state(hx, _state_shape(input, self.hidden_size), input)
        from_input = functional.linear(input, self.weight_ih, self.bias_ih)
        return gru_step(from_input, hidden, self.weight_hh, self.bias_hh, self, self.reset_after)

    def extra_repr(self) -> str:
        own = f"reset_after={self.reset_after}, {self._activations_repr()}"
        return f"{super().extra_repr()}, {own}"


class LSTMCell(Activated, nn.LSTMCell):
    """Takes nn.LSTMCell's arguments. The state is (h, c), where TF1's is (c, h)."""

    def __init__(
        self,
        *args: Any,
        activation: Activation = "tanh",
        recurrent_activation: RecurrentActivation = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_activations(activation, recurrent_activation)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        shape = _state_shape(input, self.hidden_size)
        hidden, cell = (initial_state(given, shape, input) for given in ((None, None) if hx is None else hx))
        from_input = functional.linear(input, self.weight_ih, self.bias_ih)
        gates = from_input + functional.linear(hidden, self.weight_hh, self.bias_hh)
        return lstm_step(gates, cell, self)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._activations_repr()}"


def _state_shape(input: Tensor, hidden_size: int) -> tuple[int, ...]:
    if input.ndim not in (1, 2):
        raise ValueError(f"A cell takes one time step, (N, features) or (features,), not {tuple(input.shape)}.")
    return (*input.shape[:-1], hidden_size)
