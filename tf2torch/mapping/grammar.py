"""What a mapping file may say: read it into a Document, or describe it as a JSON Schema."""

from __future__ import annotations

from math import prod
from typing import Any

from tf2torch.common import specs
from tf2torch.common.dtypes import DTYPES
from tf2torch.common.specs import (
    BOOLEAN,
    COUNT,
    NUMBER,
    TEXT,
    DictOf,
    Either,
    Later,
    ListOf,
    Malformed,
    Record,
    Schema,
    Value,
)
from tf2torch.mapping.computed_grammar import COMPUTATION, read_computation
from tf2torch.mapping.document import VERSION, Document, Layout, Rule, Split
from tf2torch.mapping.interface_grammar import INTERFACE, read_interface
from tf2torch.mapping.ops import DTYPE, OPS, Step
from tf2torch.mapping.patterns import Pattern
from tf2torch.mapping.problems import malformed
from tf2torch.mapping.templates import Template
from tf2torch.plan import build
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES
from tf2torch.recipes.layer import OTHER_LAYER, TEMPLATE

_OP = Record({name: op.argument for name, op in OPS.items()}, help={name: op.help for name, op in OPS.items()})
_OPS = ListOf(Later({"$ref": "#/$defs/op"}))
_PATTERNS = ListOf(specs.text(Pattern), or_one=True)
_RULES = ListOf(Later({"$ref": "#/$defs/rule"}))
_NUMBERS = Either(NUMBER, ListOf(NUMBER))
_CONSTANT = Record({"value": _NUMBERS, "shape": ListOf(COUNT), "dtype": DTYPE}, required=["value"])
_RULE = Record(
    {
        "from": _PATTERNS,
        "to": ListOf(specs.text(Template), or_one=True),
        "layer": specs.choice("layer recipe", sorted(RECIPES)),
        "as": ListOf(TEXT, or_one=True),
        "with": Later({"type": "object"}),
        "block": TEXT,
        "constant": Either(NUMBER, ListOf(NUMBER), _CONSTANT),
        "ops": Either(_OPS, DictOf(_OPS)),
        "omit": ListOf(TEXT, or_one=True),
        "rename": DictOf(TEXT),
        "optional": BOOLEAN,
        "override": BOOLEAN,
    },
    help={
        "from": "A path in the source, or a list of paths to join. {name} captures within one segment.",
        "to": "A torch key or module name, or a list of them to split into.",
        "layer": "The recipe that converts all of a layer's tensors.",
        "as": "Makes one layer of the tensors in `from`, by giving each its name there, as in [kernel, bias].",
        "with": "The recipe's options.",
        "block": "Apply the rules of this block, with paths relative to `from` and `to`.",
        "constant": "Write this value, in place of a tensor from the source.",
        "ops": "Ops to apply in order. With `layer`, they can be given per tensor: {weight: [...]}.",
        "omit": "Tensors of the layer not to write.",
        "rename": "Other names for the layer's tensors or submodules, as in {q_proj: self.query}.",
        "optional": "The rule may match nothing.",
        "override": "Replace what another rule writes to the same keys.",
    },
)
_LAYOUT = Record(
    {"name": TEXT, "when": _PATTERNS, "rules": _RULES, "ignore": _PATTERNS, "target": TEXT},
    required=["name", "when"],
    help={"when": "Paths that must all exist. The first layout that fits is used."},
)
_KIND = specs.choice("split", ["column", "row", "whole"])
_HEADS = specs.Scalar(
    "a number of heads, or its name in the model's config",
    lambda given: given if given.isidentifier() else specs.SIZE.convert(given),
    {"type": ["integer", "string"], "minimum": 1},
)
_SPLIT = Either(
    _KIND,
    Record(
        {"split": _KIND, "axis": specs.INTEGER, "heads": ListOf(_HEADS, or_one=True), "parts": specs.SIZE},
        help={
            "split": "column cuts a layer's outputs and its bias; row cuts its inputs and leaves the bias whole.",
            "axis": "The axis to cut, in torch's layout. By default 0 for column and 1 for row.",
            "heads": "Cut between heads. A list gives the heads of each fused section, such as q, k and v.",
            "parts": "The axis holds this many equal sections, and each rank gets a share of each.",
        },
    ),
)
_FILE = Record(
    {
        "version": Later({"const": VERSION}),
        "description": TEXT,
        "target": TEXT,
        "verification": specs.choice("verification", ["failed", "pending", "skipped"]),
        "include": ListOf(TEXT, or_one=True),
        "ignore": _PATTERNS,
        "undecided": ListOf(TEXT, or_one=True),
        "keep": ListOf(TEXT, or_one=True),
        "computed": DictOf(Later(COMPUTATION.schema())),
        "tables": DictOf(DictOf(TEXT)),
        "numberings": DictOf(specs.text(Pattern)),
        "blocks": DictOf(_RULES),
        "rules": _RULES,
        "layouts": ListOf(Later(_LAYOUT.schema())),
        "interface": INTERFACE,
        "tensor_parallel": DictOf(Later(_SPLIT.schema())),
    },
    required=["version"],
    help={
        "description": "One line on what the mapping is for.",
        "target": "The torch model that loads the result, and the settings that must match.",
        "verification": "Marks an inferred mapping that has not passed, so that `migrate` verifies it or warns.",
        "include": "Mappings to build on: files next to this one, or shipped ones.",
        "ignore": "Weights left behind on purpose. * matches within a segment and ** across.",
        "undecided": "Torch modules or tensors that still need a rule. Nothing is migrated until each has one.",
        "keep": "Torch keys, such as masks and fixed tables, that take the model's own values. * matches anything.",
        "computed": "Weights that TensorFlow computes at run time, by their paths. Rules see the result.",
        "tables": "Lookup tables for captures, used as {table[name]}.",
        "numberings": "Tables made from the source: what a pattern captures, numbered from 0 in natural order.",
        "blocks": "Reusable lists of rules. A block may use itself.",
        "layouts": "Alternative rules for different layouts of the source.",
        "interface": "How the torch model's inputs and outputs are meant to differ from TensorFlow's, for `verify`.",
        "tensor_parallel": "How --tensor-parallel cuts torch modules or keys. * matches anything; the rest stay whole.",
    },
)


