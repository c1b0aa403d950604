"""Parse a config into definitions: each layer once, with its translated settings and the calls that are made of it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tf2torch.checkpoint import Tensor
from tf2torch.graph import Layer, PartialShape
from tf2torch.importers.keras import keras1
from tf2torch.importers.keras.settings import ACTIVATION_SETTINGS, Version, activation_name, common_settings, translate
from tf2torch.importers.keras.values import Reference, as_list, decode, leaves, map_leaves, routes
from tf2torch.readers.keras.config import as_dict

_WRAPPED = ("layer", "backward_layer", "cell", "cells", "layers")
_TENSORFLOW_OPS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_CONSTANT = "_CONSTANT_VALUE"  # Keras 2 writes it in place of a layer's name


class CustomLayer(Layer):
    """A layer whose class is not Keras' own, whatever it is called. Its settings and weights are as stored."""


class Call(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]

    def references(self) -> list[Reference]:
        return [leaf for leaf in leaves([self.args, self.kwargs]) if isinstance(leaf, Reference)]


@dataclass(eq=False)
class Definition:
    name: str
    kind: str
    version: Version
    stored: dict[str, Any]  # its settings in the file
    settings: dict[str, Any] = field(default_factory=dict)  # a wrapped layer among them is a Definition
    is_custom_class: bool = False
    has_custom_activation: bool = False
    is_op: bool = False
    is_proven_stock: bool = False  # the file names its module
    input_shape: PartialShape | None = None  # where the file states one
    calls: list[Call] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    members: list[Definition] = field(default_factory=list)  # of a model
    inputs: Any = None  # a Functional model's references, nested as it takes and gives them
    outputs: Any = None

    @property
    def wrapped(self) -> list[Definition]:
        return [leaf for leaf in leaves(self.settings) if isinstance(leaf, Definition)]

    def walk(self) -> Iterator[Definition]:
        """Itself, and then all that it holds."""
        yield self
        for inner in (*self.members, *self.wrapped):
            yield from inner.walk()

    def mark_custom(self) -> None:
        settings = {key: value for key, value in decode(self.stored).items() if key != "name"}
        self.is_custom_class, self.settings = True, settings | common_settings(self.stored)


def define_model(config: dict[str, Any]) -> Definition | None:
    model = _define(config, version_of(config), trainable=True)
    return model if model.members else None


def version_of(config: dict[str, Any]) -> Version:
    stated = str(config.get("keras_version") or "")
    if found := re.match(r"(\d+)\.(\d*)", stated):
        return int(found[1]), int(found[2] or 0)
    if not stated and any(keras1.MARKS.intersection(route) for route, _ in routes(config)):
        return 1, 0
    return 2, 99  # TF.js follows Keras 2


def _define(entry: dict[str, Any], version: Version, trainable: bool) -> Definition:
    stored = entry.get("config")
    stored = {"layers": stored} if isinstance(stored, list) else as_dict(stored)  # an early Sequential is a list
    registered_in, _, kind = str(entry.get("class_name")).rpartition(">")
    package, *modules = str(entry.get("module") or "keras").split(".")
    is_keras = package in ("keras", "tf_keras") and not registered_in
    if "module" in entry and entry["module"] is None and entry.get("registered_name"):
        is_keras = False
    layer = Definition(str(entry.get("name") or stored.get("name") or kind), kind, version, stored)
    layer.is_proven_stock = is_keras and "module" in entry
    layer.input_shape = _input_shape(entry, stored)
    # Keras 3 asks each variable, so a layer can be unfrozen inside a frozen model. Keras 2 asks each holder.
    trainable = (trainable or version >= (3, 0)) and stored.get("trainable") is not False
    is_sequential = kind == "Sequential" and is_keras
    if isinstance(stored.get("layers"), list) and (is_sequential or "input_layers" in stored):
        _define_members(layer, trainable)
    elif is_keras and (kind in _TENSORFLOW_OPS or "ops" in modules or ("backend" in modules and version >= (3, 0))):
        layer.is_op, layer.settings = True, decode(stored)
        layer.settings.pop("name", None)
        if "image" in modules or "linalg" in modules:
            layer.kind = f"{modules[-1]}.{kind}"
    elif is_keras and (translated := translate(kind, decode(stored), version)):
        layer.kind, layer.settings = translated
        _define_wrapped(layer, trainable)
    else:
        layer.mark_custom()
    if not layer.is_op:
        layer.settings["trainable"] = trainable
    layer.calls = [_call(node, layer) for node in entry.get("inbound_nodes") or []]
    return layer


