"""Look patterns up in a checkpoint, under all the names that its tensors have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tf2torch.checkpoint import Checkpoint, Node, Tensor
from tf2torch.checkpoint.view import MAX_PATH_DEPTH
from tf2torch.common.specs import Invalid
from tf2torch.common.text import nearest
from tf2torch.mapping.patterns import Match, Pattern, Search, escape_path
from tf2torch.mapping.templates import CaptureError, Captures, Tables
from tf2torch.mapping.wildcards import RouteIndex

MIN_MATCH_LIMIT, MAX_MATCHES = 100_000, 5_000_000
_READINGS_BEFORE_INDEX = 16


@dataclass(frozen=True)
class Scope:
    """Where a block's rules apply."""

    route: tuple[str, ...] = ()
    key: str = ""
    captures: Captures = field(default_factory=dict)
    blocks: tuple[tuple[str, Node], ...] = ()  # those entered so far, and where
    is_repeat: bool = False  # the last of them has been applied there before


class Resolver:
    def __init__(self, checkpoint: Checkpoint, tables: Tables) -> None:
        self.checkpoint = checkpoint
        self._separator = checkpoint.separator
        self._tables = tables
        self._searches: dict[Node, Search] = {}

    def join(self, route: tuple[str, ...]) -> str:
        return self._separator.join(route)

    def spell(self, pattern: Pattern, scope: Scope) -> str:
        return self.join(scope.route if pattern.text == "." else (*scope.route, pattern.text))

    def matches(
        self, pattern: Pattern, scope: Scope, bound: Captures | None = None, wants_tensors: bool = False
    ) -> Iterator[list[Match]]:
        """The matches in each namespace that has any, strongest first, with routes from the root.

        With `wants_tensors`, scopes may be left out where weights match.
        """
        wants_tensors = wants_tensors and pattern.ends_across_segments(self._separator)
        for start, search in self._starts(scope, holding=pattern.literals):
            found = pattern.match(start, search, scope.captures, bound, wants_tensors)
            if wants_tensors and not any(m.node.tensor and m.node.tensor.role == "weight" for m in found):
                found = pattern.match(start, search, scope.captures, bound)
            if found := [match for match in found if match.node.leads_to_tensor()]:
                yield [match._replace(route=scope.route + match.route) for match in found] if scope.route else found

    def exists(self, pattern: Pattern) -> bool:
        return any(self.matches(pattern, Scope()))

    def tensors(self, pattern: Pattern) -> list[Tensor]:
        for found in self.matches(pattern, Scope(), wants_tensors=True):
            if tensors := [match.node.tensor for match in found if match.node.tensor]:
                return tensors
        return []

    def nearest(self, pattern: Pattern, scope: Scope, bound: Captures | None = None) -> list[str]:
        """Suggest similar paths: first at the segment where the pattern stops matching, and then anywhere."""
        texts, candidates = pattern.segment_texts(self._separator), []
        for start, search in self._starts(scope, listed_only=True):
            found, done = pattern.match_as_far_as_possible(start, search, scope.captures, bound)
            if found and done < len(texts):
                match = found[0]
                names = [name for name, child in match.node.children.items() if child.leads_to_tensor()]
                for name in nearest(texts[done], names[:2000], 3) or names[:3]:
                    route = (*scope.route, *texts[:done], name)
                    rest = texts[done + 1 :]
                    fits = self._continues(match, (escape_path(name), *rest), scope, search)
                    candidates.append(self.join((*route, *rest) if fits else route))
        wanted, last = self.spell(pattern, scope), texts[-1]
        for namespace in list(self.checkpoint.namespaces())[:2]:
            same_ending = (route for route, node in namespace.descendants() if route[-1:] == (last,))
            candidates += [self.join(route) for route, _ in zip(same_ending, range(200), strict=False)]
        candidates = [path for path in dict.fromkeys(candidates) if path != wanted]
        return nearest(wanted, candidates) or candidates[:3]

    def _continues(self, match: Match, texts: tuple[str, ...], scope: Scope, search: Search) -> bool:
        try:
            return bool(Pattern(self.join(texts)).match(match.node, search, scope.captures, match.captures))
        except (CaptureError, Invalid):  # the rest may need a capture from the segment that was replaced
            return False

    def _starts(
        self, scope: Scope, listed_only: bool = False, holding: Sequence[str] = ()
    ) -> Iterator[tuple[Node, Search]]:
        for rank, namespace in enumerate(self.checkpoint.namespaces(holding)):
            if (start := namespace.find(scope.route)) is not None:
                yield start, self._search(namespace)
            if listed_only and rank == 2:
                return

    def _search(self, namespace: Node) -> Search:
        """A namespace is indexed once wildcards have read it several times over."""
        tensors = len(self.checkpoint.tensors)
        if namespace not in self._searches:
            limit = min(MIN_MATCH_LIMIT + MAX_PATH_DEPTH * tensors, MAX_MATCHES)
            self._searches[namespace] = Search(self._separator, self._tables, limit)
        search = self._searches[namespace]
        if search.index is None and search.names_read > _READINGS_BEFORE_INDEX * tensors:
            search.index = RouteIndex(namespace)
        return search
