"""Pair layers without running them: by shapes, then hierarchy, then names, and last by numbering.

Layers of one size form a cell, which is split only by evidence that divides both models alike.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tf2torch.checkpoint.keras_names import is_generic_name
from tf2torch.common.text import natural_key
from tf2torch.inference.layers import Pairs, Part, buckets

Cell = tuple[list[Part], list[Part]]  # torch's and the source's

_NUMBER = re.compile(r"[_-]?\d+(?:[a-z](?![a-zA-Z]))?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SAME_WORDS = {
    "query": "q wq",
    "key": "k wk",
    "value": "v wv",
    "output": "o out wo",
    "attention": "attn att mha",
    "norm": "bn ln normalization batchnorm layernorm",
    "conv": "convolution",
    "dense": "fc linear",
    "shortcut": "skip downsample",
    "embedding": "embeddings embed emb",
    "position": "pos positional",
    "encoder": "enc",
    "decoder": "dec",
    "forward": "fw",
    "backward": "bw reverse",
}
_SYNONYMS = {word: usual for usual, words in _SAME_WORDS.items() for word in words.split()}
_KINDS = {"conv", "norm", "dense", "layer", "block", "d"}  # which say what a layer is, and not which
_MAX_TEMPLATES = 300


@dataclass
class Naming:
    pairs: Pairs = field(default_factory=dict)
    by_numbering: list[Part] = field(default_factory=list)
    open_cells: list[Cell] = field(default_factory=list)


def pair_by_name(targets: Sequence[Part], sources: Sequence[Part]) -> Naming:
    naming, theirs = Naming(), buckets(sources, lambda part: part.label)
    cells = [(own, theirs[key]) for key, own in buckets(targets, lambda part: part.label).items() if key in theirs]
    cells = [piece for cell in cells for piece in _split(cell, lambda part: part.rows, partly=True)]
    while True:
        naming.pairs |= {own[0]: other[0] for own, other in cells if len(own) == len(other) == 1}
        cells = [cell for cell in cells if cell[0] and cell[1] and cell[0][0] not in naming.pairs]
        keys = [lambda part: part.role, *_hierarchy(targets, sources, naming.pairs)]
        pieces = [piece for cell in cells for piece in _refine(cell, keys)]
        if len(pieces) == len(cells):
            numbered = _by_numbering(cells, naming.pairs)
            if not numbered:
                naming.open_cells = cells
                return naming
            naming.pairs |= numbered
            naming.by_numbering += numbered
        cells = pieces


def given_name(part: Part) -> str:
    """The layer's own name, if someone chose it and a library did not make it up."""
    name = re.sub(r"[\W_]", "", part.layer.route[-1] if part.layer.route else "").lower()
    return "" if is_generic_name(name) or part.layer.cuts else name


def _split(cell: Cell, key: Callable[[Part], Hashable], partly: bool = False) -> list[Cell]:
    own, other = buckets(cell[0], key), buckets(cell[1], key)
    even = [value for value in own if len(own[value]) == len(other.get(value, ()))]
    rest = [[part for value in side.keys() - even for part in side[value]] for side in (own, other)]
    if any(rest) and not partly:
        return [cell]
    left = set(rest[0] + rest[1])
    remainder = [part for part in cell[0] if part in left], [part for part in cell[1] if part in left]
    pieces = [(own[value], other[value]) for value in even]
    return [*pieces, remainder] if left else pieces


def _refine(cell: Cell, keys: Sequence[Callable[[Part], Hashable]]) -> list[Cell]:
    if len(pieces := _by_words(cell)) > 1:
        return pieces
    return next((pieces for key in keys if len(pieces := _split(cell, key)) > 1), [cell])


def _hierarchy(targets: Sequence[Part], sources: Sequence[Part], pairs: Pairs) -> Iterator[Callable[[Part], Hashable]]:
    """Describe each layer by what its enclosing scopes hold: first the paired layers, and then the sizes."""
    marks = {part: hash((id(target),)) for target, source in pairs.items() for part in (target, source)}
    for worth in (marks, {part: hash(part.label) for part in (*targets, *sources)}):
        outwards: dict[Part, tuple[int, ...]] = {}
        for side in (targets, sources):
            sums = Counter[tuple[str, ...]]()
            for part in side:
                sums.update(dict.fromkeys(_scopes(part), worth.get(part, 0)))
            for part in side:
                outwards[part] = tuple(dict.fromkeys([worth.get(part, 0), *(sums[scope] for scope in _scopes(part))]))
        for reach in (2, 3, 4, 6, 10):
            yield {part: held[:reach] for part, held in outwards.items()}.__getitem__


def _scopes(part: Part) -> list[tuple[str, ...]]:
    return [part.layer.route[:depth] for depth in range(len(part.layer.route), -1, -1)]


def _template(part: Part) -> str:
    name = _NUMBER.sub("", "/".join(part.layer.route))
    roles = ("query", "key", "value") if len(part.layer.cuts) == 3 else ("first", "second", "third", "fourth")
    return f"{name}/{roles[part.index % len(roles)] if part.layer.cuts else part.role}"


def _words(text: str) -> set[str]:
    return {_SYNONYMS.get(word.lower(), word.lower()) for word in _WORD.findall(text)}


def _by_words(cell: Cell) -> list[Cell]:
    """Split a cell by the words in the names. Numbers are left out, since the frameworks count differently."""
    own, other = buckets(cell[0], _template), buckets(cell[1], _template)
    if not 2 < len(own) + len(other) <= _MAX_TEMPLATES:
        return [cell]
    words: dict[tuple[int, Hashable], set[str]] = {}
    for side, templates in enumerate((own, other)):
        found = {template: _words(str(template)) for template in templates}
        everywhere = set.intersection(*found.values()) if len(found) > 1 else set()
        words |= {(side, template): held - everywhere for template, held in found.items()}

    scores = {(first, second): len(words[0, first] & words[1, second] - _KINDS) for first in own for second in other}
    names: dict[Part, Hashable] = {}
    for first in own:
        second = max(other, key=lambda name: scores[first, name])
        others = [scores[first, b] for b in other if b != second] + [scores[a, second] for a in own if a != first]
        if scores[first, second] > max(others) and len(own[first]) == len(other[second]):
            names |= dict.fromkeys([*own[first], *other[second]], first)
    return _split(cell, names.get, partly=True)


def _by_numbering(cells: Sequence[Cell], pairs: Pairs) -> Pairs:
    """Pair layers whose names differ only in their numbers in order, unless that contradicts another pair."""
    proposed: Pairs = {}
    for own, other in cells:
        if len(own) == len(other) and all(len(set(map(_template, side))) == 1 for side in (own, other)):
            proposed.update(zip(sorted(own, key=_sort_key), sorted(other, key=_sort_key), strict=True))
    everything = pairs | proposed
    series = buckets(everything, lambda part: (_template(part), _template(everything[part])))
    crossed = {
        _parent(parts[0])
        for parts in series.values()
        if any(_sort_key(everything[a]) > _sort_key(everything[b]) for a, b in pairwise(sorted(parts, key=_sort_key)))
    }
    return {target: source for target, source in proposed.items() if _parent(target) not in crossed}


def _parent(part: Part) -> str:
    return _NUMBER.sub("", "/".join(part.layer.route[:-1]))


def _sort_key(part: Part) -> list[tuple[str, int, str]]:
    return natural_key("/".join(part.layer.route))
