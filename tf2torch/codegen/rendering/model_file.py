"""The text of model.py."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from tf2torch.codegen.rendering.formatting import LINE_LENGTH, docstring, formatted
from tf2torch.codegen.rendering.forward import RESERVED, forward_statements
from tf2torch.codegen.rendering.member_names import Naming
from tf2torch.codegen.rendering.parameters import ClassPlan, Constructors
from tf2torch.codegen.rendering.tree import BlockClass, Body, Tree
from tf2torch.codegen.rendering.vendoring import LAYERS_MODULE
from tf2torch.codegen.syntax import Code, code, identifier, names_in, rewrite, source
from tf2torch.codegen.translation import Member, Translation, hint_of
from tf2torch.codegen.values import Value, held_as

WEIGHTS_FILE = "model.safetensors"
IMPORTED_NAMES = ("Tensor", "Path", "F", "WEIGHTS", "NotImplementedError", "Strings")
_LOAD = '''
def load(path: str | Path = WEIGHTS) -> {name}:
    """The model with its trained weights, in evaluation mode."""
    model = {name}()
    model.load_state_dict(load_file(path))
    return model.eval()
'''
_LOAD_WITHOUT_WEIGHTS = '''
def load() -> {name}:
    """The model, in evaluation mode. It has no weights."""
    return {name}().eval()
'''


class ModelFile:
    def __init__(self, translation: Translation, tree: Tree, naming: Naming, class_name: str, source_name: str) -> None:
        self._translation, self._tree, self._naming = translation, tree, naming
        self._class_name, self._source_name = class_name, source_name
        self.arguments = argument_names(list(translation.inputs))
        self.vendored: set[str] = set()  # filled by `text`
        self._names_used: set[str] = set()

    def text(self) -> str:
        constructors = Constructors(self._tree, self._naming.classes)
        classes = [self._source(definition) for definition in self._translation.classes]
        classes += [self._block_class(cls, plan) for cls, plan in constructors.plans.items()]
        classes.append(self._model_class(constructors.of_root))
        has_weights = any(member.rules for member in self._naming.keys)
        load = (_LOAD if has_weights else _LOAD_WITHOUT_WEIGHTS).format(name=self._class_name)
        header = docstring([f"A PyTorch port of {self._source_name}."])
        return formatted("\n\n".join([header, self._imports(has_weights), *classes, load]))

    def _imports(self, has_weights: bool) -> str:
        used = self._names_used
        lines = {
            "import math": "math" in used,
            "from pathlib import Path": has_weights,
            "": True,
            "import numpy as np": "np" in used,
            "import torch": "torch" in used,
            "import torch.nn.functional as F": "F" in used,
            "from safetensors.torch import load_file": has_weights,
            "from torch import Tensor, nn": True,
            f"\nfrom {LAYERS_MODULE} import {', '.join(sorted(self.vendored, key=_import_order))}": bool(self.vendored),
            f'\nWEIGHTS = Path(__file__).with_name("{WEIGHTS_FILE}")': has_weights,
        }
        return "\n".join(line for line, is_needed in lines.items() if is_needed)

    def _block_class(self, cls: BlockClass, plan: ClassPlan) -> str:
        body = cls.instances[0].body
        parameters = [
            f"{name}: {_annotation(values)}" + (f" = {plan.defaults[name]!r}" if name in plan.defaults else "")
            for name, values in plan.parameters.items()
        ]
        plain = iter("xyz")
        arguments = list(argument_names([hint_of(name) or next(plain) for name in body.inputs], in_order=True).values())
        methods = [self._init(body, parameters, plan.constructors), self._forward(body, arguments, "Tensor")]
        return _class(plan.name, methods)

    def _model_class(self, constructors: list[Code]) -> str:
        root, outputs = self._tree.root, self._translation.outputs
        returned = "Tensor" if len(outputs) == 1 else "dict[str, Tensor]"
        inputs = {self.arguments[name]: value for name, value in self._translation.inputs.items()}
        methods = [
            docstring(_shapes(inputs, outputs)),
            self._init(root, [], constructors),
            self._forward(root, list(self.arguments.values()), returned),
            self._reset_state(),
        ]
        return _class(self._class_name, methods)

    def _init(self, body: Body, parameters: list[str], constructors: Sequence[Code]) -> str:
        members = zip(self._tree.members_of(body), constructors, strict=True)
        lines = [line for member, constructor in members for line in self._attribute(member, constructor)]
        return _method("__init__", parameters, "None", ["super().__init__()", *lines]) if lines else ""

    def _attribute(self, member: Member, constructor: Code) -> Iterator[str]:
        name, made, is_frozen = self._naming.attributes[member], self._source(constructor), member.frozen == ("",)
        if member.kind == "module":
            yield f"self.{name} = {made}{'.requires_grad_(False)' if is_frozen else ''}"
            yield from (f"self.{name}.{key}.requires_grad_(False)" for key in member.frozen if key)
        elif member.kind == "parameter":
            yield f"self.{name} = nn.Parameter({made}{', requires_grad=False' if is_frozen else ''})"
        else:
            yield f"self.register_buffer({name!r}, {made}{', persistent=False' if member.kind == 'state' else ''})"

    def _forward(self, body: Body, arguments: list[str], returned: str) -> str:
        statements = forward_statements(self._tree, self._naming, body, arguments)
        is_block = body is not self._tree.root
        taken = [f"{name}: {'int' if is_block and name.startswith('size') else 'Tensor'}" for name in arguments]
        for at, value in enumerate(() if is_block else self._translation.inputs.values()):
            if value.dtype == "string":
                taken[at] = f"{arguments[at]}: {self._source(code('tf2torch.nn.Strings'))}"
        return _method("forward", taken, returned, list(map(self._source, statements)))

    def _reset_state(self) -> str:
        lines = []
        for member in self._tree.members_of(self._tree.root):
            if member.kind == "state":
                name, initial = f"self.{self._naming.attributes[member]}", self._source(member.constructor)
                lines.append(f"{name} = {initial}" + ("" if initial == "None" else f".to({name})"))
        return _method("reset_state", [], "None", ['"""Forget the earlier calls."""', *lines]) if lines else ""

    def _source(self, tree: ast.AST) -> str:
        """Also takes note of what the code needs imported."""

        def vendor(node: ast.AST) -> ast.AST | None:
            if not isinstance(node, ast.Attribute) or source(node.value) != "tf2torch.nn":
                return None
            self.vendored.add(node.attr)
            return ast.Name(node.attr, ast.Load())

        tree = rewrite(tree, vendor)
        self._names_used.update(names_in(tree))
        return source(tree)


def argument_names(names: Sequence[str], in_order: bool = False) -> dict[str, str]:
    """Distinct identifiers, by the names or, since those may repeat, by their positions."""
    chosen: dict[str, str] = {}
    for position, name in enumerate(names):
        stem = identifier(name.removeprefix("serving_default_").removesuffix(":0"), "input")
        if stem in RESERVED and len(names) == 1:
            stem = "x"
        choices = (stem if number == 1 else f"{stem}_{number}" for number in range(1, len(names) + 3))
        free = next(choice for choice in choices if choice not in RESERVED and choice not in chosen.values())
        chosen[str(position) if in_order else name] = free
    return chosen


def _import_order(name: str) -> tuple[bool, bool, str]:
    """As isort has it: capitals, then classes, then functions."""
    return not name.isupper(), name[0].islower(), name.lower()


def _class(name: str, methods: list[str]) -> str:
    return f"class {name}(nn.Module):\n" + textwrap.indent("\n\n".join(filter(None, methods)), "    ")


def _method(name: str, parameters: list[str], returned: str, lines: list[str]) -> str:
    header = f"def {name}({', '.join(['self', *parameters])}) -> {returned}:\n"
    return header + textwrap.indent("\n".join(lines), "    ")


def _annotation(values: Sequence[Code]) -> str:
    return " | ".join(sorted({_type_of(value) for value in values}))


def _type_of(value: Code) -> str:
    if isinstance(value, ast.UnaryOp):
        return _type_of(value.operand)
    if isinstance(value, ast.Tuple | ast.List):
        items = _annotation(value.elts) or "int"
        return f"tuple[{items}, ...]" if isinstance(value, ast.Tuple) else f"list[{items}]"
    if isinstance(value, ast.Constant):
        return "None" if value.value is None else type(value.value).__name__
    return "object"


def _shapes(inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[str]:
    given, returned = ([f"{name[:60]} {_shape(value)}" for name, value in side.items()] for side in (inputs, outputs))
    line = f"{', '.join(given)} -> {', '.join(returned)}."
    if len(line) <= LINE_LENGTH - 10:
        return [line]
    return ["Takes:", *(f"    {one}" for one in given), "", "Returns:", *(f"    {one}" for one in returned)]


def _shape(value: Value) -> str:
    if value.torch_shape is None:
        return "(...)"
    sizes = [("?" if axis else "N") if size is None else str(size) for axis, size in enumerate(value.torch_shape)]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})" + (
        "" if held_as(value.dtype) == "float32" else f" {held_as(value.dtype)}"
    )
