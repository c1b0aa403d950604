"""Inputs that are text, or that are looked up in a table: the tokens that the model knows, and others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.op_table import DECODES, MOVES_VALUES, READS_SHAPE, TABLE_KEYS, TESTS_EQUALITY, Ops

_FINDS = Ops("LookupTableFind")
_HASHES = Ops(r"StringToHashBucket\w* SparseCross\w* RaggedCross AsString FloorMod")
_SPLITS = Ops("StringSplit UnicodeDecode(WithOffsets)?")
_ENDS_TEXT = Ops(_FINDS, _HASHES, TESTS_EQUALITY, READS_SHAPE, "StringToNumber StringLength RegexFullMatch")
_SAMPLED = 256
_UNKNOWN_WORDS = ["qzx", "unheard-of", "w0rd", "[UNK]", "zq9", "xylo", "Qq", "j_j"]
_FOREIGN_WORDS = ["naïve", "ÉCOLE", "Straße", "猫が", "Привет", "😀", "a\xa0b", "e\u0301", "«x»", "a\u2003b"]
_UNKNOWN_NUMBERS = [0, -1, -7, 3, 12, 101, 1 << 20, (1 << 31) - 1]
_MARKS = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"


@dataclass
class Tokens:
    known: list[Any]  # bytes or integers, from the first to the last
    special: list[Any]  # those that the input is tested for, such as a mask token
    is_split: bool = False
    takes_unknown: bool = True  # otherwise the model asserts that there is none, which no recording shows
    is_numeric: bool = False  # text that spells numbers

    @property
    def is_text(self) -> bool:
        return isinstance(self.known[0], bytes)

    def draw(self, rng: np.random.Generator, size: int, choices: Sequence[Any] = (), words: int = 8) -> list[Any]:
        choices = choices or self.known

        def some(count: Any) -> list[Any]:
            return [choices[at] for at in rng.integers(0, len(choices), count)]

        return [b" ".join(some(rng.integers(1, words + 1))) for _ in range(size)] if self.is_split else some(size)

    def cases(self, rng: np.random.Generator) -> Iterator[tuple[str, list[Any], bool]]:
        """A description, the items to feed, and whether any of them may be unknown."""
        known = self.known
        texts = [b" ".join(known[at : at + 2]) for at in range(0, len(known), 2)] if self.is_split else known
        yield "known tokens from the first to the last", texts, False
        if self.is_numeric:
            return
        if not self.is_text:
            near = [number + 1 for number in known[:8] if number < (1 << 31) - 1]
            yield "unknown tokens", [*self.special, *_UNKNOWN_NUMBERS, *near], True
            return
        foreign = [token for token in known if not token.isascii()][:8]
        foreign += [*map(_capitals, foreign), known[0] + "\xa0".encode() + known[-1]]
        for description, words in (
            ("unknown tokens", [*self.special, *map(str.encode, _UNKNOWN_WORDS)]),
            ("text that is not ASCII", [*foreign, *map(str.encode, _FOREIGN_WORDS)]),
            ("capitals, punctuation and spacing", _disguised(known[0], known[-1])),
        ):
            yield description, [b"%b %b" % (word, known[0]) if self.is_split else word for word in words], True
        yield "empty text", [b"", known[0], b" ", known[-1]], b"" not in self.special or not self.is_split
        if self.is_split:
            yield "long text", self.draw(rng, 2, words=600), False


def _capitals(token: bytes) -> bytes:
    return token.decode("utf-8", "replace").upper().encode()


def _disguised(first: bytes, last: bytes) -> list[bytes]:
    capitals = map(_capitals, (first, last))
    spaced = [b"  %b\t%b\n" % (first, last), b"%b<br />%b" % (first, last), b"%b,%b" % (first, last)]
    return [*capitals, *spaced, first[:1] + _MARKS.encode() + first[1:], last + b"!", b"it's 42"]


def readers_of(graph: Graph, tensor: str, is_text: bool) -> list[tuple[Node, int]]:
    """The ops that get the input's tokens, each with the position at which it does."""
    consumers, names, found = graph.consumers(), [node_name(tensor)], []
    for name in names:
        for node, position in consumers[name]:
            found.append((node, position))
            if node.name not in names and (node.kind not in _ENDS_TEXT if is_text else node.kind in MOVES_VALUES):
                names.append(node.name)
    return found


def is_encoded(graph: Graph, tensor: str) -> bool:
    """Whether the strings are files or records, which cannot be made up."""
    return any(node.kind in DECODES for node, _ in readers_of(graph, tensor, True))


def tokens_of(graph: Graph, tensor: str, is_text: bool) -> Tokens | None:
    """None for numbers that no table looks up."""
    readers = readers_of(graph, tensor, is_text)
    kinds = {node.kind for node, _ in readers}
    finds = [node for node, position in readers if node.kind in _FINDS and position == 1]
    tables = [graph.source_of(find.inputs[0]) for find in finds]
    if not tables and is_text and any(node.callees() for node, _ in readers):  # they may be read inside a loop
        tables = list(graph.nodes.values())
    known = []
    for keys in (table.attrs[TABLE_KEYS] for table in tables if TABLE_KEYS in table.attrs):
        if (keys.dtype.kind == "string") == is_text and keys.size:
            known += keys.read()[np.unique(np.linspace(0, keys.size - 1, _SAMPLED).astype(int))].tolist()
    if not known and not is_text:
        return None
    tested = (graph.constant(node.inputs[1 - at]) for node, at in readers if node.kind in TESTS_EQUALITY)
    special = [held.item() for held in tested if held is not None and held.size == 1]
    special = [token for token in special if isinstance(token, bytes if is_text else int)]
    is_numeric = "StringToNumber" in kinds
    fallback = [b"1", b"2", b"17", b"-4"] if is_numeric else [*special, *map(str.encode, _UNKNOWN_WORDS)]
    defaults = (graph.constant(find.inputs[2]) for find in finds)
    is_closed = any(held is not None and held.tolist() == -1 for held in defaults) and not any(
        kind in _HASHES for kind in kinds
    )
    return Tokens(known or fallback, special, any(kind in _SPLITS for kind in kinds), not is_closed, is_numeric)
