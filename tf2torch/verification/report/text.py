"""The report in a terminal: the verdict, then only what needs attention."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from dataclasses import replace

from tf2torch.common.text import count, printable, some
from tf2torch.verification.report import Finding, Report

_SHOWN = 12
_WIDTH = 110


def verdict(report: Report) -> str:
    tally = Counter(layer.status for layer in report.layers)
    counts = f"{tally['ok']:,} ok, {tally['mismatch']:,} mismatched, {tally['unchecked']:,} unchecked"
    line = f"{count(len(report.layers), 'layer')}: {counts}"
    if unchecked := sum(output.status == "unchecked" for output in report.outputs):
        line += f"; {count(unchecked, 'output')} unchecked"
    if report.ok:
        return f"PASSED. {line}."
    if report.agrees:
        return f"FAILED under --strict: {', '.join(report.gaps)}. {line}."
    if report.mismatches:
        first = report.mismatches[0]
        place = first.name if any(first is layer for layer in report.layers) else _output_label(first)
        return f"FAILED at {place or 'the model'}. {line}."
    return f"FAILED: {'the outputs could not be compared' if report.failure else 'nothing was compared'}. {line}."


def _output_label(output: Finding) -> str:
    return "the output" if output.name == "output" else f"the output {output.name}"


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "-" if value is None else "inf"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+00", "") if value else "0"


def as_text(report: Report, everything: bool = False) -> str:
    faults = [layer for layer in report.layers if layer.status == "mismatch"]
    passed = [layer for layer in report.layers if layer.status == "ok" and layer.error is not None]
    rows = [("", layer) for layer in (report.layers if everything else faults[:_SHOWN])]
    if passed and not everything:
        rows.append(("worst ok: ", max(passed, key=lambda layer: layer.error or 0)))
    outputs = report.outputs if everything else _notable(report.outputs)
    rows += [("output ", replace(output, name="" if output.name == "output" else output.name)) for output in outputs]
    lines = [verdict(report), *(["", *_table(rows)] if rows else [])]
    if len(faults) > _SHOWN and not everything:
        lines.append(f"… and {len(faults) - _SHOWN:,} more mismatched layers, which --all or `report.layers` lists")

    advice: dict[str, list[str]] = {}
    for finding in report.mismatches if everything else report.mismatches[:_SHOWN]:
        if finding.fix:
            advice.setdefault(finding.fix, []).append(finding.name or "the model")
    paragraphs = [f"{some(names)}: {fix}" for fix, names in advice.items()]
    reasons: dict[str, list[str]] = {}
    for finding in (*report.layers, *report.outputs):
        if finding.status == "unchecked":
            reasons.setdefault(finding.fix or "", []).append(finding.name or finding.source)
    paragraphs += [f"Unchecked: {some(dict.fromkeys(names))}: {reason}" for reason, names in reasons.items()]
    paragraphs += [*filter(None, [report.failure]), *(f"Warning: {warning}" for warning in report.warnings)]
    for paragraph in paragraphs:
        lines += [
            "",
            *textwrap.wrap(paragraph, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False),
        ]
    return "\n".join(map(printable, lines))


def _notable(outputs: list[Finding]) -> list[Finding]:
    return outputs if len(outputs) <= _SHOWN else sorted(outputs, key=lambda output: output.status == "ok")[:_SHOWN]


def _table(rows: list[tuple[str, Finding]]) -> list[str]:
    cells = [("torch", "status", "error", "floor", "cause", "TensorFlow")]
    for label, row in rows:
        cause = (row.cause or "") + (" (before it)" if row.cause and row.place == "input" and not label else "")
        cells.append((label + row.name, row.status, number(row.error), number(row.floor), cause, row.source))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
