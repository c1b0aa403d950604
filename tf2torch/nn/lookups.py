"""Vocabularies. One of strings is held as the bytes of a JSON list, so that it travels in any state dict."""

import json
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tf2torch.nn.encoding import Encoder
from tf2torch.nn.hashing import bucket_of, features_of
from tf2torch.nn.strings import Strings, as_bytes, as_strings, as_text, characters_of, each_item, ngrams_of


def _packed_tokens(tokens: Sequence[Any], is_text: bool) -> Tensor:
    if not is_text or not tokens:
        return torch.tensor(tokens, dtype=torch.uint8 if is_text else torch.int64)
    text = json.dumps(list(map(as_text, tokens)), ensure_ascii=False, separators=(",", ":"))
    return torch.frombuffer(bytearray(as_bytes(text)), dtype=torch.uint8)


def _unpacked_tokens(held: Tensor) -> list[Any]:
    if held.dtype != torch.uint8:
        return held.tolist()
    return list(map(as_bytes, json.loads(as_text(held.cpu().numpy().tobytes()))))


class VocabularyHolder(Encoder):
    """The buffer `vocabulary` has the tokens in order, without the mask and the unknown token."""

    vocabulary: Tensor
    first_index: int  # of the first of those tokens

    def __init__(self, output_mode: str, tokens: Sequence[Any], is_text: bool) -> None:
        super().__init__(output_mode)
        self.register_buffer("vocabulary", _packed_tokens(tokens, is_text))
        self._unpacked: tuple[Tensor, tuple[list[Any], dict[Any, int]]] | None = None

    def tokens_and_places(self) -> tuple[list[Any], dict[Any, int]]:
        held = self.filled("vocabulary")
        if self._unpacked is None or not torch.equal(self._unpacked[0].to(held.device), held):
            tokens = _unpacked_tokens(held)
            self._unpacked = held.clone(), (tokens, {token: at for at, token in enumerate(tokens)})
        return self._unpacked[1]

    def tokens_at(self, ids: Tensor, default: Any, others: dict[int, Any]) -> Any:
        tokens, first = self.tokens_and_places()[0], self.first_index
        found = each_item(
            lambda at: tokens[at - first] if 0 <= at - first < len(tokens) else others.get(at, default),
            features_of(ids),
        )
        if self.vocabulary.dtype == torch.uint8:
            return each_item(lambda token: as_text(as_bytes(token)), found)
        return torch.from_numpy(found.astype(np.int64)).to(self.like.device)


class LookupTable(VocabularyHolder):
    """A table of a TensorFlow graph. A token gives its index, or its item of `values` if the table has those."""

    values: Tensor | None

    def __init__(
        self, keys: type = str, first_index: int = 0, invert: bool = False, values: torch.dtype | None = None
    ) -> None:
        super().__init__("int", [], keys is str)
        self.first_index, self.invert = first_index, invert
        self.register_buffer("values", None if values is None else torch.empty(0, dtype=values))

    def forward(self, input: Strings | Tensor, default: Any) -> Any:
        if self.invert:
            return self.tokens_at(input, default, {})
        known = self.tokens_and_places()[1]
        places = torch.from_numpy(each_item(lambda token: known.get(token, -1), features_of(input), np.int64))
        places = places.to(self.like.device)
        if self.values is None:
            return torch.where(places < 0, default, places + self.first_index)
        if self.values.dtype != torch.uint8:
            return torch.where(places < 0, default, self.values[places])
        return np.array([*_unpacked_tokens(self.values), as_bytes(default)], object)[places.cpu().numpy()]


class IndexLookup(VocabularyHolder):
    """Indices go to the mask token, if there is one, then to the buckets of unknown tokens, and then to the rest."""

    output_modes = (*Encoder.output_modes, "tf_idf")
    idf_weights: Tensor | None

    def __init__(
        self,
        vocabulary: Any,
        oov_token: str | int,
        *,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | int | None = None,
        idf_weights: Sequence[float] | None = None,
        invert: bool = False,
        output_mode: str = "int",
        pad_to_max_tokens: bool = False,
        oov_method: str = "floormod",
        salt: int | Sequence[int] | None = None,
    ) -> None:
        if pad_to_max_tokens and max_tokens is None:
            raise ValueError("pad_to_max_tokens needs max_tokens.")
        if (invert and output_mode != "int") or (idf_weights is not None and output_mode != "tf_idf"):
            raise ValueError('invert needs output_mode="int", and idf_weights needs output_mode="tf_idf".')
        if oov_method not in ("floormod", "farmhash"):
            raise ValueError(f"oov_method is {oov_method!r}, and must be floormod or farmhash.")
        if isinstance(vocabulary, str):
            raise ValueError("vocabulary is a list of tokens. Read a file's lines first.")
        mask = None if mask_token is None else features_of(mask_token).item()
        special = [mask] if mask is not None and output_mode == "int" else []
        special += [features_of(oov_token).item()] * num_oov_indices
        given = [] if vocabulary is None else features_of(vocabulary).tolist()
        has_special = given[: len(special)] == special
        tokens = given[len(special) :] if has_special else given
        if len(set(tokens)) < len(tokens) or mask in tokens:
            raise ValueError("The vocabulary repeats a token, or has the mask token in another place than the first.")
        super().__init__(output_mode, tokens, isinstance(oov_token, str))
        self.first_index, self.num_oov_indices, self._special, self._mask = len(special), num_oov_indices, special, mask
        self.oov_token, self.invert, self.oov_method, self.salt = oov_token, invert, oov_method, salt
        self.padded_size = max_tokens if pad_to_max_tokens else None
        weights = [] if idf_weights is None else list(map(float, idf_weights))
        if weights:
            weights[:0] = [] if has_special else [float(np.average(weights))] * len(special)
            weights += [0.0] * ((self.padded_size or 0) - len(weights))
        self.register_buffer("idf_weights", torch.tensor(weights) if output_mode == "tf_idf" else None)

    def get_vocabulary(self) -> list[Any]:
        """Each token at its index, with the special ones."""
        tokens = [*self._special, *self.tokens_and_places()[0]]
        return [as_text(token) if isinstance(token, bytes) else token for token in tokens]

    def forward(self, input: Strings | Tensor) -> Any:
        if self.invert:
            return self.tokens_at(input, self.oov_token, {} if self._mask is None else {0: self._mask})
        tokens = as_strings(input) if isinstance(self.oov_token, str) else each_item(int, features_of(input))
        return self._finished(self._indices(tokens))

    def _indices(self, tokens: Any) -> Tensor:
        places, buckets = self.tokens_and_places()[1], self.num_oov_indices

        def index(token: Any) -> int:
            if token in places:
                return self.first_index + places[token]
            if token == self._mask:
                return 0 if self.output_mode == "int" else -1
            if not buckets:
                raise ValueError(f"{token!r} is not in the vocabulary, and num_oov_indices is 0.")
            if buckets == 1:
                return self.first_index - 1
            is_hashed = isinstance(token, bytes) or self.oov_method == "farmhash"
            return (
                self.first_index
                - buckets
                + (bucket_of(token, buckets, self.salt) if is_hashed else int(token % buckets))
            )

        return torch.from_numpy(each_item(index, tokens, np.int64))

    def _finished(self, ids: Tensor) -> Tensor:
        encoded = self.encoded(ids, self.padded_size or self.first_index + len(self.tokens_and_places()[0]))
        return encoded * self.filled("idf_weights") if self.output_mode == "tf_idf" else encoded


