"""Other ways to pool, resize, pad, shuffle, flatten and normalise, for one recorded torch operation."""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tf2torch import nn as tf_nn
from tf2torch.frontends.torch.recorder import TorchOp
from tf2torch.graph.dataflow import DataOp
from tf2torch.verification.causes import Options, Original, epsilons_to_try, windows
from tf2torch.verification.report import Cause
from tf2torch.verification.tape import Tape


def spatial_options(tape: Tape, step: TorchOp, original: Original, wanted: Tensor) -> Options:
    ops = original.ops
    args, kwargs = tape.arguments_of(step)
    x, result = tape.values[step.inputs[0]], tape.values.get(step.outputs[0])
    if result is None or not x.is_floating_point():
        return
    if step.kind.startswith(("max_pool", "avg_pool")):
        yield from _pooling(step.kind, x, dict(zip(("x", "kernel_size", "stride"), args, strict=False)) | kwargs, ops)
    elif step.kind in ("interpolate", "upsample"):
        yield from _resizing(x, result.shape[2:])
    elif step.kind == "pixel_shuffle":
        block = result.shape[-1] // x.shape[-1]
        fix = f"depth_to_space orders channels unlike PixelShuffle. Use tf2torch.nn.DepthToSpace({block})"
        yield "depth_to_space", fix, partial(tf_nn.DepthToSpace(block), x)
    elif step.kind == "pixel_unshuffle":
        block = x.shape[-1] // result.shape[-1]
        fix = f"space_to_depth orders channels unlike PixelUnshuffle. Use tf2torch.nn.SpaceToDepth({block})"
        yield "depth_to_space", fix, partial(tf_nn.SpaceToDepth(block), x)
    elif step.kind in ("grid_sample", "roi_align"):
        yield from _cropping(x, original)
    elif step.kind == "local_response_norm":
        for settings in (op.settings for op in ops if op.kind == "LRN"):
            size = 2 * settings.get("depth_radius", 5) + 1
            lrn = {
                "size": size,
                "alpha": settings.get("alpha", 1) * size,
                "beta": settings.get("beta", 0.5),
                "k": settings.get("bias", 1),
            }
            listed = ", ".join(f"{name}={value:.6g}" for name, value in lrn.items())
            fix = f"torch takes the whole window as its size and divides alpha by it. Use LocalResponseNorm({listed})"
            yield "lrn", fix, partial(functional.local_response_norm, x, **lrn)
    elif step.kind == "pad":
        yield from _padding(x, list(args[1] if len(args) > 1 else kwargs["pad"]), wanted)
    elif step.kind in ("layer_norm", "instance_norm", "group_norm", "batch_norm", "rms_norm") and "eps" in kwargs:
        for eps in epsilons_to_try(ops):
            fix = f"the `{step.kind}` before it has epsilon {kwargs['eps']}, TensorFlow's is {eps:g}. Set eps={eps:g}"
            yield "epsilon", fix, partial(lambda eps: tape.run(step, eps=eps)[0], eps)
    elif step.kind in ("flatten", "view", "reshape") and x.ndim > max(result.ndim, 2):
        fix = "TensorFlow flattens with the channels last. Use x.movedim(1, -1) before flattening"
        if result.shape == wanted.shape:
            fix += f", or give the next Linear's rule `with: {{flatten: {[*x.shape[2:], x.shape[1]]}}}`"
            if any("Norm" in op.kind or op.kind == "Rsqrt" for op in ops):
                fix += " and reorder any norm before it alike"
        yield "flatten_order", fix, lambda: x.movedim(1, -1).reshape(result.shape)
        fix = "torch flattens with the channels last, but the mapping reorders for channels first. Remove `flatten`"
        yield "flatten_order", fix, lambda: x.movedim(-1, 1).reshape(result.shape)
    if step.kind in ("view", "reshape", "unflatten") and result.ndim > max(x.ndim, 2):
        fix = "TensorFlow unflattens with the channels last. Reshape to that order, then move the channels to axis 1"
        yield "flatten_order", fix, lambda: x.reshape(result.movedim(1, -1).shape).movedim(-1, 1)


