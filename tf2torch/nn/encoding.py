"""Indices as vectors, and numbers as the indices of their bins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def count_ids(ids: Tensor, depth: int, weights: Tensor | None = None) -> Tensor:
    """How often each index occurs along the last axis. One that is out of range does not count."""
    places = torch.where((ids >= 0) & (ids < depth), ids, depth)
    amounts = torch.ones_like(ids) if weights is None else weights
    return amounts.new_zeros((*ids.shape[:-1], depth + 1)).scatter_add(-1, places, amounts)[..., :depth]


class Encoder(nn.Module):
    """Gives indices in one of Keras' output modes. Its buffers take the sizes that a state dict has for them."""

    output_modes: tuple[str, ...] = ("int", "one_hot", "multi_hot", "count")
    takes_any_size = True
    like: Tensor

    def __init__(self, output_mode: str) -> None:
        super().__init__()
        if output_mode not in self.output_modes:
            raise ValueError(f"output_mode is {output_mode!r}, and must be one of {', '.join(self.output_modes)}.")
        self.output_mode = output_mode
        self.register_buffer("like", torch.empty(0), persistent=False)  # follows the model's device and float type

    def encoded(self, ids: Tensor, depth: int, weights: Tensor | None = None) -> Tensor:
        ids = ids.to(self.like.device, torch.int64)
        if self.output_mode == "int":
            return ids
        ids = torch.atleast_1d(ids)  # type: ignore[no-untyped-call]
        if self.output_mode == "one_hot":
            ids = ids if ids.ndim > 1 and ids.shape[-1] == 1 else ids.unsqueeze(-1)
        elif ids.ndim > 2:  # Keras 3 then counts along axis 1
            ids, weights = ids.movedim(1, -1), None if weights is None else weights.movedim(1, -1)
        counts = count_ids(ids, depth, weights).to(self.like.dtype)
        return counts.clamp(max=1) if self.output_mode == "multi_hot" else counts

    def filled(self, name: str) -> Tensor:
        held: Tensor = getattr(self, name)
        if not held.numel():
            raise RuntimeError(f"This {type(self).__name__} has no {name}. Pass {name}=, or load a state dict.")
        return held

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for name, held in list(self.named_buffers(recurse=False)):
            if isinstance(given := state_dict.get(prefix + name), Tensor) and given.ndim == 1:
                setattr(self, name, held.new_empty(given.shape))
        super()._load_from_state_dict(state_dict, prefix, *others)


class CategoryEncoding(Encoder):
    """Keras' CategoryEncoding. An index out of range adds nothing, as in Keras 3."""

    output_modes = ("one_hot", "multi_hot", "count")

    def __init__(self, num_tokens: int, output_mode: str = "multi_hot") -> None:
        super().__init__(output_mode)
        self.num_tokens = num_tokens

    def forward(self, input: Tensor, count_weights: Tensor | None = None) -> Tensor:
        if count_weights is not None and self.output_mode != "count":
            raise ValueError('count_weights needs output_mode="count".')
        return self.encoded(input, self.num_tokens, count_weights)


class Discretization(Encoder):
    """Keras' Discretization. A value on an edge goes to the bin above it."""

    bin_boundaries: Tensor

    def __init__(self, bin_boundaries: Sequence[float] = (), *, output_mode: str = "int") -> None:
        super().__init__(output_mode)
        self.register_buffer("bin_boundaries", torch.tensor(bin_boundaries, dtype=torch.float32))

    def forward(self, input: Tensor) -> Tensor:
        edges = self.filled("bin_boundaries")
        x = input if input.dtype == torch.float64 else input.float()
        return self.encoded(torch.bucketize(x.contiguous(), edges.to(x.dtype), right=True), len(edges) + 1)
