"""nn.GRU and nn.LSTM, with the settings that Keras has and torch lacks.

Settings that torch has run on its fused kernels; the others in a Python loop over time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tf2torch.nn.gates import Activated, Activation, RecurrentActivation, gru_step, initial_state, lstm_step

_State = Sequence[Tensor]  # (h,) or (h, c)
_Step = Callable[[Tensor, _State, str], _State]  # the string ends the parameters' names, as in "_l1_reverse"


class GRU(Activated, nn.GRU):
    """Takes nn.GRU's arguments. `reset_after` has no default, since the same weights fit either setting."""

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

    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        if self.reset_after and self._has_torch_activations():
            return super().forward(input, hx)
        output, (hidden,) = _run(self, self._step, input, [hx], [self.hidden_size])
        return output, hidden

    def _step(self, from_input: Tensor, state: _State, suffix: str) -> _State:
        weight, bias = _affine(self, f"hh{suffix}")
        return [gru_step(from_input, state[0], weight, bias, self, self.reset_after)]

    def extra_repr(self) -> str:
        own = f"reset_after={self.reset_after}, {self._activations_repr()}"
        return f"{super().extra_repr()}, {own}"


class LSTM(Activated, nn.LSTM):
    """Takes nn.LSTM's arguments."""

    def __init__(
        self,
        *args: Any,
        activation: Activation = "tanh",
        recurrent_activation: RecurrentActivation = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_activations(activation, recurrent_activation)

    def forward(self, input: Any, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Any, tuple[Tensor, Tensor]]:
        if self._has_torch_activations():
            return super().forward(input, hx)
        widths = [self.proj_size or self.hidden_size, self.hidden_size]
        output, (hidden, cell) = _run(self, self._step, input, (None, None) if hx is None else hx, widths)
        return output, (hidden, cell)

    def _step(self, from_input: Tensor, state: _State, suffix: str) -> _State:
        gates = from_input + functional.linear(state[0], *_affine(self, f"hh{suffix}"))
        hidden, cell = lstm_step(gates, state[1], self)
        return functional.linear(hidden, getattr(self, f"weight_hr{suffix}")) if self.proj_size else hidden, cell

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._activations_repr()}"


def _affine(rnn: nn.RNNBase, name: str) -> tuple[Tensor, Tensor | None]:
    return getattr(rnn, f"weight_{name}"), getattr(rnn, f"bias_{name}") if rnn.bias else None


def _run(
    rnn: nn.RNNBase, step: _Step, input: Tensor | PackedSequence, given: Sequence[Tensor | None], widths: Sequence[int]
) -> tuple[Tensor | PackedSequence, _State]:
    """Bring each of torch's forms of input to time first, and the output back."""
    if isinstance(input, PackedSequence):
        padded, lengths = pad_packed_sequence(input)
        running = (torch.arange(len(padded))[:, None] < lengths)[..., None].to(padded.device)
        output, state = _run_layers(rnn, step, padded, given, widths, running)
        if input.sorted_indices is not None:
            output, lengths = output[:, input.sorted_indices], lengths[input.sorted_indices.cpu()]
        return input._replace(data=pack_padded_sequence(output, lengths).data), state
    if input.ndim not in (2, 3):
        raise ValueError(f"Expected a sequence with 2 axes or a batch of them with 3, not {tuple(input.shape)}.")
    time_axis = 1 if rnn.batch_first and input.ndim == 3 else 0
    output, state = _run_layers(rnn, step, input.transpose(0, time_axis), given, widths, None)
    return output.transpose(0, time_axis), state


def _run_layers(
    rnn: nn.RNNBase,
    step: _Step,
    sequence: Tensor,
    given: Sequence[Tensor | None],
    widths: Sequence[int],
    running: Tensor | None,
) -> tuple[Tensor, _State]:
    directions = ("", "_reverse") if rnn.bidirectional else ("",)
    leading = (rnn.num_layers * len(directions), *sequence.shape[1:-1])
    initial = [initial_state(part, (*leading, width), sequence) for part, width in zip(given, widths, strict=True)]
    final: list[_State] = []
    for depth in range(rnn.num_layers):
        if depth:
            sequence = functional.dropout(sequence, rnn.dropout, rnn.training)
        outputs = []
        for direction in directions:
            suffix = f"_l{depth}{direction}"
            from_input = functional.linear(sequence, *_affine(rnn, f"ih{suffix}"))
            output, state = _scan(step, from_input, [part[len(final)] for part in initial], suffix, running)
            outputs.append(output)
            final.append(state)
        sequence = torch.cat(outputs, -1)
    return sequence, [torch.stack(parts) for parts in zip(*final, strict=True)]


def _scan(step: _Step, from_input: Tensor, state: _State, suffix: str, running: Tensor | None) -> tuple[Tensor, _State]:
    """One direction of one layer. Where `running` is false, a sequence has ended and keeps its state."""
    order = -1 if suffix.endswith("_reverse") else 1
    outputs = []
    for time, current in list(enumerate(from_input.unbind()))[::order]:
        stepped = step(current, state, suffix)
        if running is not None:
            stepped = [torch.where(running[time], new, old) for new, old in zip(stepped, state, strict=True)]
        state = stepped
        outputs.append(state[0])
    return torch.stack(outputs[::order]), state
