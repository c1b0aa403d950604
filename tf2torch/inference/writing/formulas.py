"""Find the arithmetic that turns the numbers in source names into those in torch keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence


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