def options_of(recipe: str) -> Record:
    options = dict(RECIPES[recipe].options)
    for name, spec in options.items():
        if spec is TEMPLATE or spec is OTHER_LAYER:
            options[name] = specs.text(Template if spec is TEMPLATE else Pattern)
    return Record(options)


def json_schema() -> Schema:
    options = [
        {
            "if": {"properties": {"layer": {"const": name}}, "required": ["layer"]},
            "then": {"properties": {"with": options_of(name).schema()}},
        }
        for name in sorted(RECIPES)
    ]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"tf2torch mapping, version {VERSION}",
        **_FILE.schema(),
        "$defs": {
            "rule": {**_RULE.schema(), "allOf": options},
            "op": {**_OP.schema(), "minProperties": 1, "maxProperties": 1},
        },
    }


class Reader:
    """Reads one file. A part that is written wrongly becomes a problem, and the rest is still read."""

    def __init__(self, name: str) -> None:
        self.document = Document(name)
        self.includes: list[tuple[str, str]] = []  # (where, name)

    def read(self, tree: Value) -> None:
        pairs, document = tree.content, self.document
        if not isinstance(pairs, dict):
            raise Malformed((tree.line, f"a mapping starts with `version: {VERSION}` and has a list of `rules`."))
        if "version" not in pairs:
            self.note(Malformed((tree.line, f"the version is missing. Add the line `version: {VERSION}`.")))
        elif pairs["version"].content not in (str(VERSION), f"{VERSION}.0"):
            fix = f"this tf2torch reads mapping version {VERSION}. Upgrade it, or write `version: {VERSION}`."
            raise Malformed((pairs["version"].line, fix))

        fields: dict[str, Any] = {}
        for key, value in pairs.items():
            try:
                fields |= Record(_FILE.fields).read(Value(tree.line, {key: value}), document.name)
            except Malformed as error:
                self.note(error)
        self.includes = [(self._where(pairs["include"]), name) for name in fields.get("include", [])]
        document.description = fields.get("description", "").strip()
        document.target = fields.get("target", "").strip()
        document.verification = fields.get("verification", "")
        document.ignore = fields.get("ignore", [])
        document.undecided = fields.get("undecided", [])
        document.keep = fields.get("keep", [])
        document.interface = read_interface(fields.get("interface", {}), document.name, self.note)
        document.tables = fields.get("tables", {})
        document.numberings = fields.get("numberings", {})
        document.blocks = {name: self._rules(rules) for name, rules in fields.get("blocks", {}).items()}
        document.rules = self._rules(fields.get("rules", []))
        for path, value in fields.get("computed", {}).items():
            try:
                document.computed[path] = read_computation(path, value)
            except Malformed as error:
                self.note(error)
        for glob, value in fields.get("tensor_parallel", {}).items():
            try:
                document.splits.append(_split(glob, value, self._where(value)))
            except Malformed as error:
                self.note(error)
        for value in fields.get("layouts", []):
            try:
                given = _LAYOUT.read(value, "layouts")
            except Malformed as error:
                self.note(error)
                continue
            rules, ignore = self._rules(given.get("rules", [])), given.get("ignore", [])
            target = given.get("target", "").strip()
            document.layouts.append(Layout(given["name"], self._where(value), given["when"], rules, ignore, target))

    def note(self, error: Malformed) -> None:
        name = self.document.name
        self.document.problems += [malformed(f"{name}:{line}", message) for line, message in error.mistakes]

    def _where(self, value: Value) -> str:
        return f"{self.document.name}:{value.line}"

    def _rules(self, values: list[Value]) -> list[Rule]:
        rules = []
        for value in values:
            try:
                rules.append(self._rule(value))
            except Malformed as error:
                self.note(error)
        return rules

    def _rule(self, value: Value) -> Rule:
        given = _RULE.read(value, "rule")
        if mistake := _contradiction(given):
            raise Malformed((value.line, mistake))
        ops, layer = given.get("ops", []), given.get("layer", "")
        return Rule(
            where=self._where(value),
            sources=given.get("from") or ([Pattern(".")] if "block" in given else []),
            targets=given.get("to") or [Template(".")],
            layer=layer,
            weight_names=given.get("as", []),
            options=options_of(layer).read(given["with"], "with") if "with" in given else {},
            block=given.get("block", ""),
            constant=_constant(given["constant"], value.line) if "constant" in given else None,
            steps=read_steps(ops) if isinstance(ops, list) else {key: read_steps(ops[key]) for key in ops},
            omit=given.get("omit", []),
            rename=given.get("rename", {}),
            optional=given.get("optional", False),
            override=given.get("override", False),
        )


