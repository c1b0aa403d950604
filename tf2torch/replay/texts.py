"""Torch has no strings. A replay holds each text as a number, which it can lay out like any other value.

The numbers turn back into strings just as the model is called.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from tf2torch.common.dtypes import Array

TEXT = "string"  # the dtype of a link whose value is text
_FIRST = 1 << 48  # so that no text passes for an index or a size
_NUMBERS: dict[bytes, int] = {}


def as_tensor(recorded: Array) -> Tensor:
    if recorded.dtype != object:
        return torch.from_numpy(recorded)
    numbers = [_NUMBERS.setdefault(text, _FIRST + len(_NUMBERS)) for text in recorded.flat]
    return torch.tensor(numbers, dtype=torch.int64).view(recorded.shape)


def as_texts(numbers: Tensor) -> Array:
    """A NumPy array of `str`."""
    known = list(_NUMBERS)
    texts = [known[int(number) - _FIRST].decode("utf-8", "surrogateescape") for number in numbers.flatten().tolist()]
    return np.array(texts, object).reshape(tuple(numbers.shape))
