"""Match wildcard patterns against names, in time that no choice of either can blow up."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tf2torch.checkpoint import Node
from tf2torch.checkpoint.namespace import Signposts
from tf2torch.mapping.templates import Captures, Tables, require_table

_RUNS = {"": ".+?", "*": ".*?", "**": ".*", "int": "[0-9]+", "suffix": "(?:_[0-9]+)?"}
_MAX_BACKTRACKING = 1 << 20  # the most splits of a name that the regex engine may have to try


@dataclass(frozen=True, slots=True)
class Wild:
    name: str  # empty if nothing is captured
    kind: str  # "", "*", "**", "int", "suffix", "a|b" or the name of a table

    def value(self, matched: str) -> str:
        return (matched.lstrip("_0") or "0") if self.kind in ("int", "suffix") else matched


class Matcher:
    """Only `**` matches the character `separator`."""

    def __init__(self, pieces: Sequence[str | Wild], tables: Tables, separator: str = "") -> None:
        self._pieces, self._separator = pieces, separator
        self._words = [_words_of(piece, tables) for piece in pieces]
        self._wilds = [piece for piece in pieces if isinstance(piece, Wild)]
        self._regex = re.compile("".join(map(self._regex_of, pieces, self._words)), re.DOTALL)
        self._choices = sum(wild.kind in _RUNS or len(self._wilds) > 4 for wild in self._wilds)

    def capture(self, text: str, known: Captures) -> dict[str, str] | None:
        matched = self.split(text)
        if matched is None:
            return None
        captures = dict(known)
        for wild, part in zip(self._wilds, matched, strict=True):
            if wild.name and captures.setdefault(wild.name, value := wild.value(part)) != value:
                return None
        return captures

    def split(self, text: str) -> Sequence[str] | None:
        """What each wildcard stands for, if the text fits."""
        if len(text) ** min(self._choices, 21) > _MAX_BACKTRACKING:
            return self.split_without_backtracking(text)
        found = self._regex.fullmatch(text)
        return None if found is None else found.groups()

    def split_without_backtracking(self, text: str) -> list[str] | None:
        """Match as the regex would, without backtracking: find where each piece may end, then choose from the left."""
        ends = [{len(text)}]
        for piece, words in zip(reversed(self._pieces), reversed(self._words), strict=True):
            if isinstance(piece, Wild) and words is None:
                ends.append(self._run_starts(piece.kind, text, ends[-1]))
            else:
                ends.append({end - len(w) for end in ends[-1] for w in words or () if text.endswith(w, 0, end)})
            if not ends[-1]:
                return None
        if 0 not in ends.pop():
            return None
        at, matched = 0, []
        for piece, words, allowed in zip(self._pieces, self._words, reversed(ends), strict=True):
            if isinstance(piece, Wild) and words is None:
                end = self._run_end(piece.kind, text, at, allowed)
            else:
                end = next(at + len(w) for w in words or () if at + len(w) in allowed and text.startswith(w, at))
            if isinstance(piece, Wild):
                matched.append(text[at:end])
            at = end
        return matched

    def _takes(self, kind: str, character: str) -> bool:
        return "0" <= character <= "9" if kind in ("int", "suffix") else kind == "**" or character != self._separator

    def _run_starts(self, kind: str, text: str, ends: set[int]) -> set[int]:
        starts = set[int]()
        for at in reversed(range(max(ends))):
            if (at + 1 in ends or at + 1 in starts) and self._takes(kind, text[at]):
                starts.add(at)
        if kind == "suffix":
            starts = {at - 1 for at in starts if text.endswith("_", 0, at)}
        return starts if kind in ("", "int") else starts | ends

    def _run_end(self, kind: str, text: str, start: int, allowed: set[int]) -> int:
        if kind in ("", "*"):
            return min(end for end in allowed if end >= start + (kind == ""))
        longest = re.compile(_RUNS[kind], re.DOTALL).match(text, start)
        assert longest is not None
        return max(end for end in allowed if end <= longest.end() and not (kind == "suffix" and end == start + 1))

    def _regex_of(self, piece: str | Wild, words: list[str] | None) -> str:
        if isinstance(piece, str):
            return re.escape(piece)
        if words is not None:
            return f"({'|'.join(map(re.escape, words))})"
        if self._separator and piece.kind in ("", "*"):
            return f"([^{re.escape(self._separator)}]{_RUNS[piece.kind][1:]})"
        return f"({_RUNS[piece.kind]})"


def _words_of(piece: str | Wild, tables: Tables) -> list[str] | None:
    """All that the piece can stand for, unless it is a run of characters."""
    if isinstance(piece, str):
        return [piece]
    if piece.kind in _RUNS:
        return None
    words = piece.kind.split("|") if "|" in piece.kind else require_table(piece.kind, tables)
    return [word.strip() for word in words] or [""]


_GRAM = 3


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)

    @cached_property
    def _by_gram(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self._names:
            for gram in set(_grams(name)):
                found[gram].append(name)
        return found

    def candidates(self, text: str) -> list[str]:
        """List, in order, every name that contains the text, and perhaps some others."""
        return min((self._by_gram.get(gram, []) for gram in _grams(text)), key=len, default=self._names)


def _grams(text: str) -> Iterable[str]:
    return (text[at : at + _GRAM] for at in range(len(text) - _GRAM + 1))


class Landmark(NamedTuple):
    """Literal text that lies on the route of each of a pattern's matches."""

    text: str
    is_whole_name: bool


class RouteIndex:
    """The edges of a namespace, by their names and by where they lead."""

    def __init__(self, root: Node) -> None:
        self._edges: list[tuple[Node, str]] = []
        self._named: dict[str, list[int]] = defaultdict(list)
        self._into: dict[Node, list[int]] = {root: []}
        pending = [root]
        while pending:
            node = pending.pop()
            for name, child in node.edges():
                if child not in self._into:
                    pending.append(child)
                self._into.setdefault(child, []).append(len(self._edges))
                self._named[name].append(len(self._edges))
                self._edges.append((node, name))
        self._names = Names(self._named)
        self._passing: dict[Landmark, Sequence[int]] = {}
        self._signposts: dict[Landmark, Signposts] = {}

    def passing(self, landmark: Landmark) -> Sequence[int]:
        if landmark.is_whole_name:
            return self._named.get(landmark.text, ())
        if landmark not in self._passing:
            names = (name for name in self._names.candidates(landmark.text) if landmark.text in name)
            self._passing[landmark] = [edge for name in names for edge in self._named[name]]
        return self._passing[landmark]

    def signposts(self, landmark: Landmark) -> Signposts:
        if landmark not in self._signposts:
            goals = set(self.passing(landmark))
            useful, pending, seen = set(goals), list(goals), set()
            while pending:
                holder = self._edges[pending.pop()][0]
                if holder not in seen:
                    seen.add(holder)
                    useful.update(self._into[holder])
                    pending += self._into[holder]
            posts: Signposts = {}
            for edge in sorted(useful):
                holder, name = self._edges[edge]
                posts.setdefault(holder, {})[name] = edge in goals
            self._signposts[landmark] = posts
        return self._signposts[landmark]
