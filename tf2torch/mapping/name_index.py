"""Indexes of names, so that many wildcard patterns do not each read every name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from tf2torch.checkpoint import Node
from tf2torch.checkpoint.namespace import Signposts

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
        """In order, every name that contains the text, and some others."""
        return min((self._by_gram.get(gram, []) for gram in _grams(text)), key=len, default=self._names)


def _grams(text: str) -> Iterable[str]:
    return (text[at : at + _GRAM] for at in range(len(text) - _GRAM + 1))


class Landmark(NamedTuple):
    """Text that a pattern's matches must pass."""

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
