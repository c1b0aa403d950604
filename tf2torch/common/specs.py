"""Describe what a piece of YAML may hold. One description both reads the file and gives its JSON Schema.

A validation library would take as long to import as a small migration takes to run, and would not
know line numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tf2torch.common.text import did_you_mean

Schema = dict[str, Any]


class Malformed(Exception):
    """One or more (line, message) mistakes in how the file is written."""

    def __init__(self, *mistakes: tuple[int, str]) -> None:
        self.mistakes = mistakes


@dataclass(slots=True)
class Value:
    line: int
    content: str | list[Value] | dict[str, Value] | None
    size: int = 1  # with aliases expanded
    depth: int = 0


class Spec:
    holds: type = str

    def read(self, value: Value, name: str) -> Any:
        raise NotImplementedError

    def schema(self) -> Schema:
        raise NotImplementedError


def _wrong(value: Value, name: str, expected: str) -> Malformed:
    content = value.content
    found = {list: "a list", dict: "`key: value` pairs", type(None): "nothing"}.get(type(content))
    return Malformed((value.line, f"`{name}` takes {expected}, but holds {found or repr(content)}."))


def _read_each(items: Iterable[Any], read: Callable[[Any], Any]) -> list[Any]:
    """Read every item, so that one mistake does not hide the next."""
    results: list[Any] = []
    mistakes: list[tuple[int, str]] = []
    for item in items:
        try:
            results.append(read(item))
        except Malformed as error:
            mistakes += error.mistakes
    if mistakes:
        raise Malformed(*mistakes)
    return results


@dataclass
class Scalar(Spec):
    expected: str
    convert: Callable[[str], Any]
    json: Schema

    def read(self, value: Value, name: str) -> Any:
        content = value.content
        if isinstance(content, dict) and [item.content for item in content.values()] == [None]:
            content = "{" + next(iter(content)) + "}"  # an unquoted {i}
        if not isinstance(content, str):
            raise _wrong(value, name, self.expected)
        try:
            return self.convert(content)
        except Invalid as error:
            raise Malformed((value.line, str(error))) from None
        except (ValueError, KeyError):
            raise _wrong(value, name, self.expected) from None

    def schema(self) -> Schema:
        return self.json


class Invalid(ValueError):
    """Raised by a conversion that can say more than that the value is wrong."""


def _number(text: str) -> float:
    number = _integer(text) if text.lstrip("+-").isdigit() else float(text)
    if not math.isfinite(number):
        raise ValueError
    return number


def _integer(text: str, minimum: int = -(2**63)) -> int:
    if not minimum <= int(text) < 2**63:
        raise ValueError
    return int(text)


def text(convert: Callable[[str], Any] = str) -> Scalar:
    # An editor sees `0` or `no` as a number or a boolean.
    return Scalar("text", convert, {"type": ["string", "number", "boolean"]})


def choice(what: str, options: Collection[str]) -> Scalar:
    def convert(given: str) -> str:
        if given not in options:
            hint = did_you_mean(given, list(options))
            if len(options) <= 4:  # the nearest spelling can mean the opposite: `whole` for `colwise`
                hint = f"Choose from: {', '.join(options)}."
            raise Invalid(f"unknown {what} `{given}`. {hint}")
        return given

    return Scalar(f"the name of a {what}", convert, {"enum": list(options)})


_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
TEXT = text()
INTEGER = Scalar("a whole number", _integer, {"type": "integer"})
COUNT = Scalar("a whole number from 0 up", lambda given: _integer(given, 0), {"type": "integer", "minimum": 0})
SIZE = Scalar("a whole number from 1 up", lambda given: _integer(given, 1), {"type": "integer", "minimum": 1})
NUMBER = Scalar("a number", _number, {"type": "number"})
BOOLEAN = Scalar("true or false", lambda given: _BOOLEANS[given.lower()], {"type": "boolean"})


@dataclass
class ListOf(Spec):
    item: Spec
    or_one: bool = False  # a lone item may stand without brackets
    holds = list

    def read(self, value: Value, name: str) -> list[Any]:
        if isinstance(value.content, list):
            items = value.content
        elif value.content is None or self.or_one:
            items = [] if value.content is None else [value]
        else:
            raise _wrong(value, name, "a list")
        return _read_each(items, lambda item: self.item.read(item, name))

    def schema(self) -> Schema:
        listed = {"type": ["array", "null"], "items": self.item.schema()}
        return {"anyOf": [self.item.schema(), listed]} if self.or_one else listed


@dataclass
class DictOf(Spec):
    item: Spec
    holds = dict

    def read(self, value: Value, name: str) -> dict[str, Any]:
        pairs = {} if value.content is None else value.content
        if not isinstance(pairs, dict):
            raise _wrong(value, name, "`key: value` pairs")
        items = _read_each(pairs, lambda key: self.item.read(pairs[key], key))
        return dict(zip(pairs, items, strict=True))

    def schema(self) -> Schema:
        return {"type": ["object", "null"], "additionalProperties": self.item.schema()}


@dataclass
class Record(Spec):
    fields: Mapping[str, Spec]
    required: Collection[str] = ()
    help: Mapping[str, str] = field(default_factory=dict)
    holds = dict

    def read(self, value: Value, name: str) -> dict[str, Any]:
        pairs = value.content
        if not isinstance(pairs, dict):
            raise _wrong(value, name, f"`key: value` pairs ({', '.join(self.fields)})")

        def read_field(key: str) -> Any:
            if key not in self.fields:
                hint = did_you_mean(key, list(self.fields)) if self.fields else "It takes none."
                if ":" in key:
                    hint = "Put a space after the colon."
                raise Malformed((pairs[key].line, f"unknown key `{key}` in `{name}`. {hint}"))
            if key not in pairs:
                raise Malformed((value.line, f"`{name}` needs the key `{key}`."))
            return self.fields[key].read(pairs[key], key)

        keys = list(dict.fromkeys([*pairs, *self.required]))
        return dict(zip(keys, _read_each(keys, read_field), strict=True))

    def schema(self) -> Schema:
        properties = {
            key: {**spec.schema(), **({"description": self.help[key]} if key in self.help else {})}
            for key, spec in self.fields.items()
        }
        schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
        return {**schema, "required": list(self.required)} if self.required else schema


class Either(Spec):
    """A short form and a long one, told apart by whether the YAML holds text, a list or pairs."""

    def __init__(self, *forms: Spec) -> None:
        self.forms = forms

    def read(self, value: Value, name: str) -> Any:
        fitting = (form for form in self.forms if isinstance(value.content, form.holds))
        return next(fitting, self.forms[0]).read(value, name)

    def schema(self) -> Schema:
        return {"anyOf": [form.schema() for form in self.forms]}


@dataclass
class Later(Spec):
    """Kept as YAML, for a reader that depends on other keys."""

    json: Schema

    def read(self, value: Value, name: str) -> Value:
        return value

    def schema(self) -> Schema:
        return self.json