class StringLookup(IndexLookup):
    """Keras' StringLookup, with its keywords. It takes strings in nested lists or in a NumPy array."""

    def __init__(self, *, vocabulary: Strings = None, oov_token: str = "[UNK]", **settings: Any) -> None:
        super().__init__(vocabulary, oov_token, **settings)


class IntegerLookup(IndexLookup):
    """Keras' IntegerLookup, with its keywords."""

    def __init__(self, *, vocabulary: Sequence[int] | None = None, oov_token: int = -1, **settings: Any) -> None:
        super().__init__(vocabulary, oov_token, **settings)


class TextVectorization(IndexLookup):
    """Keras' TextVectorization, with its keywords. It takes texts of shape (N,) or (N, 1).

    A function for `standardize` or `split` is given one `str`, and returns a `str` or a list of them.
    """

    def __init__(
        self,
        *,
        max_tokens: int | None = None,
        standardize: str | Callable[[str], str] | None = "lower_and_strip_punctuation",
        split: str | Callable[[str], Sequence[str]] | None = "whitespace",
        ngrams: int | Sequence[int] | None = None,
        output_mode: str = "int",
        output_sequence_length: int | None = None,
        pad_to_max_tokens: bool = False,
        vocabulary: Strings = None,
        idf_weights: Sequence[float] | None = None,
    ) -> None:
        if isinstance(standardize, str) and standardize not in (
            "lower_and_strip_punctuation",
            "lower",
            "strip_punctuation",
        ):
            raise ValueError(f"standardize is {standardize!r}. Pass one of Keras' three names, a function, or None.")
        if isinstance(split, str) and split not in ("whitespace", "character"):
            raise ValueError(f"split is {split!r}. Pass whitespace, character, a function, or None.")
        if output_sequence_length is not None and output_mode != "int":
            raise ValueError('output_sequence_length needs output_mode="int".')
        if output_mode == "one_hot" and split is not None:
            raise ValueError('output_mode="one_hot" needs split=None, since split texts differ in length.')
        super().__init__(
            vocabulary,
            "[UNK]",
            max_tokens=max_tokens,
            mask_token="",
            idf_weights=idf_weights,
            output_mode=output_mode,
            pad_to_max_tokens=pad_to_max_tokens,
        )
        self.standardize, self.split, self.output_sequence_length = standardize, split, output_sequence_length
        self.ngrams = tuple(range(1, ngrams + 1)) if isinstance(ngrams, int) else ngrams

    def forward(self, input: Strings) -> Tensor:
        texts, length = each_item(self._standardized, as_strings(input)), self.output_sequence_length
        if self.split is None:
            if not texts.ndim:
                return self._finished(self._indices(texts))
            shape, rows = texts.shape[:-1], [list(texts[place]) for place in np.ndindex(texts.shape[:-1])]
        elif texts.ndim > 1 and texts.shape[-1] != 1:
            raise ValueError(f"Texts that are split must have the shape (N,) or (N, 1), not {texts.shape}.")
        else:
            shape, rows = texts.shape[:-1] if texts.ndim > 1 else texts.shape, list(map(self._tokens, texts.flat))
        rows = [ngrams_of(row, self.ngrams) for row in rows] if self.ngrams else rows
        length = max(map(len, rows), default=0) if length is None else length
        padded = np.array([row[:length] + [b""] * (length - len(row)) for row in rows], object)
        return self._finished(self._indices(padded.reshape(*shape, length)))

    def _standardized(self, text: bytes) -> bytes:
        if callable(self.standardize):
            return as_bytes(self.standardize(as_text(text)))
        text = text.lower() if "lower" in (self.standardize or "") else text
        return text.translate(None, string.punctuation.encode()) if "strip" in (self.standardize or "") else text

    def _tokens(self, text: bytes) -> list[bytes]:
        if callable(self.split):
            return list(map(as_bytes, self.split(as_text(text))))
        return text.split() if self.split == "whitespace" else characters_of(text)
