"""The report as one web page that loads nothing. Every name is escaped, and none is put into the script."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterable
from html import escape
from importlib.resources import files
from typing import TYPE_CHECKING

from tf2torch.common.text import printable, some
from tf2torch.verification.report import Finding, Report
from tf2torch.verification.report.text import PROPOSAL, coverage_summary, grouped, heading, number, remarks, verdict

if TYPE_CHECKING:
    from tf2torch.frontends.trace import Choice

_MAX_CARDS = 40
_PROBE_CLASSES = {"warning": "unchecked"}


def as_page(report: Report) -> str:
    style, script = ((files(__package__) / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    faults = grouped([finding for finding in report.mismatches if finding.cause])
    following = some(finding.name for finding in report.mismatches if not finding.cause)
    notes = [*([f"Wrong as a result: {following}."] if following else []), *remarks(report)]
    more = f"<p>{len(faults) - _MAX_CARDS:,} more are in the table.</p>" if len(faults) > _MAX_CARDS else ""
    rows = [_row(f"layer-{at}", str(at + 1), layer) for at, layer in enumerate(report.layers)]
    rows += [_row(f"output-{at}", "output", output) for at, output in enumerate(report.outputs)]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>{"Passed" if report.ok else "Failed"}: {_text(report.model)}</title><style>{style}</style></head>
<body>
<h1 class="{"ok" if report.ok else "mismatch"}">{_text(verdict(report))}</h1>
<p class="quiet">{_text(report.model)} against {_text(report.source)}</p>
{"".join(map(_card, faults[:_MAX_CARDS]))}{more}
{"".join(f'<p class="warning">{_text(remark)}</p>' for remark in notes)}
{_interface(report)}{_probes(report)}{_coverage(report)}
<h2>Error by depth</h2>
<p class="quiet">Each layer alone, on TensorFlow's input. The line is what rounding alone gives.</p>
{error_chart(report.layers)}
<h2>Layers</h2>
<p><input id="words" type="search" placeholder="Filter by name, kind or cause" aria-label="Filter">
<select id="status" aria-label="Status"><option value="">any status</option>
<option>mismatch</option><option>unchecked</option><option>ok</option></select>
<span id="shown" class="quiet"></span></p>
<table id="layers"><thead><tr><th>#<th>torch<th>kind<th>status<th>error<th>floor<th>cause<th>TensorFlow</thead>
<tbody>{"".join(rows)}</tbody></table>
<script>{script}</script></body></html>
"""


def as_frame(report: Report) -> str:
    """For a notebook, whose own page must not get our styles or ids."""
    page = escape(as_page(report))
    return f'<iframe sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0" srcdoc="{page}"></iframe>'


def _text(value: str | None) -> str:
    return escape(printable(value or ""))


def _code(lines: Iterable[str]) -> str:
    return "<pre>" + "\n".join(map(_text, lines)) + "</pre>"


def _interface(report: Report) -> str:
    if not report.interface:
        return ""
    caption = "The call that was judged. Names stand for TensorFlow's values."
    section = f'<h2>Interface</h2><p class="quiet">{caption}</p>{_code(report.interface)}'
    if report.proposed_interface:
        section += f"<p>{PROPOSAL}</p>{_code(report.proposed_interface.splitlines())}"
    return section


def _probes(report: Report) -> str:
    if not report.probes:
        return ""
    rows = "".join(
        f'<tr><td>{_text(probe.description)}<td class="{_PROBE_CLASSES.get(probe.status, probe.status)}">{probe.status}'
        f"<td>{number(probe.error)}<td>{_text(probe.detail)}</tr>\n"
        for probe in report.probes
    )
    return (
        '<h2>Probes</h2><p class="quiet">The untouched model against TensorFlow, from input to output.</p>'
        f"<table><thead><tr><th>probe<th>status<th>error<th></thead><tbody>{rows}</tbody></table>"
    )


def _coverage(report: Report) -> str:
    if not report.coverage:
        return ""
    missed = [choice for choice in report.coverage if not choice.is_covered]
    covered = [choice for choice in report.coverage if choice.is_covered]
    section = f"<h2>Coverage</h2><p>{coverage_summary(report)}</p>{_choices(missed) if missed else ''}"
    if covered:
        section += f"<details><summary>{len(covered):,} covered</summary>{_choices(covered)}</details>"
    return section


