"""Lookup tables, for numberings that follow no formula and that several rules share."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tf2torch.common.text import natural_key
from tf2torch.inference.writing.formulas import formula
from tf2torch.inference.writing.probe import Probe
from tf2torch.inference.writing.series import Row, Shape, varying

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
