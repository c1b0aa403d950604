"""What preprocessing learned is listed with the role `preprocessing`, under these names in its layer's scope.

vocabulary      The tokens in order, without the mask token and the unknown token
values          What each token stands for, in a table that does not just number its tokens
idf_weights, bin_boundaries, mean, variance
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tf2torch.common.dtypes import Array

LOOKUP_LAYERS = ("TextVectorization", "StringLookup", "IntegerLookup")


def special_tokens(settings: Mapping[str, Any]) -> list[Any]:
    """Those before the vocabulary, by the config of a Keras layer. TextVectorization's does not list its own."""
    mask = settings.get("mask_token", "")
    masks = [mask] if mask is not None and settings.get("output_mode", "int") == "int" else []
    return [*masks, *[settings.get("oov_token", "[UNK]")] * min(settings.get("num_oov_indices", 1), 1 << 24)]


def first_index(settings: Mapping[str, Any]) -> int | None:
    """The index of a vocabulary's first token. None for a table with `values`."""
    index: int | None = settings["first_index"] if "first_index" in settings else len(special_tokens(settings))
    return index


class Vocabulary(NamedTuple):
    tokens: Array
    first_index: int | None = None
    values: Array | None = None
    invert: bool = False  # the table gives the token of an index


def as_vocabulary(keys: Array, values: Array) -> Vocabulary:
    """A hash table's entries, in an order that does not depend on how they were stored."""
    for tokens, numbers, invert in ((keys, values, False), (values, keys, True)):
        if numbers.dtype.kind == "i" and tokens.dtype.kind in "Oi" and numbers.size:
            order = numbers.argsort()
            if (numbers[order][1:] - numbers[order][:-1] == 1).all():
                return Vocabulary(tokens[order], int(numbers.min()), invert=invert)
    order = keys.argsort()
    return Vocabulary(keys[order], values=values[order])
