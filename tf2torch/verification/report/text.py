"""The report in a terminal: the verdict, then only what needs attention."""

from __future__ import annotations

import math
import re
import textwrap
from collections import Counter
from dataclasses import replace

from tf2torch.common.text import count, printable, some
from tf2torch.verification.report import Finding, Report

_SHOWN = 12
_MISSED_SHOWN = 4
_WIDTH = 110
_PROOF = re.compile(r" \(error \S+ → \S+\)")
PROPOSAL = (
    "The two models differ only in what they take or return. If that is meant, put these lines in the mapping. "
    "With them the port passes."
)


def verdict(report: Report) -> str:
    tally = Counter(layer.status for layer in report.layers)
    counts = f"{tally['ok']:,} ok, {tally['mismatch']:,} mismatched, {tally['unchecked']:,} unchecked"
    line = f"{count(len(report.layers), 'layer')}: {counts}"
    if unchecked := sum(output.status == "unchecked" for output in report.outputs):
        line += f"; {count(unchecked, 'output')} unchecked"
    if report.ok:
        condition = f", provided that {' and '.join(report.conditions)}" if report.conditions else ""
        return f"PASSED{condition}. {line}."
    if report.agrees:
        return f"FAILED under --strict: {', '.join(report.gaps)}. {line}."
    if report.mismatches:
        first = report.mismatches[0]
        place = first.name if any(first is layer for layer in report.layers) else _output_label(first)
        return f"FAILED at {place or 'the model'}. {line}."
    failed = [probe.description for probe in report.probes if probe.status == "mismatch"]
    if failed and report.probes[0].status == "ok":
        return f"FAILED on {failed[0]}. {line}."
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

    paragraphs = [f"{heading(group)}: {group[0].fix}" for group in grouped(report.mismatches) if group[0].fix]
    if len(paragraphs) > _SHOWN and not everything:
        paragraphs[_SHOWN:] = [f"… and {count(len(paragraphs) - _SHOWN, 'more finding')}."]
    for paragraph in (*paragraphs, *remarks(report)):
        lines += ["", *_wrapped(paragraph)]
    if report.proposed_interface:
        lines += ["", *_wrapped(PROPOSAL), "", *report.proposed_interface.splitlines()]
    if report.interface:
        lines += ["", f"Interface: {report.interface[0]}", *(f"{'':11}{line}" for line in report.interface[1:])]
    if report.probes:
        lines += _wrapped(f"Probes: {probe_summary(report)}")
    # Where every probe fails, the findings above say more than a line for each.
    failed = [probe for probe in report.probes if probe.status == "mismatch"]
    if not any(probe.status == "ok" for probe in report.probes):
        failed = []
    for probe in report.probes if everything else failed[:_MISSED_SHOWN]:
        lines += _wrapped(f"  {probe.description}: {probe.detail or f'error {number(probe.error)}'}")
    if report.coverage:
        lines += _wrapped(f"Coverage: {coverage_summary(report)}")
    missed = missed_choices(report)
    for line in missed if everything else missed[:_MISSED_SHOWN]:
        lines += _wrapped(f"  {line}")
    if len(missed) > _MISSED_SHOWN and not everything:
        lines.append(f"  … and {len(missed) - _MISSED_SHOWN:,} more, which --all lists")
    return "\n".join(map(printable, lines))


def _wrapped(paragraph: str) -> list[str]:
    indent = "    " if paragraph.startswith(" ") else "  "
    return textwrap.wrap(paragraph, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def grouped(findings: list[Finding]) -> list[list[Finding]]:
    """Findings are equal if they differ only in the errors that prove their fix."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.cause, finding.probe, _PROOF.sub("", finding.fix or "")), []).append(finding)
    return list(groups.values())


def heading(group: list[Finding]) -> str:
    names = some(finding.name or "the model" for finding in group)
    return f"{names}, on {group[0].probe}" if group[0].probe else names


def remarks(report: Report) -> list[str]:
    """What was not checked, what did not run, and the warnings, each once."""
    reasons: dict[str, list[str]] = {}
    for finding in (*report.layers, *report.outputs):
        if finding.status == "unchecked":
            reasons.setdefault(finding.fix or "", []).append(finding.name or finding.source)
    for probe in report.probes:
        if probe.status == "unchecked" and probe.detail:
            reasons.setdefault(probe.detail, []).append(probe.description)
    found = [f"Unchecked: {some(dict.fromkeys(names))}: {reason}" for reason, names in reasons.items()]
    if report.failure:
        found.append(report.failure)
    if not report.ok and report.agrees:
        found += [f"Condition: {condition}. Declare it under `interface:`." for condition in report.conditions]
    if report.agrees:
        for probe in (probe for probe in report.probes if probe.status == "warning"):
            found.append(f"Warning: On {probe.description}, {probe.detail}. Use the port only without such inputs.")
    return list(dict.fromkeys([*found, *(f"Warning: {warning}" for warning in report.warnings)]))


def probe_summary(report: Report) -> str:
    agreeing = [probe.description for probe in report.probes if probe.status == "ok"]
    summary = f"{len(agreeing):,} of {len(report.probes):,} agree"
    return f"{summary}: {'; '.join(agreeing)}." if agreeing else f"{summary}."


def coverage_summary(report: Report) -> str:
    covered = sum(choice.is_covered for choice in report.coverage)
    return f"{covered:,} of {count(len(report.coverage), 'choice')} tried on every side."


def missed_choices(report: Report) -> list[str]:
    ops: dict[str, list[str]] = {}
    for choice in report.coverage:
        if not choice.is_covered:
            ops.setdefault(f"{choice.description}; not tried: {some(choice.missed)}", []).append(choice.op)
    return [f"{some(names, 3)}: {missed}" for missed, names in ops.items()]


def _notable(outputs: list[Finding]) -> list[Finding]:
    return outputs if len(outputs) <= _SHOWN else sorted(outputs, key=lambda output: output.status == "ok")[:_SHOWN]


def _table(rows: list[tuple[str, Finding]]) -> list[str]:
    cells = [("torch", "status", "error", "floor", "cause", "TensorFlow")]
    for label, row in rows:
        cause = (row.cause or "") + (" (before it)" if row.cause and row.place == "input" and not label else "")
        cells.append((label + row.name, row.status, number(row.error), number(row.floor), cause, row.source))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