def _pooling(name: str, x: Tensor, given: dict[str, Any], ops: list[DataOp]) -> Options:
    rank = int(name[len("max_pool")])
    own = (name[:3].title(), given["kernel_size"], given.get("stride") or given["kernel_size"])
    recorded: list[tuple[Any, ...]] = [
        (op.kind[:3], *window)
        for op in ops
        if op.kind.startswith(("MaxPool", "AvgPool"))
        for window in windows(op, rank, "ksize", "strides")
    ]
    for number, (kind, kernel, stride) in enumerate([own, *recorded]):
        cause: Cause = "pooling" if number else "padding"
        module = f"{kind}Pool{rank}d({kernel}, {stride})"
        pool = getattr(functional, f"{kind.lower()}_pool{rank}d")
        theirs = "TensorFlow's pooling before it" + (" differs, and" if number else "")
        yield cause, f"{theirs} does not pad. Use nn.{module}", partial(pool, x, kernel, stride)
        same = getattr(tf_nn, f"Same{kind}Pool{rank}d")(kernel, stride)
        yield cause, f'{theirs} pads "same". Use tf2torch.nn.Same{module}', partial(same, x)
        for pads in ((1, 1) * rank, (0, 1) * rank):
            fix = f"TensorFlow pads with zeros before pooling. Use F.pad(x, {pads}), then nn.{module}"
            yield cause, fix, partial(pool, functional.pad(x, pads), kernel, stride)


def _resizing(x: Tensor, size: Any) -> Options:
    linear = ("linear", "bilinear", "trilinear")[len(size) - 1]
    options: list[dict[str, Any]] = [{"mode": "nearest"}, {"mode": "nearest-exact"}]
    options += [{"mode": mode, "align_corners": corners} for mode in (linear, "bicubic") for corners in (False, True)]
    options += [{"mode": mode, "antialias": True} for mode in (linear, "bicubic")]
    for option in options:
        listed = ", ".join(f"{key}={value!r}" for key, value in option.items())
        fix = f"the resizing before it should be F.interpolate(x, size, {listed})"
        yield "resize", fix, partial(functional.interpolate, x, size, **option)
    fix = "the resizing before it is TF1's bilinear, without half-pixel centres. Use tf2torch.nn.ResizeBilinearV1"
    yield "resize", fix, lambda: tf_nn.ResizeBilinearV1(tuple(size))(x)


def _cropping(x: Tensor, original: Original) -> Options:
    def crop(op: DataOp, mode: str) -> Tensor:
        boxes, images, size = (original.operand(op, position) for position in (1, 2, 3))
        top, left, bottom, right = (2 * boxes.to(x)[:, None, None] - 1).unbind(-1)
        down, across = (torch.linspace(0, 1, int(steps)).to(x) for steps in size)
        columns, rows = left.lerp(right, across), top.lerp(bottom, down[:, None])
        grid = [columns.expand(-1, len(down), -1), rows.expand(-1, -1, len(across))]
        return functional.grid_sample(x[images.long()], torch.stack(grid, -1), mode, align_corners=True)

    for op in (op for op in original.ops if op.kind == "CropAndResize"):
        mode = op.settings.get("method", "bilinear")
        fix = (
            "crop_and_resize samples from corner to corner of each box (y1, x1, y2, x2), not at the centres of bins. "
            f"Use F.grid_sample with mode={mode!r} and align_corners=True, on the grid of "
            "torch.linspace(2 * x1 - 1, 2 * x2 - 1, width) and torch.linspace(2 * y1 - 1, 2 * y2 - 1, height)"
        )
        yield "resize", fix, partial(crop, op, mode)


def _padding(x: Tensor, own: list[int], wanted: Tensor) -> Options:
    axes = len(own) // 2
    totals = [[own[2 * axis] + own[2 * axis + 1] for axis in range(axes)]]
    if wanted.ndim == x.ndim:
        totals.append([wanted.shape[-1 - axis] - x.shape[-1 - axis] for axis in range(axes)])
    for total, share, mode in product(totals, (0, 0.5, 0.51, 1), ("constant", "reflect", "replicate")):
        pads = tuple(n for size in total for n in (round(size * share - 0.001), size - round(size * share - 0.001)))
        fix = f"the padding before it should be F.pad(x, {pads}{'' if mode == 'constant' else f', mode={mode!r}'})"
        yield "padding", fix, partial(functional.pad, x, pads, mode)
