"""nn.RNN, nn.GRU and nn.LSTM, with the settings that Keras has and torch lacks.

Settings that torch has run on its fused kernels; the others in a Python loop over time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tf2torch.nn.gates import Activated, Activation, RecurrentActivation, gru_step, initial_state, lstm_step, rnn_step

_State = Sequence[Tensor]  # (h,) or (h, c)


class _Recurrent(Activated, nn.RNNBase):
    """Takes torch's arguments, and Keras' activations and `recurrent_dropout`.

    A call may have a `mask` of shape (batch, time). Where it is false the state is kept, and the output is the one
    before, or with `zero_masked` zero.
    """

    recurrent_dropout: float = 0  # older pickles hold neither
    zero_masked: bool = False

    def __init__(
        self,
        *args: Any,
        activation: Activation = "tanh",
        recurrent_activation: RecurrentActivation = "sigmoid",
        recurrent_dropout: float = 0,
        zero_masked: bool = False,
        cell_clip: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_activations(activation, recurrent_activation)
        self.recurrent_dropout, self.zero_masked = recurrent_dropout, zero_masked
        self.cell_clip = cell_clip

    def forward(self, input: Any, hx: Any = None, mask: Tensor | None = None) -> tuple[Any, Any]:
        if mask is None and self._is_fused() and not (self.training and self.recurrent_dropout):
            fused: tuple[Any, Any] = super().forward(input, hx)
            return fused
        is_pair = self.mode == "LSTM"
        output, state = self._run(input, (hx or (None, None)) if is_pair else [hx], mask)
        return output, tuple(state) if is_pair else state[0]

    def _is_fused(self) -> bool:
        return self._has_torch_activations() and not self.cell_clip

    def _step(self, from_input: Tensor, state: _State, suffix: str, kept: Tensor | None) -> _State:
        """`suffix` ends the parameters' names, as in "_l1_reverse". `kept` is the mask of recurrent dropout."""
        raise NotImplementedError

    def _affine(self, name: str) -> tuple[Tensor, Tensor | None]:
        return getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}") if self.bias else None

    def _run(self, input: Any, given: Sequence[Tensor | None], mask: Tensor | None) -> tuple[Any, _State]:
        """Bring each of torch's forms of input to time first, and the output back."""
        if isinstance(input, PackedSequence):
            if mask is not None:
                raise ValueError("A PackedSequence has its lengths already. Remove the mask.")
            padded, lengths = pad_packed_sequence(input)
            running = (torch.arange(len(padded))[:, None] < lengths).to(padded.device)
            output, state = self._run_layers(padded, given, running)
            if input.sorted_indices is not None:
                output, lengths = output[:, input.sorted_indices], lengths[input.sorted_indices.cpu()]
            return input._replace(data=pack_padded_sequence(output, lengths).data), state
        if input.ndim not in (2, 3):
            raise ValueError(f"Expected a sequence with 2 axes or a batch of them with 3, not {tuple(input.shape)}.")
        time_axis = 1 if self.batch_first and input.ndim == 3 else 0
        steps = None if mask is None else mask.bool().transpose(0, -1)
        output, state = self._run_layers(input.transpose(0, time_axis), given, steps)
        return output.transpose(0, time_axis), state

    def _run_layers(self, x: Tensor, given: Sequence[Tensor | None], mask: Tensor | None) -> tuple[Tensor, _State]:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        leading = (self.num_layers * len(directions), *x.shape[1:-1])
        widths = (self.proj_size or self.hidden_size, self.hidden_size)
        initial = [initial_state(part, (*leading, width), x) for part, width in zip(given, widths, strict=False)]
        final: list[_State] = []
        for depth in range(self.num_layers):
            if depth:
                x = functional.dropout(x, self.dropout, self.training)
            outputs = []
            for direction in directions:
                output, state = self._scan(x, [part[len(final)] for part in initial], f"_l{depth}{direction}", mask)
                outputs.append(output)
                final.append(state)
            x = torch.cat(outputs, -1)
        return x, [torch.stack(parts) for parts in zip(*final, strict=True)]

    def _scan(self, x: Tensor, state: _State, suffix: str, mask: Tensor | None) -> tuple[Tensor, _State]:
        """One direction of one layer."""
        order = -1 if suffix.endswith("_reverse") else 1
        outputs = [torch.zeros_like(state[0])]
        is_dropping = self.training and self.recurrent_dropout
        kept = functional.dropout(torch.ones_like(state[0]), self.recurrent_dropout) if is_dropping else None
        for time, current in list(enumerate(functional.linear(x, *self._affine(f"ih{suffix}")).unbind()))[::order]:
            stepped = self._step(current, state, suffix, kept)
            output = stepped[0]
            if mask is not None:
                counts = mask[time, ..., None]
                output = torch.where(counts, output, outputs[0 if self.zero_masked else -1])
                stepped = [torch.where(counts, new, old) for new, old in zip(stepped, state, strict=True)]
            state = stepped
            outputs.append(output)
        return torch.stack(outputs[1:][::order]), state

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._activations_repr()}"


class RNN(_Recurrent, nn.RNN):
    """Keras' SimpleRNN. Takes nn.RNN's arguments, with `activation` in the place of `nonlinearity`."""

    def _step(self, from_input: Tensor, state: _State, suffix: str, kept: Tensor | None) -> _State:
        seen = state[0] if kept is None else state[0] * kept
        return [rnn_step(from_input + functional.linear(seen, *self._affine(f"hh{suffix}")), self)]


class GRU(_Recurrent, nn.GRU):
    """Takes nn.GRU's arguments. `reset_after` has no default, since the same weights fit either setting."""

    def __init__(
        self,
        *args: Any,
        reset_after: bool,
        recurrent_activation: RecurrentActivation = "sigmoid",
        activation: Activation = "tanh",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, recurrent_activation=recurrent_activation, activation=activation, **kwargs)
        self.reset_after = reset_after

    def _is_fused(self) -> bool:
        return self.reset_after and super()._is_fused()

    def _step(self, from_input: Tensor, state: _State, suffix: str, kept: Tensor | None) -> _State:
        return [gru_step(from_input, state[0], *self._affine(f"hh{suffix}"), self, self.reset_after, kept)]

    def extra_repr(self) -> str:
        return f"{nn.GRU.extra_repr(self)}, reset_after={self.reset_after}, {self._activations_repr()}"


class LSTM(_Recurrent, nn.LSTM):
    """Takes nn.LSTM's arguments, and TFLite's `cell_clip`."""

    def _step(self, from_input: Tensor, state: _State, suffix: str, kept: Tensor | None) -> _State:
        seen = state[0] if kept is None else state[0] * kept
        hidden, cell = lstm_step(from_input + functional.linear(seen, *self._affine(f"hh{suffix}")), state[1], self)
        return functional.linear(hidden, getattr(self, f"weight_hr{suffix}")) if self.proj_size else hidden, cell
