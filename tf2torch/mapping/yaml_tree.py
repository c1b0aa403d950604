"""YAML as a tree of text with line numbers.

Scalars are left as text, for the grammar to interpret: `010`, `on` and `no` are fine names for layers.
Tags are never acted on, so a file cannot name code.
"""

from __future__ import annotations

import codecs
import re
from typing import Any

import yaml

from tf2torch.common.specs import Malformed, Value

MAX_DEPTH = 64
MAX_ALIASED_VALUES = 1_000_000
_TOO_DEEP = f"the file nests more than the limit of {MAX_DEPTH} levels."


def decode(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Malformed((line, "this line is not UTF-8 text. Save the file as UTF-8.")) from None


def parse(text: str) -> tuple[Value, list[tuple[int, str]]]:
    """The tree, and the duplicate keys found in it."""
    builder = _Builder()
    try:
        builder.events = yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        starts = (event for event in builder.events if isinstance(event, yaml.NodeEvent))
        documents = [value for event in starts if (value := builder.build(event, 0)).content is not None]
    except yaml.MarkedYAMLError as error:
        raise Malformed(_explain(error, re.split(r"\r\n|\r|\n", text))) from None
    except yaml.YAMLError:
        control = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", text)
        line = text.count("\n", 0, control.start()) + 1 if control else 1
        raise Malformed((line, "this is not a text file: it holds control characters.")) from None
    if len(documents) > 1:
        raise Malformed((documents[1].line, "a second YAML document starts here. Remove the `---`."))
    return documents[0] if documents else Value(1, None), builder.duplicates


class _Builder:
    def __init__(self) -> None:
        self.events: Any = None
        self.duplicates: list[tuple[int, str]] = []
        self._anchors: dict[str, Value] = {}
        self._aliased = 0

    def build(self, event: Any, depth: int) -> Value:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            value = self._alias(str(event.anchor), line)
        elif event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|seq|map)", event.tag):
            raise Malformed((line, f"a mapping is plain data, so the tag {event.tag} is not allowed."))
        elif isinstance(event, yaml.ScalarEvent):
            value = Value(line, event.value if event.value or event.style else None)
        else:
            items = []
            while depth < MAX_DEPTH and not isinstance(inner := next(self.events), yaml.CollectionEndEvent):
                items.append(self.build(inner, depth + 1))
            content = items if isinstance(event, yaml.SequenceStartEvent) else self._pairs(items)
            deepest = max((item.depth for item in items), default=0)
            value = Value(line, content, 1 + sum(item.size for item in items), 1 + deepest)
        if depth + value.depth > MAX_DEPTH:
            raise Malformed((line, _TOO_DEEP))
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = value
        return value

    def _alias(self, anchor: str, line: int) -> Value:
        if anchor not in self._anchors:
            raise Malformed((line, f'YAML reads *{anchor} as an alias. If it is a path, quote it: "*{anchor}".'))
        self._aliased += self._anchors[anchor].size
        if self._aliased > MAX_ALIASED_VALUES:
            raise Malformed((line, f"YAML aliases expand to more than {MAX_ALIASED_VALUES:,} values."))
        return self._anchors[anchor]

    def _pairs(self, items: list[Value]) -> dict[str, Value]:
        pairs: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        lines: dict[str, int] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key.content, str):
                raise Malformed((key.line, 'a key must be text. Quote paths that hold braces: "{i}".'))
            if key.content in lines:
                first = lines[key.content]
                self.duplicates.append(
                    (key.line, f"duplicate key `{key.content}`, also on line {first}. Keep one of the two.")
                )
            elif key.content == "<<":
                for part in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(part.content, dict):
                        raise Malformed((key.line, "`<<` merges only `key: value` pairs."))
                    merged = part.content | merged
            else:
                pairs[key.content] = value
            lines.setdefault(key.content, key.line)
        return merged | pairs


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    mark = error.problem_mark or error.context_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    if "nesting depth" in str(error.problem):  # the scanner reads ahead, and can meet its own limit first
        return number + 1, _TOO_DEEP
    column = mark.column if mark else 0
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'|\s#.*", "", lines[number][max(column - 500, 0) : column + 500])
    if found := re.search(r"[^\s,\[{]*\{[^{}\s,]*\}[^\s,\]]*", unquoted):
        path = found[0][:-1] if found[0].count("}") > found[0].count("{") else found[0]
        fix = f'YAML treats braces specially, so quote the path: "{path}".'
    elif re.search(r"[\s\[,]\*", unquoted):
        fix = 'YAML treats a leading * specially, so quote the path: "**/bias".'
    elif any("\xa0" in line for line in lines[: number + 1]):
        fix = "The file holds non-breaking spaces, as text pasted from a web page does. Retype them as spaces."
    elif lines[number].lstrip().startswith("```"):
        fix = "Remove the Markdown fence."
    elif "\t" in lines[number]:
        fix = "Indent with spaces, not tabs."
    elif error.context_mark and error.context_mark.line != number:
        fix = f"Check the indentation, brackets and quotes from line {error.context_mark.line + 1} on."
    else:
        fix = "Check its indentation, brackets and quotes."
    return number + 1, f"this is not valid YAML ({error.problem}). {fix}"