def _input_shape(entry: dict[str, Any], stored: dict[str, Any]) -> PartialShape | None:
    declared = decode(stored.get("batch_shape") or stored.get("batch_input_shape"))
    built = decode(stored.get("build_input_shape") or as_dict(entry.get("build_config")).get("input_shape"))
    if not declared and isinstance(built, list) and built and not isinstance(built[0], list | dict):
        declared = [None, *built[1:]]  # the size of the batch that it was built with binds nothing
    if isinstance(declared, list) and all(size is None or isinstance(size, int) for size in declared):
        return tuple(declared)
    return None


def _define_members(model: Definition, trainable: bool) -> None:
    stored, version = model.stored, model.version
    model.members = [_define(entry, version, trainable) for entry in stored["layers"]]
    if "input_layers" in stored:
        model.kind = "Functional"
        model.inputs, model.outputs = (_with_references(decode(stored[f"{side}put_layers"])) for side in ("in", "out"))
        if version >= (3, 0):  # it counts a nested Functional's calls from 1 here, and from 0 elsewhere
            nested = {member.name for member in model.members if member.kind == "Functional"}
            model.outputs = map_leaves(lambda r: replace(r, call=r.call - 1) if r.layer in nested else r, model.outputs)
    elif model.members and (branches := model.members[0].stored.get("layers")) and "mode" in model.members[0].stored:
        _join_branches(model, [_define(entry, version, trainable) for entry in branches])


def _join_branches(model: Definition, branches: list[Definition]) -> None:
    """Keras 1's Sequential may start with a Merge of whole models. This wires it as a Functional one."""
    chain, inputs = model.members, []
    chain[0].settings.pop("layers", None)
    for number, branch in enumerate(branches):
        first = branch.members[0]
        if branch.kind == "Functional" or first.input_shape is None:
            raise ValueError(f"the Merge layer {chain[0].name} has a branch that is not a plain Sequential")
        branch.name = f"branch_{number}"
        settings = common_settings(first.stored)
        inputs.append(Definition(f"{first.name}_input", "InputLayer", model.version, {}, settings))
        inputs[-1].input_shape = first.input_shape
        branch.calls = [Call([Reference(inputs[-1].name, 0, 0)], {})]
    previous: Any = [Reference(branch.name, 0, 0) for branch in branches]
    for layer in chain:
        layer.calls, previous = [Call([previous], {})], Reference(layer.name, 0, 0)
    model.kind, model.members, model.outputs = "Functional", [*inputs, *branches, *chain], previous
    model.inputs = [Reference(layer.name, 0, 0) for layer in inputs]


def _define_wrapped(layer: Definition, trainable: bool) -> None:
    settings, stored, version = layer.settings, layer.stored, layer.version
    for key in _WRAPPED:
        if isinstance(stored.get(key), dict):
            settings[key] = _define(stored[key], version, trainable)
        elif isinstance(stored.get(key), list) and key in settings and "mode" not in stored:
            settings[key] = [_define(entry, version, trainable) for entry in stored[key]]
    if layer.kind == "Bidirectional":
        if not settings["backward_layer"] and settings["layer"].kind != "Bidirectional":
            settings["backward_layer"] = backward = _define(stored["layer"], version, trainable)
            backward.settings["go_backwards"] = not backward.settings.get("go_backwards")
        for inner in layer.wrapped:  # Keras sets this on the copies that it runs
            if "zero_output_for_mask" in inner.settings and version >= (2, 3):
                inner.settings["zero_output_for_mask"] = inner.settings["return_sequences"]
    for key in ACTIVATION_SETTINGS:
        if key not in settings:
            continue
        if isinstance(settings[key], dict) and settings[key].get("class_name") not in ("function", "__lambda__"):
            settings[key] = _define(stored[key], version, trainable)
        else:
            settings[key], is_stock = activation_name(settings[key], version)
            layer.has_custom_activation |= not is_stock


def _call(node: Any, layer: Definition) -> Call:
    node = decode(node, keep_arrays=True)
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return Call(as_list(node["args"]), node["kwargs"])
    kwargs: dict[str, Any] = {}
    first = _with_references(node, kwargs)
    if isinstance(first, list) and len(first) == 1 and not layer.is_op:
        first = first[0]
    return Call([first], _with_references(kwargs))


def _with_references(value: Any, kwargs: dict[str, Any] | None = None) -> Any:
    """Keras 1 and 2 write a tensor as `[layer, call, output]`. In a first argument, the call's keywords follow."""
    if isinstance(value, dict):
        return {key: _with_references(item, kwargs) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if len(value) in (3, 4) and isinstance(value[0], str) and isinstance(value[1], int):
        if kwargs is not None and len(value) == 4:
            kwargs.update(value[3] or {})
        return value[2] if value[0] == _CONSTANT else Reference(*value[:3])
    return [_with_references(item, kwargs) for item in value]
