"""The report as one web page that loads nothing. Every name is escaped, and none is put into the script."""

from __future__ import annotations

import base64
import hashlib
import math
from html import escape
from importlib.resources import files

from tf2torch.common.text import printable, some
from tf2torch.verification.report import Finding, Report
from tf2torch.verification.report.charts import difference_map, error_chart
from tf2torch.verification.report.text import number, verdict

_MAX_CARDS = 40


def as_page(report: Report) -> str:
    style, script = ((files(__package__) / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    faults = [finding for finding in report.mismatches if finding.cause]
    following = some(finding.name for finding in report.mismatches if not finding.cause)
    remarks = [*filter(None, [report.failure, following and f"Wrong as a result: {following}."]), *report.warnings]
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
{"".join(f'<p class="warning">{_text(remark)}</p>' for remark in remarks)}
<h2>Error by depth</h2>
<p class="quiet">Each layer alone, on TensorFlow's input. The line is what rounding alone gives.</p>
{error_chart(report.layers)}
<h2>Layers</h2>
<p><input id="words" type="search" placeholder="Filter by name, kind or cause" aria-label="Filter">
<select id="status" aria-label="Status"><option value="">any status</option>
<option>mismatch</option><option>unchecked</option><option>ok</option></select>
<span id="shown" class="quiet"></span></p>
<table><thead><tr><th>#<th>torch<th>kind<th>status<th>error<th>floor<th>cause<th>TensorFlow</thead>
<tbody>{"".join(rows)}</tbody></table>
<script>{script}</script></body></html>
"""


def as_frame(report: Report) -> str:
    """For a notebook, whose own page must not get our styles or ids."""
    page = escape(as_page(report))
    return f'<iframe sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0" srcdoc="{page}"></iframe>'


def _text(value: str | None) -> str:
    return escape(printable(value or ""))


def _card(finding: Finding) -> str:
    cause = _text(finding.cause) + ", before this layer" * (finding.place == "input")
    error = (
        "no finite error" if finding.error is None or math.isinf(finding.error) else f"error {number(finding.error)}"
    )
    return (
        f'<section class="card"><div><h2>{_text(finding.name)}: {cause}</h2><p>{_text(finding.fix)}</p>'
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
