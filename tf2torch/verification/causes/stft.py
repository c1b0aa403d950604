"""tf.signal.stft starts its frames at the first sample, and pads a short window on the right. Torch centres both."""

from __future__ import annotations

from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from tf2torch.frontends.torch.recorder import TorchOp
from tf2torch.verification.causes import Options
from tf2torch.verification.tape import Tape


def stft_options(tape: Tape, step: TorchOp) -> Options:
    if step.kind != "stft":
        return
    args, kwargs = tape.arguments_of(step)
    given = dict(zip(("input", "n_fft", "hop_length", "win_length", "window"), args, strict=False)) | kwargs
    x, size = given["input"], given["n_fft"]
    hop, length = given.get("hop_length") or size // 4, given.get("win_length") or size
    windows = {f"torch.{name}({length})": getattr(torch, name)(length) for name in ("hann_window", "hamming_window")}
    windows[f"torch.ones({length})"] = torch.ones(length)
    if length % 2:  # TensorFlow's periodic windows are symmetric at an odd length
        for name in ("hann_window", "hamming_window"):
            windows[f"torch.{name}({length}, periodic=False)"] = getattr(torch, name)(length, periodic=False)
    if given.get("window") is not None:
        windows["window"] = given["window"]

    def transform(window: Tensor, end: int) -> Tensor:
        window = functional.pad(window.to(x), (0, size - length))
        result = torch.stft(functional.pad(x, (0, end)), size, hop, window=window, center=False, return_complex=True)
        return result if tape.values[step.outputs[0]].is_complex() else torch.view_as_real(result)

    for (code, window), end in product(windows.items(), (size - length, size - 1)):  # without and with pad_end
        signal = f"F.pad(x, (0, {end}))" if end else "x"
        padded = f"F.pad({code}, (0, {size - length}))" if length < size else code
        call = f"torch.stft({signal}, {size}, {hop}, window={padded}, center=False, return_complex=True)"
        fix = f"TensorFlow's STFT centres neither its frames nor its window, and is not normalised. Use {call}"
        yield "stft", fix, partial(transform, window, end)