def _choices(choices: list[Choice]) -> str:
    rows = "".join(
        f'<tr><td>{_text(choice.op)}<td>{_text(choice.description)}<td class="ok">{_text(some(choice.taken, 8))}'
        f'<td class="unchecked">{_text(some(choice.missed, 8))}</tr>\n'
        for choice in choices
    )
    return f"<table><thead><tr><th>op<th>choice<th>tried<th>not tried</thead><tbody>{rows}</tbody></table>"


def _card(group: list[Finding]) -> str:
    finding = group[0]
    cause = _text(finding.cause) + (", before this layer" if finding.place == "input" else "")
    error = (
        "no finite error" if finding.error is None or math.isinf(finding.error) else f"error {number(finding.error)}"
    )
    return (
        f'<section class="card"><div><h2>{_text(heading(group))}: {cause}</h2><p>{_text(finding.fix)}</p>'
        f'<p class="quiet">{error}, floor {number(finding.floor)} · {_text(finding.source)}</p></div>'
        f"{difference_map(finding)}</section>"
    )


def _row(anchor: str, place: str, row: Finding) -> str:
    cause = row.cause or (row.fix if row.status == "unchecked" else "")
    return (
        f'<tr id="{anchor}" data-status="{row.status}"><td>{place}<td>{_text(row.name)}<td>{_text(row.kind)}'
        f'<td class="{row.status}">{row.status}<td>{number(row.error)}<td>{number(row.floor)}'
        f'<td title="{_text(row.fix)}">{_text(cause)}<td>{_text(row.source)}</tr>\n'
    )


_WIDTH, _HEIGHT, _LEFT, _MARGIN = 960, 280, 48, 16
_LOWEST, _HIGHEST = -9, 1  # powers of ten; errors beyond them sit on the edge


def error_chart(layers: list[Finding]) -> str:
    def x(at: int) -> float:
        return _LEFT + (at + 0.5) * (_WIDTH - _LEFT - _MARGIN) / len(layers)

    def y(error: float) -> float:
        power = min(max(math.log10(error) if error else _LOWEST, _LOWEST), _HIGHEST)
        return _MARGIN + (_HIGHEST - power) * (_HEIGHT - 3 * _MARGIN) / (_HIGHEST - _LOWEST)

    parts = [
        f'<path class="grid" d="M{_LEFT} {y(10.0**power):.1f}H{_WIDTH - _MARGIN}"/>'
        f'<text x="{_LEFT - 6}" y="{y(10.0**power) + 4:.1f}" text-anchor="end">1e{power}</text>'
        for power in range(_LOWEST + 1, _HIGHEST, 2)
    ]
    floors = " ".join(f"{x(at):.1f},{y(layer.floor):.1f}" for at, layer in enumerate(layers) if layer.floor)
    parts.append(f'<polyline class="floor" points="{floors}"/>')
    for at, layer in sorted(enumerate(layers), key=lambda item: item[1].status == "mismatch"):
        label = escape(printable(f"{layer.name}: {layer.status}, error {number(layer.error)}"))
        radius = 5 if layer.status == "mismatch" else 3 if len(layers) < 100 else 2
        parts.append(
            f'<circle class="{layer.status}" data-row="layer-{at}" cx="{x(at):.1f}" cy="{y(layer.error or 0):.1f}" '
            f'r="{radius}"><title>{label}</title></circle>'
        )
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle">layers, in execution order</text>')
    opening = f'<svg class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by depth">'
    return f"{opening}{''.join(parts)}</svg>"


def difference_map(finding: Finding) -> str:
    """Dark where the two differ most. A padding fault lights up an edge, or shifts the whole."""
    rows = finding.difference
    peak = max((cell for row in rows or [] for cell in row), default=0)
    if not rows or not peak:
        return ""
    shades: dict[int, list[str]] = {}
    for top, row in enumerate(rows):
        for left, cell in enumerate(row):
            shades.setdefault(math.ceil(16 * cell / peak - 0.01), []).append(f"M{left} {top}h1v1h-1z")
    cells = "".join(
        f'<path opacity="{shade / 16:.2f}" d="{"".join(path)}"/>' for shade, path in shades.items() if shade
    )
    return (
        f'<figure><svg class="map" viewBox="0 0 {len(rows[0])} {len(rows)}" preserveAspectRatio="none" role="img" '
        f'aria-label="Difference map">{cells}</svg><figcaption>{finding.axes[0]} ↓, {finding.axes[1]} →<br>'
        f"strongest: {number(peak)} of a typical value</figcaption></figure>"
    )
