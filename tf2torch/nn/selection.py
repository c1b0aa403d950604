"""Choosing among values as TensorFlow does."""

import torch
from torch import Tensor


def top_k(x: Tensor, k: int, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Of equal values the first comes first, which torch.topk does not promise."""
    values, indices = x.sort(dim=dim, descending=True, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: int, max_overlap: float, min_score: float = -float("inf")
) -> Tensor:
    """The indices of the best boxes, without those whose intersection over union with a better one is too large."""
    starts, ends = torch.minimum(boxes[:, :2], boxes[:, 2:]), torch.maximum(boxes[:, :2], boxes[:, 2:])
    areas, left = (ends - starts).prod(1), scores.argsort(descending=True, stable=True)
    left, kept = left[scores[left] > min_score], left[:0]
    while len(left) and len(kept) < limit:
        best, left, kept = left[0], left[1:], torch.cat([kept, left[:1]])
        shared = (ends[left].minimum(ends[best]) - starts[left].maximum(starts[best])).clamp(min=0).prod(1)
        left = left[(shared / (areas[left] + areas[best] - shared)).nan_to_num() <= max_overlap]
    return kept


def batch_gather(x: Tensor, indices: Tensor, axis: int, batch_dims: int) -> Tensor:
    """tf.gather, in which the first `batch_dims` axes of both go together."""
    items = zip(x.flatten(0, batch_dims - 1), indices.flatten(0, batch_dims - 1), strict=True)
    before = (slice(None),) * (axis - batch_dims)
    return torch.unflatten(torch.stack([item[(*before, ids)] for item, ids in items]), 0, x.shape[:batch_dims])


def reverse_sequence(x: Tensor, lengths: Tensor, batch_dim: int, time_dim: int) -> Tensor:
    """Reverse the first `lengths` steps of each item, and leave its padding at the end."""
    moved = x.movedim((batch_dim, time_dim), (0, 1))
    steps, items = (torch.arange(moved.shape[axis], device=x.device) for axis in (1, 0))
    order = torch.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    return moved[items[:, None], order].movedim((0, 1), (batch_dim, time_dim))
