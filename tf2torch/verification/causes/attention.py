"""The scale and the mask of attention scores. Both are read off the scores that TensorFlow's softmax was given."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from tf2torch.frontends.torch.recorder import TorchOp
from tf2torch.replay.measure import arrangements
from tf2torch.verification.causes import Guess, Options, Original
from tf2torch.verification.tape import Tape

_MASKED = -5000  # models mask with -1e4, -1e9 or -inf


def attention_options(tape: Tape, step: TorchOp, original: Original) -> Options:
    x = tape.values[step.inputs[0]]
    if step.kind == "softmax" and x.ndim > 2:
        for scores in _scores(original, x.shape):
            yield from _softmax_options(tape, step, scores)
    elif step.kind == "scaled_dot_product_attention":
        key = tape.values[step.inputs[1]]
        for scores in _scores(original, (*x.shape[:-1], key.shape[-2])):
            yield from _fused_options(tape, step, x @ key.mT, scores)


def multi_head_mask_guesses(module: nn.MultiheadAttention, original: Original) -> Iterator[Guess]:
    def attend(keep: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any) -> Any:
        mask = ~keep.reshape(-1, *keep.shape[-2:])
        return type(module).forward(module, query, key, value, attn_mask=mask)

    for op in original.ops:
        if op.kind == "Softmax" and op.inputs[0] in original.flow.shapes:
            keep = original.flow.value(op.inputs[0]) > _MASKED
            argument = "key_padding_mask" if _is_of_keys(keep) else "attn_mask"
            advice = "Pass no mask" if keep.all() else f"Pass {argument}, True where TensorFlow masks"
            yield Guess("mask", f"{_what_is_masked(keep)}. {advice}", partial(attend, keep))


def _scores(original: Original, shape: tuple[int, ...]) -> Iterator[Tensor]:
    for op in original.ops:
        if op.kind == "Softmax" and op.inputs[0] in original.flow.shapes:
            yield from islice(arrangements(original.flow.value(op.inputs[0]), shape, False), 1)


def _softmax_options(tape: Tape, step: TorchOp, scores: Tensor) -> Options:
    def softmax(changed: Tensor) -> Tensor:
        return tape.run(step, {step.inputs[0]: changed})[0]

    x = tape.values[step.inputs[0]]
    keep, own = scores > _MASKED, x > _MASKED
    factor = _factor(x, scores, keep & own)
    scale = f"the scores of the `softmax` before it have another scale. Multiply them by {factor:.8g}"
    yield "attention_scale", scale, lambda: softmax(x * factor)
    if not torch.equal(keep, own) and not (keep & ~own).any():
        mask = f"{_what_is_masked(keep)}. Set those scores to -1e9 before the `softmax`"
        yield "mask", mask, lambda: softmax(x.masked_fill(~keep, -1e9))
        yield "mask", f"{mask}. Also, {scale}", lambda: softmax((x * factor).masked_fill(~keep, -1e9))


def _fused_options(tape: Tape, step: TorchOp, products: Tensor, scores: Tensor) -> Options:
    keep = scores > _MASKED
    factor = _factor(products, scores, keep)
    scale = f"the `{step.kind}` before it has another scale. Pass scale={factor:.8g}"
    yield "attention_scale", scale, lambda: tape.run(step, scale=factor)[0]
    advice = "no mask" if keep.all() else "attn_mask, False where TensorFlow masks,"
    mask = f"{_what_is_masked(keep)}. Pass {advice} to `{step.kind}`"
    if step.arguments[1].get("is_causal"):
        mask += ", and leave out is_causal"
    attend = partial(step.function, *(tape.values[name] for name in step.inputs[:3]), attn_mask=keep)
    yield "mask", mask, partial(attend, scale=step.arguments[1].get("scale"))
    yield "mask", f"{mask}. Also, {scale}", partial(attend, scale=factor)


def _factor(ours: Tensor, theirs: Tensor, where: Tensor) -> float:
    """The least-squares ratio of the two, with no more digits than the message gives."""
    ours, theirs = ours[where].double(), theirs[where].double()
    return float(f"{float(ours @ theirs / (ours @ ours)):.8g}")


def _is_of_keys(keep: Tensor) -> bool:
    return bool((keep == keep[..., :1, :]).all())


def _what_is_masked(keep: Tensor) -> str:
    if keep.all():
        return "TensorFlow masks nothing in this attention"
    if _is_of_keys(keep):
        return "TensorFlow's attention masks the padded keys"
    if torch.equal(keep, torch.ones_like(keep).tril()):
        return "TensorFlow's attention is causal: it masks every later key"
    causal = "" if keep.triu(1).any() else ", every later key among them"
    return f"TensorFlow's attention masks some pairs of query and key{causal}"
