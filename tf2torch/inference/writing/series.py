"""Rules that differ only in the numbers in their names."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from tf2torch.inference.writing.lines import Action, Block, Entry, Line, Route
from tf2torch.mapping.patterns import escape_path
from tf2torch.mapping.templates import escape_key

_T = TypeVar("_T")
_SUFFIX = re.compile(r"(.*?)(_[0-9]{1,9}|)", re.DOTALL)  # Keras leaves it out of the first name
_LABEL = re.compile(r"([0-9]{1,9}(?:[a-z](?![A-Za-z0-9]))?)")  # 3, or the 3b of block3b
_NUMBER = re.compile(r"([0-9]{1,9})")


@dataclass(frozen=True)
class Row:
    entry: Entry
    spelled: tuple[str, ...]  # the numbers in the first path, with a suffix's underscore
    given: tuple[str, ...]  # the same, as a capture would give them
    wanted: tuple[str, ...]  # the numbers in the other paths and in the keys


@dataclass(frozen=True)
class Shape:
    """The text around the numbers."""

    first: tuple[str, ...]
    others: tuple[tuple[str, ...], ...]
    paths: int
    action: Action | Block

    def line(self, captures: Iterable[str], fields: Iterable[str], order: int) -> Line:
        """With these in place of the numbers."""
        remaining = iter(fields)
        texts = [_woven(self.first, iter(captures).__next__, escape_path)] if self.paths else []
        for pieces in self.others:
            texts.append(_woven(pieces, remaining.__next__, escape_path if len(texts) < self.paths else escape_key))
        return Line(tuple(texts[: self.paths]), tuple(texts[self.paths :]), self.action, order)

    def text_around(self, slot: int) -> tuple[str, str]:
        return [pair for pieces in self.others for pair in pairwise(pieces)][slot]


def series_of(entries: Iterable[Entry], route: Route, key: Route, separator: str) -> dict[Shape, list[Row]]:
    """Names are taken relative to `route` and `key`."""
    series: dict[Shape, list[Row]] = {}
    for entry in entries:
        first = _cut(entry.paths[0][len(route) :], separator) if entry.paths else [""]
        texts = [separator.join(path[len(route) :]) for path in entry.paths[1:]]
        others = [_NUMBER.split(text) for text in (*texts, *(".".join(parts[len(key) :]) for parts in entry.keys))]
        shape = Shape(tuple(first[::2]), tuple(tuple(cut[::2]) for cut in others), len(entry.paths), entry.action)
        given = tuple(text.lstrip("_0") or "0" if not text[-1:].isalpha() else text for text in first[1::2])
        wanted = tuple(number for cut in others for number in cut[1::2])
        series.setdefault(shape, []).append(Row(entry, tuple(first[1::2]), given, wanted))
    return series


def varying(values: Iterable[tuple[str, ...]]) -> dict[int, tuple[str, ...]]:
    """The columns that hold more than one value."""
    return {slot: column for slot, column in enumerate(zip(*values, strict=True)) if len(set(column)) > 1}


def grouped(items: Sequence[_T], labels: Iterable[Hashable]) -> list[list[_T]]:
    groups: dict[Hashable, list[_T]] = {}
    for item, label in zip(items, labels, strict=True):
        groups.setdefault(label, []).append(item)
    return list(groups.values())


def _cut(route: Route, separator: str) -> list[str]:
    """Text and numbers in turn."""
    pieces = [""]
    for at, segment in enumerate(route):
        stem, suffix = _SUFFIX.fullmatch(segment).groups()  # type: ignore[union-attr]
        head, *rest = _LABEL.split(stem)
        pieces[-1] += (separator if at else "") + head
        pieces += [*rest, suffix, ""]
    return pieces


def _woven(pieces: tuple[str, ...], filling: Callable[[], str], escape: Callable[[str], str]) -> str:
    return escape(pieces[0]) + "".join(filling() + escape(piece) for piece in pieces[1:])
