"""TensorFlow's ops on ragged and sparse tensors, which come as their parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tf2torch.nn.strings import as_strings


def rows_of(splits: Tensor) -> Tensor:
    """The row of each value, from where the rows start and end."""
    return torch.repeat_interleave(splits.diff())


def sparse_to_dense(indices: Tensor, shape: Sequence[int], values: Any, default: Any) -> Any:
    places = indices.reshape(-1, len(shape)).T
    if isinstance(values, Tensor):
        return values.new_full(tuple(shape), default).index_put(tuple(places.to(values.device)), values)
    dense = np.full(shape, as_strings(default), object)
    dense[tuple(places.cpu().numpy())] = as_strings(values)
    return dense


def ragged_to_dense(values: Any, rows: Tensor, count: int, length: int, default: Any) -> Any:
    """`count` rows, cut or padded to `length`. A length of -1 takes the longest."""
    rows = rows.contiguous()
    columns = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    if length < 0:
        length = int(columns.max()) + 1 if len(rows) else 0
    kept = (columns < length) & (rows < count)
    if not isinstance(values, Tensor):
        return sparse_to_dense(torch.stack([rows, columns], 1)[kept], (count, length), values[kept.numpy()], default)
    dense = values.new_full((count, length, *values.shape[1:]), default)
    return dense.index_put((rows[kept], columns[kept]), values[kept])


def count_ragged(ids: Tensor, splits: Tensor, depth: int) -> Tensor:
    rows, kept = rows_of(splits).to(ids.device), ids < depth
    counts = ids.new_zeros((len(splits) - 1, depth))
    return counts.index_put((rows[kept], ids[kept]), ids.new_ones(()), accumulate=True)


def sparse_reshape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> tuple[Tensor, Tensor]:
    sizes = torch.empty(shape.tolist(), device="meta").view(new_shape.tolist()).shape
    flat = np.ravel_multi_index(tuple(indices.cpu().numpy().T), shape.tolist())
    return indices.new_tensor(np.stack(np.unravel_index(flat, sizes), 1)), shape.new_tensor(sizes)


def fill_empty_rows(indices: Tensor, values: Tensor, shape: Tensor, default: float) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns which rows were empty."""
    is_empty = torch.bincount(indices[:, 0], minlength=int(shape[0])) == 0
    added = torch.nn.functional.pad(is_empty.nonzero(), (0, indices.shape[1] - 1))
    indices, values = torch.cat([indices, added]), torch.cat([values, values.new_full((len(added),), default)])
    order = indices[:, 0].argsort(stable=True)
    return indices[order], values[order], is_empty


def unique_in_order(x: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values as they first occur, and the place of each value among those."""
    places: dict[float, int] = {}
    found = [places.setdefault(value, len(places)) for value in x.tolist()]
    return x.new_tensor(list(places)), torch.tensor(found, dtype=torch.int64, device=x.device)


def combine_segments(x: Tensor, segments: Tensor, power: float = 0) -> Tensor:
    """The sum of each segment's rows, divided by this power of their number."""
    counts = torch.bincount(segments)
    sums = x.new_zeros((len(counts), *x.shape[1:])).index_add(0, segments, x)
    return sums / counts.clamp(min=1).to(x.dtype).pow(power).view(-1, *[1] * (x.ndim - 1))
