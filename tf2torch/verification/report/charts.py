"""The page's pictures, as inline SVG."""

import math
from html import escape

from tf2torch.common.text import printable
from tf2torch.verification.report import Finding
from tf2torch.verification.report.text import number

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
