"""Layers whose maths is not in the file. Each gets a class with its weights and settings, for the user to finish."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import CUSTOM, Unsupported, layer
from tf2torch.codegen.rendering.member_names import MODULE_ATTRIBUTES
from tf2torch.codegen.syntax import call, identifier, statements
from tf2torch.codegen.translation import Member, Problem
from tf2torch.codegen.values import Constant, Term, Value
from tf2torch.graph import Layer, Operand, TensorType
from tf2torch.importers.keras import CustomLayer
from tf2torch.importers.keras.values import map_leaves

_NOT_SETTINGS = re.compile(r"name|trainable|dtype|batch_\w*shape|module|(function|output_shape)(_type|_module)?")
_FOR_TRAINING = re.compile(r"\w*_(initializer|regularizer|constraint)")
_MAX_SETTING = 300  # characters
_TAKEN = ("Tensor", "Path", "Any", "Model", "None", "True", "False", "F", "NotImplementedError")


@layer(CUSTOM)
def custom(b: Builder, node: Layer) -> Sequence[Term]:
    if not isinstance(node, CustomLayer):  # a stock layer that holds a custom one
        try:
            return b.convert(replace(node, is_custom=False))
        except Unsupported:
            pass
    operands = [b.term(at) for at in range(len(node.inputs))]
    given = [x if isinstance(x, Value) and x.dtype == "string" else b.plain(x) for x in operands]
    keywords = {identifier(name, "argument"): value for name, value in node.kwargs.items() if name != "training"}
    args, keywords = map_leaves(
        lambda leaf: given[leaf.position] if isinstance(leaf, Operand) else leaf, [node.args or given, keywords]
    )
    if not all(map(_is_literal, [node.args, node.kwargs])):
        raise Unsupported("it is a custom layer, and its call has arguments that cannot be written down")
    if "mask" not in keywords and given and given[0].mask is not None:
        keywords["mask"] = given[0].mask
    names = ["x"] if len(args) == 1 else [f"x{at + 1}" for at in range(len(args))]
    called = call(stub(b, node, [*names, *(f"{name}=" for name in keywords)], "layer"), *args, **keywords)
    results = b.unpack(called, *[""] * len(node.types)) if len(node.types) > 1 else [called]
    return [b.result(result, like=TensorType("float32"), index=at) for at, result in enumerate(results)]


def stub(b: Builder, node: Layer, arguments: Sequence[str], what: str) -> Member:
    """An argument whose name ends in `=` is optional."""
    settings = {
        name: value
        for name, value in node.attrs.items()
        if not (_NOT_SETTINGS.fullmatch(name) or _FOR_TRAINING.fullmatch(name))
        and _is_literal(value)
        and len(repr(value)) <= _MAX_SETTING
    }
    parts: dict[str, Any] = {}
    for name, tensor in node.weights.items():
        own = identifier(name, "weight")
        while own in parts or own in ("self", "settings", "torch", "nn", "super", *MODULE_ATTRIBUTES):
            own += "_"
        parts[own] = Constant(tensor, is_weight=True), tuple(range(len(tensor.shape))), tensor.shape
    is_lambda = node.kind == "Lambda"
    name = _class_name(b, node.origin if is_lambda else node.kind, _definition(parts, arguments, bool(settings)))
    if (problem := Problem(node.origin, name, what)) not in b.translation.unfinished:
        b.translation.unfinished.append(problem)
    keywords: dict[str, Any] = {f"{own}_shape": part[2] for own, part in parts.items()}
    if settings:
        keywords["settings"] = settings
    outer, b.node = b.node, node
    try:
        fill = b.fill_from(**parts)
        fill.tensors = tuple(tensor for tensor in fill.tensors if tensor.dtype.name != "float64")
        return b.module(name, fill=fill, **keywords)
    finally:
        b.node = outer


def _is_literal(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_literal, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, bool | int | float | str | Operand)


def _definition(weights: dict[str, Any], arguments: Sequence[str], has_settings: bool) -> ast.ClassDef:
    """The names that go into the text are all checked identifiers."""
    parameters = [f"{name}_shape: tuple[int, ...]" for name in weights] + ["settings: dict"] * has_settings
    lines = ["class Stub(nn.Module):", '    """Unfinished. Its weights and inputs have TensorFlow\'s layouts."""']
    if parameters:
        lines += [f"    def __init__(self, {', '.join(parameters)}) -> None:", "        super().__init__()"]
        lines += ["        self.settings = settings"] * has_settings
    for name, (constant, _, _) in weights.items():
        zeros = f"torch.zeros({name}_shape{'' if constant.dtype == 'float32' else f', dtype=torch.{constant.dtype}'})"
        is_float = "float" in constant.dtype
        lines.append(f"        self.{name} = nn.Parameter({zeros}{'' if is_float else ', requires_grad=False'})")
    taken = [f"{name[:-1]}: Tensor | None = None" if name.endswith("=") else f"{name}: Tensor" for name in arguments]
    lines.append(f"    def forward(self, {', '.join(taken)}) -> Tensor:")
    lines.append("        raise NotImplementedError(f'Write {type(self).__name__}.forward in {__file__}.')")
    (definition,) = statements("\n".join(lines))
    assert isinstance(definition, ast.ClassDef)
    return definition


def _class_name(b: Builder, kind: str, definition: ast.ClassDef) -> str:
    own = kind.rpartition(">")[2]  # a registered class is stored as `package>Class`
    stem = own if re.fullmatch(r"[A-Z][A-Za-z0-9]*", own) else identifier(own, "layer").title().replace("_", "")
    stem += "Layer" * (stem in _TAKEN or stem == "Lambda")
    known = {other.name: other for other in b.translation.classes}
    for number in range(1, len(known) + 2):
        definition.name = stem if number == 1 else f"{stem}{number}"
        if definition.name not in known:
            b.translation.classes.append(definition)
            break
        if ast.dump(known[definition.name]) == ast.dump(definition):
            break
    return definition.name
