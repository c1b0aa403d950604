"""Cover a list of weights with a few patterns that match no others."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.inference.writing.captures import grouped
from tf2torch.mapping.patterns import Pattern, escape_path
from tf2torch.mapping.resolver import Resolver

_NUMBERED_GLOBS_TRIED = 100  # each may read every name in the source


def globs_for(paths: Sequence[str], checkpoint: Checkpoint) -> list[str]:
    resolver, wanted = Resolver(checkpoint, {}), {checkpoint.find(path) for path in paths}

    @cache
    def weights(pattern: str) -> frozenset[Tensor]:
        """The weights that the pattern matches, or none if it also matches an unwanted one."""
        found = frozenset(tensor for tensor in resolver.tensors(Pattern(pattern)) if tensor.role == "weight")
        return found if found <= wanted else frozenset()

    def widest(path: str) -> str:
        fitting = (glob for glob in _subtrees(path, checkpoint) if checkpoint.find(path) in weights(glob))
        return next((glob for glob in fitting if len(weights(glob)) > 1), escape_path(path))

    patterns, globs, tried = list(dict.fromkeys(map(widest, paths))), [], 0
    for series in grouped(patterns, map(_any_number, patterns)):
        tried += len(series) > 2
        if len(series) > 2 and tried <= _NUMBERED_GLOBS_TRIED:
            glob = _where_they_differ(series)
            if (covered := weights(glob)) and all(weights(pattern) <= covered for pattern in series):
                series = [glob]
        globs += series
    return globs


def _subtrees(path: str, checkpoint: Checkpoint) -> Iterator[str]:
    route = checkpoint.split(escape_path(path))
    return (checkpoint.separator.join([*route[:depth], "**"]) for depth in range(1, len(route)))


def _any_number(pattern: str) -> tuple[str, ...]:
    return tuple(re.split(r"[0-9]+", pattern))


def _where_they_differ(patterns: list[str]) -> str:
    columns = zip(*(re.split(r"([0-9]+)", pattern) for pattern in patterns), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
