"""Clips and bucket edges, with the limits that TensorFlow's ops show."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from tf2torch.frontends.torch.recorder import TorchOp
from tf2torch.graph.dataflow import DataOp
from tf2torch.verification.causes import Options, Original, shortest
from tf2torch.verification.tape import Tape


def clips_in(ops: list[DataOp], after_root: bool = False) -> dict[str, Callable[[Tensor], Tensor]]:
    """By their code. Those with both limits come first, since one input may reach only one of the two.

    `after_root` is for a norm, where TensorFlow may have clipped its square.
    """
    squares = {value for op in ops if after_root and op.kind in ("Sqrt", "Rsqrt") for value in op.inputs}

    def limits(kind: str) -> list[float | None]:
        clips = [(op, c[0]) for op in ops if op.kind in (kind, "ClipByValue") for c in op.constants if len(c) == 1]
        found = (max(limit, 0) ** 0.5 if squares.intersection(op.outputs) else limit for op, limit in clips)
        return [*dict.fromkeys(map(shortest, found)), None]

    pairs = [(low, high) for low, high in product(limits("Maximum"), limits("Minimum")) if low != high]
    return {
        f"x.clamp({low}, {high})": partial(torch.clamp, min=low, max=high)
        for low, high in sorted(pairs, key=lambda pair: None in pair)
        if low is None or high is None or low < high
    }


def bucket_options(tape: Tape, step: TorchOp, original: Original) -> Options:
    if step.kind not in ("bucketize", "searchsorted"):
        return
    x, dtype = tape.values[step.inputs[-1 if step.kind == "searchsorted" else 0]], tape.values[step.outputs[0]].dtype
    for edges in (op.settings["boundaries"] for op in original.ops if op.kind == "Bucketize"):
        listed = list(map(shortest, edges))
        fix = f"its buckets are not TensorFlow's. Use torch.bucketize(x, torch.tensor({listed}), right=True)"
        bucketize = partial(torch.bucketize, right=True, out_int32=dtype == torch.int32)
        yield "bucket_edges", fix, partial(bucketize, x.contiguous(), torch.tensor(listed, device=x.device))
