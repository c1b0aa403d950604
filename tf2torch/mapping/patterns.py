"""Path patterns, matched by walking a checkpoint's namespace one segment at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tf2torch.checkpoint import Node
from tf2torch.checkpoint.keras_names import is_layer_number
from tf2torch.checkpoint.namespace import Signposts, is_bookkeeping
from tf2torch.common.specs import Invalid
from tf2torch.mapping.templates import CaptureError, Captures, Field, Formula, Tables, escape_key, tokenize
from tf2torch.mapping.wildcards import Landmark, Matcher, RouteIndex, Wild

_Part = str | Wild | Formula
_ANY_SEGMENTS = Wild("", "**")


class Match(NamedTuple):
    route: tuple[str, ...]
    node: Node
    captures: dict[str, str]
    incidental: bool = False  # a wildcard went through one of Keras' bookkeeping edges


@dataclass
class Search:
    """What all lookups in one namespace share."""

    separator: str
    tables: Tables
    max_matches: int
    names_read: int = 0
    index: RouteIndex | None = None


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        self._parts = [part for token in tokenize("" if text == "." else text) for part in _parts_of(token)]
        self.is_literal = not any(isinstance(part, Wild) for part in self._parts)
        self.literals = [part for part in self._parts if isinstance(part, str)]
        self._segments: dict[str, list[list[_Part]]] = {}

    def segments(self, separator: str) -> list[list[_Part]]:
        if separator not in self._segments:
            segments: list[list[_Part]] = [[]]
            for part in self._parts:
                first, *rest = part.split(separator) if isinstance(part, str) else [part]
                segments[-1].append(first)
                segments += [[piece] for piece in rest]
            self._segments[separator] = [[p for p in parts if p != ""] for parts in segments if self._parts]
        return self._segments[separator]

    def ends_across_segments(self, separator: str) -> bool:
        last = self.segments(separator)[-1:]
        return any(isinstance(part, Wild) and part.kind == "**" for parts in last for part in parts)

    def match(
        self, start: Node, search: Search, outer: Captures, bound: Captures | None = None, tensors_only: bool = False
    ) -> list[Match]:
        """`outer` captures are visible to formulas; `bound` ones must also recur with the same value.

        `tensors_only` allows a last `**` to leave out the scopes above the tensors.
        """
        matches = [Match((), start, dict(bound or {}))]
        segments = self.segments(search.separator)
        last_guided, signposts = _rarest_landmark(segments, search.index) if search.index else (-1, None)
        for done, parts in enumerate(segments):
            posts, is_last = signposts if done <= last_guided else None, done == len(segments) - 1
            further = _step(matches, parts, search, outer, posts, tensors_only and is_last)
            if not further and is_last and not parts:
                break  # a trailing slash
            if not further:
                return []
            matches = further
        return _without_repeats(matches) if len(matches) > 1 else matches

    def match_as_far_as_possible(
        self, start: Node, search: Search, outer: Captures, bound: Captures | None = None
    ) -> tuple[list[Match], int]:
        """The matches of the longest prefix that has any, and how many segments it has."""
        matches = [Match((), start, dict(bound or {}))]
        segments = self.segments(search.separator)
        for done, parts in enumerate(segments):
            further = _step(matches, parts, search, outer)
            if not further and segments[done:] != [[]]:
                return matches, done
            matches = further or matches
        return matches, len(segments)

    def segment_texts(self, separator: str) -> list[str]:
        return re.split(re.escape(separator) + r"(?![^{]*\})", self.text)


def escape_path(path: str) -> str:
    """The pattern that matches exactly this text."""
    return escape_key(path).replace("*", "{'*'}")


def _parts_of(token: str | Field) -> list[_Part]:
    if isinstance(token, str):
        pieces = re.findall(r"\*+|[^*]+", token)
        return [Wild("", piece[:2]) if piece.startswith("*") else piece for piece in pieces]
    name, colon, kind = (piece.strip() for piece in token.text.partition(":"))
    if name.isidentifier() and (kind or not colon):
        return [Wild(name, kind)]
    if "|" in token.text:
        return [Wild("", token.text)]
    if not token.text or colon:
        raise Invalid(f"cannot understand {{{token.text}}}. Name the capture, as in {{i}} or {{i:int}}.")
    return [Formula(token.text)]


def _rarest_landmark(segments: list[list[_Part]], index: RouteIndex) -> tuple[int, Signposts | None]:
    """Find the segment, from the first wildcard on, whose text the fewest names hold, and the edges to those."""
    first = next((at for at, parts in enumerate(segments) if any(isinstance(part, Wild) for part in parts)), None)
    if first is None:
        return -1, None
    landmarks = [
        (at, Landmark(part, len(parts) == 1))
        for at, parts in enumerate(segments[first:], first)
        for part in parts
        if isinstance(part, str)
    ]
    if not landmarks:
        return -1, None
    at, landmark = min(landmarks, key=lambda found: len(index.passing(found[1])))
    return at, index.signposts(landmark)


def _step(
    matches: list[Match],
    parts: list[_Part],
    search: Search,
    outer: Captures,
    signposts: Signposts | None = None,
    tensors_only: bool = False,
) -> list[Match]:
    wilds = [part for part in parts if isinstance(part, Wild)]
    crosses = any(wild.kind == "**" for wild in wilds)
    matchers: dict[tuple[str | Wild, ...], Matcher] = {}
    further: list[Match] = []
    covered: set[object] = set()
    for match in matches:
        pieces = tuple([_piece(part, match.captures, outer, search.tables) for part in parts])
        if all(isinstance(piece, str) for piece in pieces):
            route = tuple("".join(map(str, pieces)).split(search.separator))
            if node := match.node.find(route):
                further.append(Match(match.route + route, node, match.captures, match.incidental))
            continue
        if pieces not in matchers:
            matchers[pieces] = Matcher(pieces, search.tables, search.separator if crosses else "")
        if not crosses:
            further += _within_segment(match, matchers[pieces], search, signposts)
        elif parts != [_ANY_SEGMENTS]:
            further += _across_segments(match, matchers[pieces], search, signposts, tensors_only)
        elif len(matches) == 1 or _identity(match) not in covered:  # else a match further up has reached all of it
            below = list(_across_segments(match, matchers[pieces], search, signposts, tensors_only))
            if len(matches) > 1:
                covered.update(_identity(found) for found in below if not found.node.tensor)
            further += below
        if len(further) > search.max_matches:
            raise CaptureError(
                f"the pattern matches more than the limit of {search.max_matches:,} routes. Spell out more of it."
            )
    return _distinct(further) if wilds and len(matches) > 1 else further


def _within_segment(match: Match, matcher: Matcher, search: Search, signposts: Signposts | None) -> list[Match]:
    # Spellings count only where no child fits, which takes all the children to tell.
    children = match.node.listed(None if match.node.spellings else signposts)
    for edges in (children, match.node.spellings):
        search.names_read += len(edges)
        captured = {name: own for name in edges if (own := matcher.capture(name, match.captures)) is not None}
        if any(map(is_layer_number, captured)):
            named = _one_name_each(edges, matcher)
            captured = {name: own for name, own in captured.items() if name in named}
        found = [
            Match((*match.route, name), edges[name], captures, match.incidental or _lists_again(name))
            for name, captures in captured.items()
        ]
        if found:
            return found
    return []


def _across_segments(
    match: Match, matcher: Matcher, search: Search, signposts: Signposts | None, tensors_only: bool
) -> Iterator[Match]:
    for route, node in match.node.descendants(signposts):
        search.names_read += 1
        if node.tensor or not tensors_only:
            captures = matcher.capture(search.separator.join(route), match.captures)
            if captures is not None:
                yield Match(match.route + route, node, captures, match.incidental)


def _identity(match: Match) -> object:
    return match.node, match.route, match.incidental, *match.captures.items()


def _distinct(matches: list[Match]) -> list[Match]:
    """Merge routes that reach one node with the same captures, or each wildcard would multiply them."""
    kept: dict[object, Match] = {}
    for match in matches:
        key = (match.node, match.incidental, *match.captures.items())
        first = kept.setdefault(key, match)
        if first.route != match.route and _is_main(match) and not _is_main(first):
            kept[key] = match
    return list(kept.values())


def _is_main(match: Match) -> bool:
    main = match.node.route()
    return main[len(main) - len(match.route) :] == match.route


def _lists_again(name: str) -> bool:
    return is_bookkeeping(name) and not is_layer_number(name)


def _one_name_each(edges: Mapping[str, Node], matcher: Matcher) -> dict[str, Node]:
    """Keras also numbers a model's layers, twice. A number is passed over where a better name matches."""
    fitting = {name: node for name, node in edges.items() if matcher.split(name) is not None}
    numbered = sorted((name for name in fitting if is_layer_number(name)), key=len, reverse=True)
    if numbered:
        named = {node for name, node in fitting.items() if not is_layer_number(name)}
        for name in numbered:
            if fitting[name] in named:
                del fitting[name]
            else:
                named.add(fitting[name])
    return fitting


def _piece(part: _Part, own: Captures, outer: Captures, tables: Tables) -> str | Wild:
    """What is already known becomes plain text, so that it is looked up instead of searched for."""
    if isinstance(part, Formula):
        return part.evaluate({**outer, **own}, tables)
    if isinstance(part, Wild) and part.name in own and not part.kind:
        return own[part.name]
    return part


def _without_repeats(matches: list[Match]) -> list[Match]:
    """Keep each use of a shared layer, but not the same layer again under a name that Keras made up."""
    if len({match.node for match in matches}) == len(matches):
        return matches
    by_node: dict[Node, list[Match]] = {}
    for match in matches:
        by_node.setdefault(match.node, []).append(match)
    kept: list[Match] = []
    for routes in by_node.values():
        if len(routes) > 1:
            routes.sort(key=lambda match: not _is_main(match))
            routes = [match for match in routes if not match.incidental] or routes[:1]
            routes = list({tuple(match.captures.items()): match for match in reversed(routes)}.values())[::-1]
        kept += routes
    return kept
