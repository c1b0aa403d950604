"""Fold neighbouring lines that differ in one word, which the source and the model share."""

from __future__ import annotations

import re
from dataclasses import replace

from tf2torch.inference.writing.lines import WORDS, Line, Route
from tf2torch.inference.writing.probe import Probe

_FIELD_OR_WORD = re.compile(r"\{[^{}]*\}|(?<![A-Za-z0-9])([A-Za-z][A-Za-z0-9]*)")
_FIELD_OR_NAME = re.compile(r"\{[^{}]*\}|(?<![A-Za-z0-9_])([A-Za-z][A-Za-z0-9_]*)")
_FEWEST, _LONGEST_CHOICE = 3, 48
_FIELD = f"{{{WORDS[0]}}}"


def fold_words(lines: list[Line], route: Route, probe: Probe) -> list[Line]:
    if len(lines) < _FEWEST:
        return lines
    forms = [_forms(line) for line in lines]
    folded, at = [], 0
    while at < len(lines):
        line, taken = lines[at], 1
        for form in forms[at]:
            words: list[str] = []
            for further in range(at, len(lines)):
                if form not in forms[further] or len("|".join([*words, forms[further][form]])) > _LONGEST_CHOICE:
                    break
                words.append(forms[further][form])
            if len(words) >= _FEWEST:
                choice = form.paths[0].replace(_FIELD, f"{{{WORDS[0]}:{'|'.join(words)}}}")
                if _is_exact(choice, lines[at : at + len(words)], route, probe):
                    line, taken = replace(form, paths=(choice,)), len(words)
                    break
        folded.append(line)
        at += taken
    return folded


def _forms(line: Line) -> dict[Line, str]:
    """The line with each shared word taken out."""
    forms: dict[Line, str] = {}
    if len(line.paths) == len(line.keys) == 1:
        (path,), (key,) = line.paths, line.keys
        for finder in (_FIELD_OR_WORD, _FIELD_OR_NAME):
            in_key = {found[1]: found for found in finder.finditer(key) if found[1]}
            for found in finder.finditer(path):
                if found[1] in in_key:
                    forms[replace(line, paths=(_without(found),), keys=(_without(in_key[found[1]]),))] = found[1]
    return forms


def _without(word: re.Match[str]) -> str:
    return word.string[: word.start()] + _FIELD + word.string[word.end() :]


def _is_exact(choice: str, lines: list[Line], route: Route, probe: Probe) -> bool:
    if any("{{" in text or "}}" in text for line in lines for text in (*line.paths, *line.keys)):
        return False
    routes = {match.route for line in lines for match in probe.matches(line.paths[0], route)}
    return probe.affords(min(routes, default=route)) and routes == {m.route for m in probe.matches(choice, route)}