def _contradiction(given: dict[str, Any]) -> str | None:
    kinds = [key for key in ("layer", "block", "constant") if key in given]
    if len(kinds) > 1:
        return f"a rule takes `{kinds[0]}` or `{kinds[1]}`, not both."
    if "block" in given:
        if "ops" in given:
            return "`ops` cannot go with `block`. Put them on the block's own rules."
        if max(len(given.get(side, [])) for side in ("from", "to")) > 1:
            return "a rule with `block` takes one `from` and one `to`."
    elif not given.get("to"):
        return "the rule needs a `to`."
    elif not given.get("from") and "constant" not in given:
        return "the rule needs a `from`, or a `constant`."
    if "layer" not in given:
        if isinstance(given.get("ops"), dict):
            return "`ops` takes a list, such as `ops: [{flip: 0}]`."
        return next((f"`{key}` needs a `layer`." for key in ("as", "with", "omit", "rename") if key in given), None)
    if "as" in given and not len(given["from"]) == len(given["as"]) == len(set(given["as"])):
        return "`as` needs a name of its own for each path in `from`."
    return None


def _split(glob: str, value: Value, where: str) -> Split:
    given = _SPLIT.read(value, glob)
    given = given if isinstance(given, dict) else {"split": given}
    if "split" not in given and "axis" not in given:
        raise Malformed((value.line, f"`{glob}` needs `split: column`, `split: row` or an `axis`."))
    if "heads" in given and "parts" in given:
        raise Malformed((value.line, "a split takes `heads` or `parts`, not both. List the heads of each part."))
    if given.get("split") == "whole" and len(given) > 1:
        raise Malformed((value.line, "`whole` cuts nothing, so it takes no other key."))
    heads = tuple(given.get("heads", ()))
    return Split(where, glob, given.get("split", ""), given.get("axis"), heads, given.get("parts", 0))


def read_steps(values: list[Value]) -> list[Step]:
    steps = []
    for value in values:
        given = _OP.read(value, "ops")
        if len(given) != 1:
            raise Malformed((value.line, "each item of `ops` is one op, so that their order is clear."))
        steps += [Step(name, argument) for name, argument in given.items()]
    return steps


def _constant(given: Any, line: int) -> Expr:
    given = given if isinstance(given, dict) else {"value": given}
    listed = isinstance(given["value"], list)
    values = given["value"] if listed else [given["value"]]
    shape = tuple(given.get("shape", [len(values)] if listed else []))
    if listed and len(values) != prod(shape):
        raise Malformed((line, f"the constant has {len(values)} values, which do not fill shape {shape}."))
    default = DTYPES["int64" if all(isinstance(value, int) for value in values) else "float32"]
    try:
        return build.constant(values, shape, given.get("dtype", default))
    except build.ShapeError as error:
        raise Malformed((line, f"the constant: {error}")) from None
