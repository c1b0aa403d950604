"""The hashes by which TensorFlow puts features into buckets."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tf2torch.nn.encoding import Encoder
from tf2torch.nn.strings import Strings, as_bytes, each_item

_64_BITS = (1 << 64) - 1


@cache
def _farmhash() -> Any:
    try:
        return import_module("farmhash")
    except ImportError:
        raise ImportError("Hashing as TensorFlow does needs FarmHash. Run: pip install pyfarmhash") from None


def _siphash(key: Sequence[int], data: bytes) -> int:
    """SipHash-2-4, which TensorFlow uses where there is a salt."""
    seeds = (0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573)
    state = [seed ^ (key[at % 2] & _64_BITS) for at, seed in enumerate(seeds)]

    def rotate(at: int, bits: int) -> None:
        state[at] = (state[at] << bits | state[at] >> (64 - bits)) & _64_BITS

    def mix(rounds: int) -> None:
        for a, b, bits, turn in ((0, 1, 13, 32), (2, 3, 16, 0), (0, 3, 21, 0), (2, 1, 17, 32)) * rounds:
            state[a] = (state[a] + state[b]) & _64_BITS
            rotate(b, bits)
            state[b] ^= state[a]
            rotate(a, turn)

    padded = data + bytes(7 - len(data) % 8) + bytes([len(data) % 256])
    for start in range(0, len(padded), 8):
        word = int.from_bytes(padded[start : start + 8], "little")
        state[3] ^= word
        mix(2)
        state[0] ^= word
    state[2] ^= 0xFF
    mix(4)
    return state[0] ^ state[1] ^ state[2] ^ state[3]


def features_of(inputs: Strings | Tensor) -> Any:
    """An array of bytes or of Python's integers. Floats lose their fractions."""
    items = inputs.detach().cpu().numpy() if isinstance(inputs, Tensor) else inputs
    return each_item(lambda item: int(item) if isinstance(item, int | float | np.number) else as_bytes(item), items)


def bucket_of(feature: bytes | int, buckets: int, salt: int | Sequence[int] | None = None) -> int:
    data = feature if isinstance(feature, bytes) else b"%d" % feature
    if salt is None:
        return int(_farmhash().fingerprint64(data)) % buckets
    return _siphash((salt, salt) if isinstance(salt, int) else salt, data) % buckets


def hash_buckets(inputs: Strings | Tensor, buckets: int, salt: int | Sequence[int] | None = None) -> Tensor:
    return torch.from_numpy(each_item(lambda feature: bucket_of(feature, buckets, salt), features_of(inputs), np.int64))


def _joined_hashes(first: int, second: int) -> int:
    def mixed(value: int) -> int:
        value = value * 0xC6A4A7935BD1E995 & _64_BITS
        return value ^ value >> 47

    return mixed(mixed(first ^ 0xC6A4A7935BD1E995 ^ mixed(second) * 0xC6A4A7935BD1E995))


def hash_crossed(inputs: Sequence[Strings | Tensor], buckets: int, key: int = 0xDECAFCAFFE) -> Tensor:
    """One bucket for the features that the inputs have at the same place."""
    arrays, hashes = list(map(features_of, inputs)), []
    if len({array.shape for array in arrays}) != 1:
        raise ValueError(f"Crossed features must have one shape, and these have {[array.shape for array in arrays]}.")
    for features in zip(*(array.flat for array in arrays), strict=True):
        value = key
        for feature in features:
            value = _joined_hashes(value, _farmhash().fingerprint64(feature) if isinstance(feature, bytes) else feature)
        hashes.append(value % buckets)
    return torch.tensor(hashes, dtype=torch.int64).view(arrays[0].shape)


class Hashing(Encoder):
    """Keras' Hashing, of strings or integers. `mask_value` gets bucket 0 to itself."""

    def __init__(
        self,
        num_bins: int,
        *,
        mask_value: str | int | None = None,
        salt: int | Sequence[int] | None = None,
        output_mode: str = "int",
    ) -> None:
        super().__init__(output_mode)
        self.num_bins, self.mask_value, self.salt = num_bins, mask_value, salt

    def forward(self, input: Strings | Tensor) -> Tensor:
        if self.mask_value is None or self.num_bins == 1:
            return self.encoded(hash_buckets(input, self.num_bins, self.salt), self.num_bins)
        is_mask = torch.from_numpy(np.array(features_of(input) == features_of(self.mask_value), bool))
        buckets = hash_buckets(input, self.num_bins - 1, self.salt) + 1
        return self.encoded(buckets.masked_fill(is_mask, 0), self.num_bins)


class HashedCrossing(Encoder):
    """Keras' HashedCrossing. It takes a list of features."""

    def __init__(self, num_bins: int, *, output_mode: str = "int") -> None:
        super().__init__(output_mode)
        self.num_bins = num_bins

    def forward(self, inputs: Sequence[Strings | Tensor]) -> Tensor:
        return self.encoded(hash_crossed(inputs, self.num_bins), self.num_bins)
