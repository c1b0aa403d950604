"""Numbers, shapes and names as people read them."""

import re
from collections.abc import Iterable, Sequence

_COMPARED_NAMES, _COMPARED_LENGTH = 50, 120
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape what a terminal would act on: names come from files that we did not write."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """Sorts `layer_2` before `layer_10`."""
    return [
        (text, len(digits.lstrip("0")), digits.lstrip("0")) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)
    ]


def some(names: Iterable[str], limit: int = 4) -> str:
    """`a, b, c and 12 more`."""
    listed = list(names)
    if len(listed) <= limit:
        return ", ".join(listed)
    return f"{', '.join(listed[: limit - 1])} and {len(listed) - limit + 1:,} more"


def number_ranges(numbers: Iterable[int]) -> str:
    """`0…3,7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}…{high}" for low, high in runs)


def nearest(wanted: str, choices: Iterable[str], limit: int = 3) -> list[str]:
    """A full comparison is slow, so it is kept for the ends of the names that have the most letters in common."""
    from difflib import SequenceMatcher, get_close_matches

    endings = {choice[-_COMPARED_LENGTH:]: choice for choice in choices}
    matcher = SequenceMatcher(b=wanted[-_COMPARED_LENGTH:])

    def letters_in_common(ending: str) -> float:
        matcher.set_seq1(ending)
        return matcher.quick_ratio()

    likely = sorted(endings, key=letters_in_common, reverse=True)[:_COMPARED_NAMES]
    return [endings[ending] for ending in get_close_matches(wanted[-_COMPARED_LENGTH:], likely, n=limit, cutoff=0.5)]


def did_you_mean(wanted: str, choices: Sequence[str]) -> str:
    close = nearest(wanted, choices, 1)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {some(choices, 24)}."


def group_paths(paths: Sequence[str], separator: str, limit: int = 12) -> list[str]:
    """Describe any number of paths in at most `limit` lines, by their shared prefixes."""
    if len(paths) <= limit:
        return sorted(paths, key=natural_key)

    def subdivide(group: list[list[str]]) -> list[list[list[str]]]:
        depth = shared_depth(group)
        parts: dict[str | None, list[list[str]]] = {}
        for path in group:
            parts.setdefault(path[depth] if depth < len(path) else None, []).append(path)
        return list(parts.values())

    groups = subdivide([path.split(separator) for path in sorted(paths, key=natural_key)])
    grown = True
    while grown:
        grown = False
        for at in sorted(range(len(groups)), key=lambda at: -len(groups[at])):
            parts = subdivide(groups[at])
            if len(parts) > 1 and len(groups) + len(parts) - 1 <= limit:
                groups[at : at + 1], grown = parts, True
                break

    def line(group: list[list[str]]) -> str:
        if len(group) == 1:
            return separator.join(group[0])
        depth = shared_depth(group)
        names = dict.fromkeys(path[depth] for path in group if depth < len(path))
        return f"{separator.join([*group[0][:depth], '…'])}  ({len(group):,}: {some(names)})"

    if len(groups) <= limit:
        return [line(group) for group in groups]
    rest = sum(len(group) for group in groups[limit - 1 :])
    return [*(line(group) for group in groups[: limit - 1]), f"and {rest:,} more"]


def shared_depth(paths: list[list[str]]) -> int:
    first, last = min(paths), max(paths)
    return next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
