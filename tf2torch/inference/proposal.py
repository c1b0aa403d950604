"""What an inference found, as flat rules, before it is written down as a mapping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from tf2torch.common.specs import Value
from tf2torch.mapping.document import VERSION, Document
from tf2torch.mapping.grammar import Reader, options_of, read_steps
from tf2torch.mapping.ops import Step
from tf2torch.mapping.patterns import escape_path
from tf2torch.mapping.templates import Template, escape_key

NAME = "inferred mapping"
PATH_OPTION = "fold_bias"  # the one option of a recipe that is a path

Names = str | list[str]  # one path or key, or several to join or to split into
Ops = list[dict[str, Any]]  # each holds one op's name and its argument

# A rule with the keys of a mapping file. Its paths and keys are literal: they hold no captures and no escapes.
# Only `writing` adds those, with `block` and `optional`. Some of the keys are keywords, so this cannot be a class.
FlatRule = TypedDict(
    "FlatRule",
    {
        "from": Names,
        "to": Names,
        "layer": str,
        "as": Names,
        "with": dict[str, Any],
        "omit": Names,
        "rename": dict[str, str],
        "ops": Ops | dict[str, Ops],
        "constant": float | dict[str, Any],
        "block": str,
        "optional": bool,
    },
    total=False,
)


@dataclass
class Question:
    """A target that is left without a rule."""

    target: str
    reason: str
    candidates: list[FlatRule] = field(default_factory=list)  # the likeliest first


@dataclass
class Proposal:
    rules: list[FlatRule] = field(default_factory=list)  # in execution order, where that is known
    questions: list[Question] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)  # paths that provably play no part
    notes: list[str] = field(default_factory=list)  # how it was made, and how the two models differ
    keep: list[str] = field(default_factory=list)  # buffers that the torch model makes for itself
    models_differ: bool = False  # one model has layers that the other lacks, and the notes list them
    suspects_fault: bool = False  # at some open choice, no candidate gave TensorFlow's values


def one_or_list(names: list[str]) -> Names:
    return names[0] if len(names) == 1 else names


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def layer_rule(
    sources: list[str],
    modules: list[str],
    recipe: str,
    options: dict[str, Any] | None = None,
    omit: list[str] | None = None,
    rename: dict[str, str] | None = None,
    ops: Ops | dict[str, Ops] | None = None,
) -> FlatRule:
    """A rule that uses a recipe, without the keys that would be empty."""
    source, target = (one_or_list([name or "." for name in names]) for names in (sources, modules))
    rule: FlatRule = {"from": source, "to": target, "layer": recipe}
    if options:
        rule["with"] = options
    if omit:
        rule["omit"] = one_or_list(omit)
    if rename:
        rule["rename"] = rename
    if ops:
        rule["ops"] = ops
    return rule


def tensor_rule(sources: list[str], keys: list[str], ops: Ops) -> FlatRule:
    rule: FlatRule = {"from": one_or_list(sources), "to": one_or_list(keys)}
    if ops:
        rule["ops"] = ops
    return rule


def escaped(rule: FlatRule) -> FlatRule:
    """The rule as a file must spell it. Both "" and "." are the root."""
    spelled = rule.copy()
    spelled["to"] = _each(escape_key, rule["to"])
    if "from" in rule:
        spelled["from"] = _each(escape_path, rule["from"])
    if PATH_OPTION in rule.get("with", {}):
        spelled["with"] = {**rule["with"], PATH_OPTION: _each(escape_path, rule["with"][PATH_OPTION])}
    return spelled


def _each(escape: Callable[[str], str], names: Names) -> Names:
    return one_or_list([escape(name) or "." for name in listed(names)])


def flat_document(rules: Iterable[FlatRule], ignore: Iterable[str] = ()) -> Document:
    """Problems are placed by the rule's number, from 1. `ignore` holds paths of tensors."""
    numbered = [_value(escaped(rule), number) for number, rule in enumerate(rules, 1)]
    fields = {"version": _value(VERSION), "ignore": _value([escape_path(path) for path in ignore])}
    reader = Reader(NAME)
    reader.read(Value(1, {**fields, "rules": Value(1, numbered)}))
    return reader.document


def recipe_arguments(recipe: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the recipe is called with when a rule has these options under `with`. None of them may be a path."""
    given = options_of(recipe).read(_value(options), "with")
    return {name: value.render({}, {}) if isinstance(value, Template) else value for name, value in given.items()}


def steps_of(ops: Ops) -> list[Step]:
    return read_steps([_value(op) for op in ops])


def _value(content: object, line: int = 1) -> Value:
    """The YAML tree that a file with this content would give."""
    if isinstance(content, Mapping):
        return Value(line, {str(key): _value(item, line) for key, item in content.items()})
    if isinstance(content, list | tuple):
        return Value(line, [_value(item, line) for item in content])
    return Value(line, None if content is None else str(content))
