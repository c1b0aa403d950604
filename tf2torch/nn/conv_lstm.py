"""The convolutional LSTM, which torch lacks."""

from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tf2torch.nn.gates import Activated, Activation, RecurrentActivation, initial_state, lstm_step
from tf2torch.nn.padding import Padding, Size, is_same, pad_same, per_axis


class _ConvLSTM(Activated, nn.Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        *,
        recurrent_activation: RecurrentActivation,
        activation: Activation = "tanh",
        padding: Padding = "valid",
        dilation: Size = 1,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.hidden_channels = in_channels, hidden_channels
        sizes = (per_axis(size, self._rank) for size in (kernel_size, stride, dilation))
        self.kernel_size, self.stride, self.dilation = sizes
        self.padding = "same" if is_same(padding) else "valid"
        self._set_activations(activation, recurrent_activation)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(4 * hidden_channels, *shape, device=device, dtype=dtype))

        self.weight_ih = parameter(in_channels, *self.kernel_size)
        self.weight_hh = parameter(hidden_channels, *self.kernel_size)
        self.bias = parameter() if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self.hidden_channels * prod(self.kernel_size)) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if input.ndim != 3 + self._rank:
            axes = ", ".join(("depth", "height", "width")[-self._rank :])
            raise ValueError(f"Expected (batch, time, channels, {axes}), not {tuple(input.shape)}.")
        convolve = getattr(functional, f"conv{self._rank}d")
        frames = input.flatten(0, 1)
        if self.padding == "same":
            frames = pad_same(frames, self.kernel_size, self.stride, self.dilation)
        from_input = convolve(frames, self.weight_ih, self.bias, self.stride, 0, self.dilation)
        shape = (input.shape[0], self.hidden_channels, *from_input.shape[2:])
        hidden, cell = (initial_state(given, shape, input) for given in ((None, None) if hx is None else hx))
        outputs = []
        for current in torch.unflatten(from_input, 0, input.shape[:2]).unbind(1):
            # Keras applies stride, dilation and padding to the input only.
            gates = current + convolve(pad_same(hidden, self.kernel_size), self.weight_hh)
            hidden, cell = lstm_step(gates, cell, self, axis=1)
            outputs.append(hidden)
        return torch.stack(outputs, 1), (hidden, cell)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.hidden_channels}, {settings}, {self._activations_repr()}"


class ConvLSTM1d(_ConvLSTM):
    """ConvLSTM1D: (N, T, C, L) -> every step's output, and the last (h, c)."""

    _rank = 1


class ConvLSTM2d(_ConvLSTM):
    """ConvLSTM2D: (N, T, C, H, W) -> every step's output (N, T, hidden_channels, H', W'), and the last (h, c).

    `recurrent_activation` has no default, since Keras 2's is its hard sigmoid and Keras 3's the sigmoid.
    """

    _rank = 2


class ConvLSTM3d(_ConvLSTM):
    """ConvLSTM3D: (N, T, C, D, H, W) -> every step's output, and the last (h, c)."""

    _rank = 3
