"""Recurrent calls that TensorFlow has in another form. Each is shown to a patcher as one call on a padded batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tf2torch.replay.call import Call
from tf2torch.replay.flow import Flow
from tf2torch.replay.measure import tensors_in
from tf2torch.replay.units import MappedModule, Use


def recorded_steps(unit: MappedModule, flow: Flow, batch: int, width: int) -> int:
    """The length of the sequences that TensorFlow gave this layer, or 0 if they are not of this batch and width."""
    for use in unit.uses:
        for shape in (flow.shapes[name] for name in use.spans[0].inputs):
            if len(shape) == 3 and shape[2] == width and batch in shape[:2]:
                return shape[0] * shape[1] // batch
    return 0


def unpacked(packed: PackedSequence, unit: MappedModule, flow: Flow) -> tuple[Tensor, Tensor]:
    """The sequences, padded as far as TensorFlow's are, and their lengths."""
    steps = recorded_steps(unit, flow, int(packed.batch_sizes[0]), packed.data.shape[-1])
    return pad_packed_sequence(packed, bool(unit.module.batch_first), total_length=max(steps, len(packed.batch_sizes)))


class PackedCall(Call):
    """A call on packed sequences. What TensorFlow has at the padded steps is not compared."""

    def __init__(self, packed: PackedSequence, lengths: Tensor, *call: Any) -> None:
        self._packed, self._lengths = packed, lengths
        self._last_steps = lengths - 1, torch.arange(len(lengths))
        super().__init__(*call)

    @property
    def _batch_first(self) -> bool:
        return bool(self.unit.module.batch_first)

    def _pack(self, padded: Tensor) -> PackedSequence:
        order, lengths = self._packed.sorted_indices, self._lengths
        if order is not None:
            padded, lengths = padded.index_select(0 if self._batch_first else 1, order), lengths[order.cpu()]
        return self._packed._replace(data=pack_padded_sequence(padded, lengths, self._batch_first).data)

    def _apply(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        sequence, state = forward(self._pack(args[0]), *args[1:], **kwargs)
        steps = args[0].shape[1 if self._batch_first else 0]
        return pad_packed_sequence(sequence, self._batch_first, total_length=steps)[0], state

    def _visible(self, value: Tensor) -> Tensor:
        if value.ndim != 3 or value.shape[:2] != self.input.shape[:2]:
            return value
        padding = torch.arange(value.shape[1 if self._batch_first else 0])[:, None] >= self._lengths
        return value.masked_fill((padding.T if self._batch_first else padding)[..., None].to(value.device), 0)

    def possible_inputs(self, use: Use) -> list[Tensor]:
        return list(map(self._visible, super().possible_inputs(use)))

    def returned(self, output: Any) -> Any:
        return self._pack(output[0]), output[1]


class Step(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class LoopCall(Call):
    """All the steps of a cell that the model runs in a loop. An output is the sequence and the last step's result."""

    def __init__(self, steps: list[Step], *call: Any) -> None:
        super().__init__(*call)
        self.output = _joined([step.output for step in steps])

    def _apply(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first, *later = args[0].unbind(1)
        outputs = [forward(first, *args[1:], **kwargs)]
        for step in later:
            outputs.append(forward(step, outputs[-1]))
        return _joined(outputs)

    def results(self, output: Any) -> list[Tensor]:
        return [] if output is None else [output[0], _hidden(output[1])]

    def returned(self, output: Any) -> Any:
        return output[1]


def _hidden(output: Any) -> Tensor:
    return next(tensors_in(output))[1]


def _joined(outputs: list[Any]) -> tuple[Tensor, Any]:
    return torch.stack(list(map(_hidden, outputs)), dim=1), outputs[-1]
