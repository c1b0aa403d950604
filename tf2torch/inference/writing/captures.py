"""Fold rules that differ only in numbers, or in one word, into one rule with captures."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from tf2torch.common.text import natural_key
from tf2torch.inference.writing.lines import NUMBERS, WORDS, Action, Block, LiteralRule, Probe, Route, RuleLine, named
from tf2torch.mapping.patterns import escape_path
from tf2torch.mapping.templates import escape_key

_T = TypeVar("_T")
_SUFFIX = re.compile(r"(.*?)(_[0-9]{1,9}|)", re.DOTALL)  # Keras leaves it out of the first name
_LABEL = re.compile(r"([0-9]{1,9}(?:[a-z](?![A-Za-z0-9]))?)")  # 3, or the 3b of block3b
_NUMBER = re.compile(r"([0-9]{1,9})")


@dataclass(frozen=True)
class Row:
    """One rule of a series, with the numbers that set it apart from the others."""

    entry: LiteralRule
    spelled: tuple[str, ...]  # the numbers in the first path, with a suffix's underscore
    given: tuple[str, ...]  # the same, as a capture would give them
    wanted: tuple[str, ...]  # the numbers in the other paths and in the keys


@dataclass(frozen=True)
class Skeleton:
    """What the rules of a series share: their action, and the text around their numbers."""

    first: tuple[str, ...]
    others: tuple[tuple[str, ...], ...]
    paths: int
    action: Action | Block

    def line(self, captures: Iterable[str], fields: Iterable[str], order: int) -> RuleLine:
        """The rule with these captures and fields in place of the numbers."""
        remaining = iter(fields)
        texts = [_interleave(self.first, iter(captures).__next__, escape_path)] if self.paths else []
        for pieces in self.others:
            texts.append(
                _interleave(pieces, remaining.__next__, escape_path if len(texts) < self.paths else escape_key)
            )
        return RuleLine(tuple(texts[: self.paths]), tuple(texts[self.paths :]), self.action, order)

    def text_around(self, slot: int) -> tuple[str, str]:
        return [pair for pieces in self.others for pair in pairwise(pieces)][slot]


def series_of(entries: Iterable[LiteralRule], route: Route, key: Route, separator: str) -> dict[Skeleton, list[Row]]:
    """Group the rules that differ only in their numbers. Names are relative to `route` and `key`."""
    series: dict[Skeleton, list[Row]] = {}
    for entry in entries:
        first = _cut(entry.paths[0][len(route) :], separator) if entry.paths else [""]
        texts = [separator.join(path[len(route) :]) for path in entry.paths[1:]]
        others = [_NUMBER.split(text) for text in (*texts, *(".".join(parts[len(key) :]) for parts in entry.keys))]
        skeleton = Skeleton(tuple(first[::2]), tuple(tuple(cut[::2]) for cut in others), len(entry.paths), entry.action)
        given = tuple(text.lstrip("_0") or "0" if not text[-1:].isalpha() else text for text in first[1::2])
        wanted = tuple(number for cut in others for number in cut[1::2])
        series.setdefault(skeleton, []).append(Row(entry, tuple(first[1::2]), given, wanted))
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
    """Split a path into pieces that are text and numbers in turn."""
    pieces = [""]
    for at, segment in enumerate(route):
        stem, suffix = _SUFFIX.fullmatch(segment).groups()  # type: ignore[union-attr]
        head, *rest = _LABEL.split(stem)
        pieces[-1] += (separator if at else "") + head
        pieces += [*rest, suffix, ""]
    return pieces


def _interleave(pieces: tuple[str, ...], filling: Callable[[], str], escape: Callable[[str], str]) -> str:
    return escape(pieces[0]) + "".join(filling() + escape(piece) for piece in pieces[1:])


def formula(given: Sequence[str], wanted: Sequence[str]) -> str | None:
    """Find a formula in `i`, such as `2*i+1`. The more complex it is, the more values must confirm it."""
    pairs = set(zip(given, wanted, strict=True))
    if not all(x.isdigit() and y == str(int(y)) for x, y in pairs) or len(dict(pairs)) != len(pairs):
        return None
    points = sorted((int(x), int(y)) for x, y in pairs)
    for text, values in _candidates(points):
        if all(value == y for value, (_, y) in zip(values, points, strict=True)):
            return text
    return None


def _candidates(points: list[tuple[int, int]]) -> Iterator[tuple[str, Iterator[int]]]:
    xs, (x0, y0) = [x for x, _ in points], points[0]
    yield f"i{_plus(y0 - x0)}", (x - x0 + y0 for x in xs)
    if len(points) < 3:
        return
    slope = (points[1][1] - y0) // (points[1][0] - x0)
    term, start = "i" if abs(slope) == 1 else f"{abs(slope)}*i", y0 - slope * x0
    yield f"{term}{_plus(start)}" if slope > 0 else f"{start}-{term}", (slope * x + start for x in xs)
    if len(points) < 4:
        return
    firsts = sorted({y: x for x, y in reversed(points)}.items())
    if len(firsts) < 2:
        return
    (y1, x1), (y2, x2) = firsts[-2:]
    if (step := (x2 - x1) // (y2 - y1)) > 1:
        yield f"i//{step}{_plus(y0 - x0 // step)}", (x // step + y0 - x0 // step for x in xs)
        yield f"(i{_plus(y2 * step - x2)})//{step}", ((x - x2) // step + y2 for x in xs)
    low = firsts[0][0]
    if 2 * (period := y2 - low + 1) <= len(points):
        shift = (y0 - low - x0) % period
        yield f"{f'(i+{shift})' if shift else 'i'}%{period}{_plus(low)}", ((x + shift) % period + low for x in xs)


def _plus(number: int) -> str:
    return f"{number:+}" if number else ""


_FEWEST_TABLE_ENTRIES = 4
_USES_PER_ENTRY = 3  # below this, a table only moves the list elsewhere
_MAX_TABLES = 20


@dataclass
class _Table:
    entries: dict[str, str]
    preferred: str
    uses: int


def shared_tables(series: dict[Skeleton, list[Row]], probe: Probe) -> list[str]:
    needed = [
        table
        for skeleton, rows in series.items()
        if len(rows) >= _FEWEST_TABLE_ENTRIES
        for table in _needed(skeleton, rows)
    ]
    kept: list[_Table] = []
    for table in sorted(needed, key=lambda table: -len(table.entries)):
        if larger := next((other for other in kept if table.entries.items() <= other.entries.items()), None):
            larger.uses += table.uses
        elif len(kept) < _MAX_TABLES:
            kept.append(table)
    worthwhile = [table for table in kept if table.uses >= _USES_PER_ENTRY * len(table.entries)]
    return [probe.table(table.entries, table.preferred) for table in worthwhile]


def _needed(skeleton: Skeleton, rows: list[Row]) -> list[_Table]:
    tables, columns = [], varying(row.given for row in rows).values()
    for slot, wanted in varying(row.wanted for row in rows).items():
        if any(formula(given, wanted) for given in columns):
            continue
        words = re.findall(r"[A-Za-z][A-Za-z_]*", skeleton.text_around(slot)[0])
        for given in columns:
            pairs = set(zip(given, wanted, strict=True))
            if len(pairs) == len(set(given)) == len(set(wanted)) >= _FEWEST_TABLE_ENTRIES:
                entries = dict(sorted(pairs, key=lambda pair: natural_key(pair[0])))
                tables.append(_Table(entries, words[-1].strip("_") if words else "numbers", len(rows)))
                break
    return tables


_LONGEST_CHOICE = 72
_NO_COINCIDENCE = 6  # so many hand-picked layers must share an offset before it counts as a pattern


def fold_numbers(entries: Iterable[LiteralRule], route: Route, key: Route, probe: Probe) -> list[RuleLine]:
    series = series_of(entries, route, key, probe.separator)
    tables = shared_tables(series, probe)
    largest_first = sorted(series.items(), key=lambda item: -len(item[1]))
    lines = [
        line for skeleton, rows in largest_first for line in _SeriesFolder(skeleton, route, tables, probe).fold(rows)
    ]
    return sorted(lines, key=lambda line: line.order)


@dataclass
class _SeriesFolder:
    skeleton: Skeleton
    route: Route
    tables: list[str]
    probe: Probe

    def fold(self, rows: list[Row]) -> list[RuleLine]:
        slots = varying(row.spelled for row in rows) if len(rows) > 1 else {}
        if not 0 < len(slots) <= len(NUMBERS):
            return self._flat(rows)
        marks = dict(zip(slots, NUMBERS, strict=False))
        given = {slot: tuple(row.given[slot] for row in rows) for slot in slots}
        fields, kinds = {}, {slot: "suffix" if "" in spelled else "int" for slot, spelled in slots.items()}
        for at, wanted in varying(row.wanted for row in rows).items():
            if not (field := self._field(given, wanted, marks, kinds)):
                return self._each(self._parts(rows, given, wanted), rows)
            fields[at] = field
        if not self._is_worth_it(rows, fields) or not self.probe.is_affordable(rows[0].entry.paths[0]):
            return self._flat(rows)

        line = self._line(rows, marks, kinds, fields)
        matches = {match.route: match for match in self.probe.matches(line.paths[0], self.route)}
        own = {row.entry.paths[0] for row in rows}
        if not own <= matches.keys():
            return self._each(self._parts(rows, given), rows) if len(slots) > 1 else self._flat(rows)
        extra_matches = remaining = [match for route, match in matches.items() if route not in own]
        if not extra_matches:
            return [line]
        for slot in sorted(slots, key=lambda slot: len(set(given[slot]))):
            values = set(given[slot])
            within = [match for match in remaining if match.captures[named(marks[slot])] in values]
            if len(within) < len(remaining) and all(row.spelled[slot].lstrip("_") == row.given[slot] for row in rows):
                kinds[slot], remaining = "|".join(sorted(values, key=natural_key)), within
        longest = max(slots, key=lambda slot: len(kinds[slot]))
        if remaining or len(kinds[longest]) > _LONGEST_CHOICE:
            if len(rows) >= _NO_COINCIDENCE and all(self.probe.passes_over(line.action, m) for m in extra_matches):
                return [line]
            if remaining or "|" not in kinds[longest]:
                return self._each(self._parts(rows, given), rows)
            return self._split_choice(rows, longest, marks, kinds, fields)
        is_plain = isinstance(line.action, Block) or set(fields.values()) <= set(NUMBERS)
        if len(rows) < (2 if isinstance(line.action, Block) else 3 if is_plain else _NO_COINCIDENCE):
            return self._flat(rows)
        return [self._line(rows, marks, kinds, fields)]

    def _field(
        self, given: dict[int, tuple[str, ...]], wanted: tuple[str, ...], marks: dict[int, str], kinds: dict[int, str]
    ) -> str | None:
        """Find a formula or a lookup for the numbers. A capture that is no number gets the table as its kind."""
        if found := [text.replace("i", marks[slot]) for slot in given if (text := formula(given[slot], wanted))]:
            return min(found, key=len)
        for slot, values in given.items():
            for name in self.tables:
                if set(zip(values, wanted, strict=True)) <= self.probe.tables[name].items():
                    kinds[slot] = kinds[slot] if all(map(str.isdigit, values)) else name
                    return f"{name}[{marks[slot]}]"
        return None

    def _is_worth_it(self, rows: list[Row], fields: dict[int, str]) -> bool:
        """conv1 and conv2 read better one by one, but two items of a list do not."""
        if len(rows) > 2 or isinstance(self.skeleton.action, Block):
            return True
        around = [self.skeleton.text_around(at) for at in fields]
        return all(before[-1:] in "." and after[:1] in "." for before, after in around)

    def _line(self, rows: list[Row], marks: dict[int, str], kinds: dict[int, str], fields: dict[int, str]) -> RuleLine:
        captures = list(rows[0].spelled)
        for slot, mark in marks.items():
            underscore = "_" if kinds[slot] != "suffix" and captures[slot].startswith("_") else ""
            captures[slot] = f"{underscore}{{{mark}:{kinds[slot]}}}"
        filled = (f"{{{fields[at]}}}" if at in fields else text for at, text in enumerate(rows[0].wanted))
        return self.skeleton.line(captures, filled, min(row.entry.order for row in rows))

    def _flat(self, rows: list[Row]) -> list[RuleLine]:
        return [self.skeleton.line(row.spelled, row.wanted, row.entry.order) for row in rows]

    def _each(self, parts: list[list[Row]], rows: list[Row]) -> list[RuleLine]:
        return [line for part in parts for line in self.fold(part)] if len(parts) > 1 else self._flat(rows)

    def _parts(
        self, rows: list[Row], given: dict[int, tuple[str, ...]], irregular: tuple[str, ...] = ()
    ) -> list[list[Row]]:
        """Split into smaller series, which may be regular where the whole is not."""
        if irregular and len(set(irregular)) * (2 if len(given) > 1 else _NO_COINCIDENCE) <= len(rows):
            return grouped(rows, irregular)
        slot = min(given, key=lambda slot: len(set(given[slot])))
        if len(given) > 1 or not all(map(str.isdigit, given[slot])):
            return grouped(rows, given[slot])
        return _runs(rows, slot) if irregular else grouped(rows, (row.spelled[slot] == "" for row in rows))

    def _split_choice(
        self, rows: list[Row], slot: int, marks: dict[int, str], kinds: dict[int, str], fields: dict[int, str]
    ) -> list[RuleLine]:
        """Spread a choice that is too long for one line evenly over several."""
        values, count = kinds[slot].split("|"), len(kinds[slot]) // _LONGEST_CHOICE + 1
        line_of = {value: at * count // len(values) for at, value in enumerate(values)}
        lines = []
        for part in grouped(rows, (line_of[row.given[slot]] for row in rows)):
            choice = "|".join(sorted({row.given[slot] for row in part}, key=natural_key))
            folds = "|" in choice and self.probe.is_affordable(part[0].entry.paths[0])
            lines += [self._line(part, marks, kinds | {slot: choice}, fields)] if folds else self._flat(part)
        return lines


def _runs(rows: list[Row], slot: int) -> list[list[Row]]:
    """Split into runs of three or more rows in which every number advances evenly. Other rows stand alone."""
    rows = sorted(rows, key=lambda row: int(row.given[slot]))
    numbers = [[int(text) for text in (row.given[slot], *row.wanted)] for row in rows]
    steps = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(numbers)]
    runs, start = [], 0
    while start < len(rows):
        end = start + 1
        while end < len(rows) and steps[end - 1] == steps[start]:
            end += 1
        end = end if end - start >= 3 else start + 1
        runs.append(rows[start:end])
        start = end
    return runs


_FIELD_OR_WORD = re.compile(r"\{[^{}]*\}|(?<![A-Za-z0-9])([A-Za-z][A-Za-z0-9]*)")
_FIELD_OR_NAME = re.compile(r"\{[^{}]*\}|(?<![A-Za-z0-9_])([A-Za-z][A-Za-z0-9_]*)")
_FEWEST_WORDS, _LONGEST_WORD_CHOICE = 3, 48
_FIELD = f"{{{WORDS[0]}}}"


def fold_words(lines: list[RuleLine], route: Route, probe: Probe) -> list[RuleLine]:
    if len(lines) < _FEWEST_WORDS:
        return lines
    forms = [_forms(line) for line in lines]
    folded, at = [], 0
    while at < len(lines):
        line, taken = lines[at], 1
        for form in forms[at]:
            words: list[str] = []
            for further in range(at, len(lines)):
                if form not in forms[further] or len("|".join([*words, forms[further][form]])) > _LONGEST_WORD_CHOICE:
                    break
                words.append(forms[further][form])
            if len(words) >= _FEWEST_WORDS:
                choice = form.paths[0].replace(_FIELD, f"{{{WORDS[0]}:{'|'.join(words)}}}")
                if _is_exact(choice, lines[at : at + len(words)], route, probe):
                    line, taken = replace(form, paths=(choice,)), len(words)
                    break
        folded.append(line)
        at += taken
    return folded


def _forms(line: RuleLine) -> dict[RuleLine, str]:
    """For each word that the path and the key share, the line with a capture in its place."""
    forms: dict[RuleLine, str] = {}
    if len(line.paths) == len(line.keys) == 1:
        (path,), (key,) = line.paths, line.keys
        for finder in (_FIELD_OR_WORD, _FIELD_OR_NAME):
            in_key = {found[1]: found for found in finder.finditer(key) if found[1]}
            for found in finder.finditer(path):
                if found[1] in in_key:
                    forms[replace(line, paths=(_without(found),), keys=(_without(in_key[found[1]]),))] = found[1]
    return forms


def _without(word: re.Match[str]) -> str:
    return word.string[: word.start()] + _FIELD + word.string[word.end() :]


def _is_exact(choice: str, lines: list[RuleLine], route: Route, probe: Probe) -> bool:
    if any("{{" in text or "}}" in text for line in lines for text in (*line.paths, *line.keys)):
        return False
    routes = {match.route for line in lines for match in probe.matches(line.paths[0], route)}
    return probe.is_affordable(min(routes, default=route)) and routes == {m.route for m in probe.matches(choice, route)}
