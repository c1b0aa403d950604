"""TensorFlow's string ops. Torch has no strings, so they are NumPy arrays of `bytes`, as TensorFlow's are bytes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Strings = Any  # str or bytes: alone, in nested lists, or in a NumPy array


def as_bytes(text: str | bytes) -> bytes:
    if not isinstance(text, str | bytes):
        raise TypeError(f"Expected strings in lists of equal length, and got the {type(text).__name__} {text!r:.40}.")
    return text.encode("utf-8", "surrogateescape") if isinstance(text, str) else bytes(text)


def as_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def each_item(function: Callable[[Any], Any], items: Any, dtype: Any = object) -> Any:
    array = np.asarray(items, object)
    return np.array([function(item) for item in array.flat], dtype).reshape(array.shape)


def as_strings(texts: Strings) -> Strings:
    return each_item(as_bytes, texts)


def lower(texts: Strings) -> Strings:
    """Only ASCII letters change, as in TensorFlow."""
    return each_item(bytes.lower, as_strings(texts))


def strip(texts: Strings) -> Strings:
    return each_item(bytes.strip, as_strings(texts))


def strings_equal(first: Strings, second: Strings) -> Tensor:
    return torch.from_numpy(np.array(as_strings(first) == as_strings(second), bool))


def join_strings(parts: Sequence[Strings], separator: str = "") -> Strings:
    joined = as_strings(parts[0])
    for part in parts[1:]:
        joined = np.asarray(np.asarray(joined + as_strings(separator), object) + as_strings(part), object)
    return joined


def integers_as_strings(numbers: Tensor) -> Strings:
    return each_item(lambda number: b"%d" % number, numbers.cpu().numpy())


def regex_replace(texts: Strings, pattern: str, replacement: str) -> Strings:
    """Unlike Python, TensorFlow takes no empty match just after another match."""
    compiled = re.compile(pattern, re.ASCII)

    def replaced(data: bytes) -> bytes:
        text, pieces, end = as_text(data), list[str](), 0
        for match in compiled.finditer(text):
            if match.end() > end or not pieces:
                pieces += [text[end : match.start()], match.expand(replacement)]
                end = match.end()
        return as_bytes("".join(pieces) + text[end:])

    return each_item(replaced, as_strings(texts))


def characters_of(data: bytes) -> list[bytes]:
    return [character.encode() for character in data.decode("utf-8", "replace")]


def ngrams_of(tokens: Sequence[bytes], widths: Sequence[int], separator: bytes = b" ") -> list[bytes]:
    return [separator.join(tokens[at : at + width]) for width in widths for at in range(len(tokens) - width + 1)]


def split_strings(texts: Strings, separator: str = "", maxsplit: int = -1) -> tuple[Tensor, Strings, Tensor]:
    """As a sparse tensor: each token's row and column, the tokens, and the shape that would hold them."""
    rows = [text.split(as_bytes(separator) or None, maxsplit) for text in as_strings(texts)]
    places = [(row, column) for row, tokens in enumerate(rows) for column in range(len(tokens))]
    tokens = np.array([token for tokens in rows for token in tokens], object)
    shape = torch.tensor([len(rows), max(map(len, rows), default=0)])
    return torch.tensor(places, dtype=torch.int64).view(-1, 2), tokens, shape


def decode_utf8(texts: Strings) -> tuple[Tensor, Tensor]:
    """Where each text starts and ends among the code points, and those."""
    rows = [text.decode("utf-8", "replace") for text in as_strings(texts).flat]
    points = torch.tensor([ord(character) for row in rows for character in row], dtype=torch.int64)
    return torch.tensor([0, *map(len, rows)]).cumsum(0), points


def encode_utf8(points: Tensor, splits: Tensor) -> Strings:
    rows = points.split(splits.diff().tolist())  # type: ignore[no-untyped-call]
    return np.array(["".join(map(chr, row.tolist())).encode() for row in rows], object)


def string_ngrams(tokens: Strings, splits: Tensor, widths: Sequence[int], separator: str) -> tuple[Strings, Tensor]:
    """`splits` says where each row starts and ends among the tokens. Returns the same for the n-grams."""
    ends = splits.tolist()
    rows = [ngrams_of(tokens[ends[row] : ends[row + 1]], widths, as_bytes(separator)) for row in range(len(ends) - 1)]
    return np.array([ngram for row in rows for ngram in row], object), torch.tensor([0, *map(len, rows)]).cumsum(0)
