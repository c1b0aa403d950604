"""Padding, stride and dilation of convolutions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor
from torch.nn import functional

from tf2torch.graph.dataflow import DataOp
from tf2torch.replay.units import MappedModule
from tf2torch.verification.causes import Guess, windows
from tf2torch.verification.report import Cause


def convolution_guesses(unit: MappedModule, ops: list[DataOp], given: Tensor, expected: Tensor) -> Iterator[Guess]:
    module: Any = unit.module
    rank = len(module.kernel_size)
    sizes, wanted = given.shape[-rank:], expected.shape[-rank:]
    recorded = [op for op in ops if "strides" in op.settings and op.weights][:1]
    all_strides = [module.stride, *(strides for op in recorded for (strides,) in windows(op, rank, "strides"))]
    pads_same = any(op.settings.get("padding") == "SAME" for op in recorded)
    dilations = [module.dilation, *((rate,) * rank for rate in (1, 2, 3, 4, 6, 8, 12, 16))]
    for strides, dilation in product(dict.fromkeys(all_strides), dict.fromkeys(dilations)):
        reach = [(k - 1) * d + 1 for k, d in zip(module.kernel_size, dilation, strict=True)]
        totals = [max((m - 1) * s + r - n, 0) for m, s, r, n in zip(wanted, strides, reach, sizes, strict=True)]
        same = [total // 2 for total in totals]
        starts = [same, [0] * rank, [r // 2 for r in reach], [r - 1 for r in reach], [(t + 1) // 2 for t in totals]]
        for before in dict.fromkeys(map(tuple, starts)):
            pads = [
                n for low, total in zip(before[::-1], totals[::-1], strict=True) for n in (low, max(total - low, 0))
            ]
            for mode in (
                ("constant", "reflect", "replicate") if any(pads) and dilation == module.dilation else ("constant",)
            ):
                is_same = list(before) == same and pads_same and mode == "constant"
                cause, fix = _describe(module, pads, mode, is_same, strides, dilation)
                padded = partial(functional.pad, pad=pads, mode=mode)
                yield Guess(cause, fix, partial(_convolve, module, pads, mode, strides, dilation), padded)


def _describe(
    module: Any, pads: list[int], mode: str, is_same: bool, strides: Sequence[int], dilation: Sequence[int]
) -> tuple[Cause, str]:
    call = f"F.pad(x, {tuple(pads)}{'' if mode == 'constant' else f', mode={mode!r}'})"
    if is_same and any(pads):
        fix = f'TensorFlow pads "same", here {call}. Use tf2torch.nn.SameConv{len(strides)}d, or that with padding=0'
    else:
        fix = (
            f"TensorFlow pads with {call}. Use that and padding=0"
            if any(pads)
            else "TensorFlow does not pad. Set padding=0"
        )
    settings: dict[Cause, Sequence[int]] = {"stride": strides, "dilation": dilation}
    cause: Cause = "padding"
    fixes = [] if not any(pads) and module.padding in ("valid", (0,) * len(strides)) else [fix]
    for name, value in reversed(settings.items()):
        if tuple(value) != (own := tuple(getattr(module, name))):
            cause = name
            fixes.insert(0, f"its {name} is {own}, TensorFlow's is {tuple(value)}. Set that")
    return cause, ". ".join(fixes or [fix])


def _convolve(module: Any, pads: list[int], mode: str, strides: Any, dilation: Any, x: Tensor) -> Any:
    convolve = getattr(functional, f"conv{len(strides)}d")
    return convolve(functional.pad(x, pads, mode), module.weight, module.bias, strides, 0, dilation, module.groups)


def transposed_guesses(unit: MappedModule, expected: Tensor) -> Iterator[Guess]:
    module: Any = unit.module
    rank = len(module.kernel_size)
    reach = [(k - 1) * d + 1 for k, d in zip(module.kernel_size, module.dilation, strict=True)]
    extra = [max(s - r, 0) for s, r in zip(module.stride, reach, strict=True)]

    def cropped(starts: list[int], x: Tensor) -> Any:
        convolve = getattr(functional, f"conv_transpose{rank}d")
        full = convolve(x, module.weight, module.bias, module.stride, 0, extra, module.groups, module.dilation)
        return full[(..., *(slice(start, start + n) for start, n in zip(starts, expected.shape[-rank:], strict=True)))]

    same = [max(r - s, 0) // 2 for s, r in zip(module.stride, reach, strict=True)]
    fix = f'TensorFlow crops as "same", from {tuple(same)} on. Use tf2torch.nn.SameConvTranspose{rank}d'
    valid = f"TensorFlow does not crop. Set padding=0 and output_padding={tuple(extra)}"
    if all(size % stride == 0 for size, stride in zip(expected.shape[-rank:], module.stride, strict=True)):
        yield Guess("padding", fix, partial(cropped, same))
    yield Guess("padding", valid, partial(cropped, [0] * rank))
