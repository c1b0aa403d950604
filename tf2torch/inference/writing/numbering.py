"""Fold a series of numbered rules into one with captures, by a formula or by a lookup table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tf2torch.common.text import natural_key
from tf2torch.inference.writing.lines import NUMBERS, Block, Entry, Line, Route, named
from tf2torch.inference.writing.probe import Probe
from tf2torch.inference.writing.series import Row, Shape, grouped, series_of, varying


def formula(given: Sequence[str], wanted: Sequence[str]) -> str | None:
    """Such as `2*i+1`, always in terms of `i`. The more it takes, the more values must bear it out."""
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


_SMALLEST = 4
_USES_PER_ENTRY = 3  # below this, a table only moves the list elsewhere
_MOST = 20


@dataclass
class _Table:
    entries: dict[str, str]
    wish: str
    uses: int


def shared_tables(series: dict[Shape, list[Row]], probe: Probe) -> list[str]:
    needed = [table for shape, rows in series.items() if len(rows) >= _SMALLEST for table in _needed(shape, rows)]
    kept: list[_Table] = []
    for table in sorted(needed, key=lambda table: -len(table.entries)):
        if larger := next((other for other in kept if table.entries.items() <= other.entries.items()), None):
            larger.uses += table.uses
        elif len(kept) < _MOST:
            kept.append(table)
    worthwhile = [table for table in kept if table.uses >= _USES_PER_ENTRY * len(table.entries)]
    return [probe.table(table.entries, table.wish) for table in worthwhile]


def _needed(shape: Shape, rows: list[Row]) -> list[_Table]:
    tables, columns = [], varying(row.given for row in rows).values()
    for slot, wanted in varying(row.wanted for row in rows).items():
        if any(formula(given, wanted) for given in columns):
            continue
        words = re.findall(r"[A-Za-z][A-Za-z_]*", shape.text_around(slot)[0])
        for given in columns:
            pairs = set(zip(given, wanted, strict=True))
            if len(pairs) == len(set(given)) == len(set(wanted)) >= _SMALLEST:
                entries = dict(sorted(pairs, key=lambda pair: natural_key(pair[0])))
                tables.append(_Table(entries, words[-1].strip("_") if words else "numbers", len(rows)))
                break
    return tables


_LONGEST_CHOICE = 72
_NO_COINCIDENCE = 6  # so many hand-picked layers must share an offset before it counts as a pattern


def fold_numbers(entries: Iterable[Entry], route: Route, key: Route, probe: Probe) -> list[Line]:
    series = series_of(entries, route, key, probe.separator)
    tables = shared_tables(series, probe)
    largest_first = sorted(series.items(), key=lambda item: -len(item[1]))
    lines = [line for shape, rows in largest_first for line in _Folder(shape, route, tables, probe).fold(rows)]
    return sorted(lines, key=lambda line: line.order)


@dataclass
class _Folder:
    shape: Shape
    route: Route
    tables: list[str]
    probe: Probe

    def fold(self, rows: list[Row]) -> list[Line]:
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
        if not self._is_worth_it(rows, fields) or not self.probe.affords(rows[0].entry.paths[0]):
            return self._flat(rows)

        line = self._line(rows, marks, kinds, fields)
        matches = {match.route: match for match in self.probe.matches(line.paths[0], self.route)}
        own = {row.entry.paths[0] for row in rows}
        if not own <= matches.keys():
            return self._each(self._parts(rows, given), rows) if len(slots) > 1 else self._flat(rows)
        strays = remaining = [match for route, match in matches.items() if route not in own]
        if not strays:
            return [line]
        for slot in sorted(slots, key=lambda slot: len(set(given[slot]))):
            values = set(given[slot])
            within = [match for match in remaining if match.captures[named(marks[slot])] in values]
            if len(within) < len(remaining) and all(row.spelled[slot].lstrip("_") == row.given[slot] for row in rows):
                kinds[slot], remaining = "|".join(sorted(values, key=natural_key)), within
        longest = max(slots, key=lambda slot: len(kinds[slot]))
        if remaining or len(kinds[longest]) > _LONGEST_CHOICE:
            if len(rows) >= _NO_COINCIDENCE and all(self.probe.passes_over(line.action, m) for m in strays):
                return [line]
            if remaining or "|" not in kinds[longest]:
                return self._each(self._parts(rows, given), rows)
            return self._in_stretches(rows, longest, marks, kinds, fields)
        is_plain = isinstance(line.action, Block) or set(fields.values()) <= set(NUMBERS)
        if len(rows) < (2 if isinstance(line.action, Block) else 3 if is_plain else _NO_COINCIDENCE):
            return self._flat(rows)
        return [self._line(rows, marks, kinds, fields)]

    def _field(
        self, given: dict[int, tuple[str, ...]], wanted: tuple[str, ...], marks: dict[int, str], kinds: dict[int, str]
    ) -> str | None:
        """What gives the wanted numbers. A table also becomes the kind of a capture that is no number."""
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
        if len(rows) > 2 or isinstance(self.shape.action, Block):
            return True
        around = [self.shape.text_around(at) for at in fields]
        return all(before[-1:] in "." and after[:1] in "." for before, after in around)

    def _line(self, rows: list[Row], marks: dict[int, str], kinds: dict[int, str], fields: dict[int, str]) -> Line:
        captures = list(rows[0].spelled)
        for slot, mark in marks.items():
            underscore = "_" if kinds[slot] != "suffix" and captures[slot].startswith("_") else ""
            captures[slot] = f"{underscore}{{{mark}:{kinds[slot]}}}"
        filled = (f"{{{fields[at]}}}" if at in fields else text for at, text in enumerate(rows[0].wanted))
        return self.shape.line(captures, filled, min(row.entry.order for row in rows))

    def _flat(self, rows: list[Row]) -> list[Line]:
        return [self.shape.line(row.spelled, row.wanted, row.entry.order) for row in rows]

    def _each(self, parts: list[list[Row]], rows: list[Row]) -> list[Line]:
        return [line for part in parts for line in self.fold(part)] if len(parts) > 1 else self._flat(rows)

    def _parts(
        self, rows: list[Row], given: dict[int, tuple[str, ...]], irregular: tuple[str, ...] = ()
    ) -> list[list[Row]]:
        """Smaller series, which may be regular where the whole is not."""
        if irregular and len(set(irregular)) * (2 if len(given) > 1 else _NO_COINCIDENCE) <= len(rows):
            return grouped(rows, irregular)
        slot = min(given, key=lambda slot: len(set(given[slot])))
        if len(given) > 1 or not all(map(str.isdigit, given[slot])):
            return grouped(rows, given[slot])
        return _runs(rows, slot) if irregular else grouped(rows, (row.spelled[slot] == "" for row in rows))

    def _in_stretches(
        self, rows: list[Row], slot: int, marks: dict[int, str], kinds: dict[int, str], fields: dict[int, str]
    ) -> list[Line]:
        """A choice that is too long for one line, spread evenly over several."""
        values, count = kinds[slot].split("|"), len(kinds[slot]) // _LONGEST_CHOICE + 1
        stretch = {value: at * count // len(values) for at, value in enumerate(values)}
        lines = []
        for part in grouped(rows, (stretch[row.given[slot]] for row in rows)):
            choice = "|".join(sorted({row.given[slot] for row in part}, key=natural_key))
            folds = "|" in choice and self.probe.affords(part[0].entry.paths[0])
            lines += [self._line(part, marks, kinds | {slot: choice}, fields)] if folds else self._flat(part)
        return lines


def _runs(rows: list[Row], slot: int) -> list[list[Row]]:
    """Stretches of three or more in which every number advances evenly, and the other rows one by one."""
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
