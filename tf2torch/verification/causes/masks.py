"""Padded steps, which Keras skips wherever a mask reaches, and torch only when told to."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map_only

from tf2torch.frontends.torch.recorder import TorchOp
from tf2torch.replay.measure import arrangements
from tf2torch.verification.causes import Guess, Options, Original
from tf2torch.verification.tape import Tape

_MAX_MASKS = 3


def step_masks(original: Original, batch: int, steps: int) -> list[Tensor]:
    """TensorFlow's values here that could say which steps are real, each as (batch, steps)."""
    flow, masks = original.flow, list[Tensor]()
    names = dict.fromkeys(name for op in original.ops for name in (*op.inputs, *op.outputs) if name in flow.shapes)
    for name in names:
        kind, options = flow.trace.dtypes[name].kind, []
        if kind == "bool":
            options = list(islice(arrangements(flow.value(name), (batch, steps), False), 2))
        elif kind == "int" and flow.shapes[name] == (batch,):  # TF1's sequence_length
            lengths = flow.value(name)
            options = [torch.arange(steps, device=lengths.device) < lengths[:, None]]
        for mask in options:
            if mask.any() and not mask.all() and not any(torch.equal(mask, other) for other in masks):
                masks.append(mask)
    return masks[:_MAX_MASKS]


def packing_guesses(module: nn.RNNBase, original: Original, given: Tensor) -> Iterator[Guess]:
    if given.ndim != 3:
        return
    batch, steps = given.shape[:2] if module.batch_first else given.shape[1::-1]
    for mask in step_masks(original, batch, steps):
        fix = (
            "TensorFlow skips the steps that its mask marks as padding. Pack the input with "
            f"pack_padded_sequence(x, lengths, batch_first={module.batch_first}, enforce_sorted=False)"
        )
        if (mask[:, 1:] & ~mask[:, :-1]).any():
            fix += ", after moving the real steps to the front of each row"
        fix += ". Read the last step from h_n, and a sequence through pad_packed_sequence"
        if not mask.any(1).all():
            fix += ". A row with no real step gives zeros"
        yield Guess("mask", fix, partial(_packed, module, mask, False))
        fix += ", then fill each padded step with the output before it"
        yield Guess("mask", fix, partial(_packed, module, mask, True))


def _packed(module: nn.RNNBase, mask: Tensor, repeats: bool, input: Tensor, hx: Any = None) -> Any:
    rows = input if module.batch_first else input.transpose(0, 1)
    real_first, lengths = (~mask).long().argsort(dim=1, stable=True), mask.sum(1)
    rows = rows.take_along_dim(real_first[..., None], 1)
    packed = pack_padded_sequence(rows, lengths.clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
    packed, state = type(module).forward(module, packed, hx)
    seen = mask.cumsum(1)
    output = pad_packed_sequence(packed, batch_first=True)[0].take_along_dim((seen - 1).clamp(min=0)[..., None], 1)
    output = output.masked_fill((seen == 0 if repeats else ~mask)[..., None], 0)
    state = tree_map_only(Tensor, lambda part: part.masked_fill((lengths == 0)[:, None], 0), state)
    return output if module.batch_first else output.transpose(0, 1), state


def masked_mean_options(tape: Tape, step: TorchOp, original: Original) -> Options:
    x, result = tape.values[step.inputs[0]], tape.values[step.outputs[0]]
    if step.kind not in ("mean", "adaptive_avg_pool1d") or x.ndim != 3:
        return

    def mean(mask: Tensor, axis: int) -> Tensor:
        return (x.masked_fill(~mask, 0).sum(axis) / mask.sum(axis)).reshape(result.shape)

    for axis in (1, 2):
        for mask in step_masks(original, len(x), x.shape[axis]):
            code = f"(x * mask).sum({axis}) / mask.sum({axis})"
            fix = f"TensorFlow's mean leaves out the padded steps. Use {code} for the `{step.kind}` before it"
            yield "mask", fix, partial(mean, mask.unsqueeze(3 - axis), axis)
