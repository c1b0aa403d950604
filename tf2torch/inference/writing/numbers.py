"""Fold a series of rules into one with captures, or into a few, or not at all."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from tf2torch.common.text import natural_key
from tf2torch.inference.writing.formulas import formula
from tf2torch.inference.writing.lines import NUMBERS, Block, Entry, Line, Route, named
from tf2torch.inference.writing.probe import Probe
from tf2torch.inference.writing.series import Row, Shape, grouped, series_of, varying
from tf2torch.inference.writing.tables import shared_tables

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
