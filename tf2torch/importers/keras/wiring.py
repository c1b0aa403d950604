"""Lay out a model's calls as one flat graph."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tf2torch.common.dtypes import DTYPES
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable
from tf2torch.graph import Graph, Layer, Node, Operand, PartialShape, TensorType, index_of
from tf2torch.graph.core import post_order
from tf2torch.importers.keras import ops
from tf2torch.importers.keras.defaults import AUGMENTATIONS, look_up
from tf2torch.importers.keras.definitions import Call, CustomLayer, Definition
from tf2torch.importers.keras.op_shapes import OpTypes
from tf2torch.importers.keras.shapes import UNKNOWN, output_types, wrapped_input
from tf2torch.importers.keras.values import Constant, Reference, Route, as_list, flatten, leaves, map_leaves, routes

_RECURRENT = "SimpleRNN|GRU|LSTM|RNN|ConvLSTM[123]D|Bidirectional"
# The parameters of each class's `call`.
_PARAMETERS = {
    _RECURRENT: ("sequences", "initial_state", "mask", "training"),
    "MultiHeadAttention|GroupQueryAttention": ("query", "value", "key", "query_mask", "value_mask", "key_mask"),
    ".*Cell|StackedRNNCells": ("inputs", "states", "training"),
    "(Additive)?Attention|Softmax|GlobalAveragePooling1D": ("inputs", "mask", "training"),
    "ReversibleEmbedding": ("inputs", "reverse"),
    ".*": ("inputs", "training", "mask"),
}
_HEEDS_TRAINING = re.compile(
    rf".*(Dropout|Attention|Cell).*|GaussianNoise|(Batch|Spectral)Normalization|TimeDistributed|RandomCrop|Pipeline"
    rf"|{_RECURRENT}|{AUGMENTATIONS}"
)
_MAX_OUTPUTS = 10_000


@dataclass(frozen=True)
class _Wire:
    """A tensor of the graph, among the arguments of a call."""

    tensor: str


InputShapes = Mapping[str, PartialShape | None]


def build_graph(model: Definition, input_shapes: InputShapes) -> Graph:
    return _Builder({}).build(model, input_shapes)


class _Builder:
    def __init__(self, origins: dict[object, str]) -> None:
        self._graph = Graph()
        self._origins = origins
        self._op_types = OpTypes(self._graph)

    def build(self, model: Definition, input_shapes: InputShapes, given: TensorType | None = None) -> Graph:
        def add_input(name: str, declared: TensorType) -> _Wire:
            dtype, shape = given if given and given.shape is not None else declared
            if not name or name in self._graph.inputs:
                name = f"input_{len(self._graph.inputs)}"
            return _Wire(
                self._graph.add_input(name, DTYPES.get(dtype) or DTYPES["float32"], input_shapes.get(name, shape))
            )

        if model.kind == "Sequential":
            first = next(inner for inner in model.walk() if not inner.members)
            shape = first.input_shape if first.input_shape is not None else model.input_shape
            name = first.name if first.kind == "InputLayer" else f"{model.members[0].name}_input"
            fed: Any = add_input(name, TensorType(first.settings.get("dtype", ""), shape))
        else:
            members, wires = {member.name: member for member in model.members}, {}
            for route, reference in routes(model.inputs):
                layer = members[reference.layer]
                name = route[-1] if route and isinstance(route[-1], str) else layer.name
                wires[reference] = add_input(name, TensorType(layer.settings["dtype"], layer.input_shape))
            fed = map_leaves(wires.get, model.inputs)
        results = list(routes(self._run_model(model, fed, "", None)))
        names = _output_names(model, [route for route, _ in results])
        self._graph.outputs = {name: wire.tensor for name, (_, wire) in zip(names, results, strict=True)}
        return self._graph

    def _run_model(self, model: Definition, fed: Any, scope: str, training: bool | None) -> Any:
        if model.kind == "Functional":
            return self._run_functional(model, fed, scope, training)
        for layer in model.members:
            if layer.kind != "InputLayer":
                if isinstance(fed, _Wire):
                    self._state(fed, TensorType("", layer.input_shape))
                fed = self._apply(layer, Call([fed], {}), scope, training)
                if isinstance(fed, list) and len(fed) == 1:
                    fed = fed[0]
        return fed

    def _run_functional(self, model: Definition, fed: Any, scope: str, training: bool | None) -> Any:
        members = {member.name: member for member in model.members}
        numbers = _call_numbers(model)
        results = {f"0 {reference.layer}": [wire] for reference, wire in _pair_inputs(model, fed)}
        calls = {f"{at} {layer.name}": (layer, c) for layer in model.members for at, c in enumerate(layer.calls)}

        def key_of(reference: Reference) -> str:
            return f"{numbers[reference.layer][reference.call]} {reference.layer}"

        def needs(key: str) -> list[str]:
            return [key_of(reference) for reference in calls[key][1].references()]

        def resolve(value: Any) -> Any:
            if not isinstance(value, Reference):
                return value
            if key_of(value) not in results:
                raise _malformed(f"its layer {value.layer} is used before it has an input")
            outputs = results[key_of(value)]
            if value.output >= len(outputs) and not members[value.layer].members:
                outputs = self._more_outputs(outputs[0], value.output + 1)
            self._state(outputs[value.output], value.stated or UNKNOWN)
            return outputs[value.output]

        seen = set(results)
        for root in calls:
            for key in post_order(root, needs, seen):
                layer, call = calls[key]
                call = Call(map_leaves(resolve, call.args), map_leaves(resolve, call.kwargs))
                results[key] = flatten(self._apply(layer, call, scope, training))
        return map_leaves(resolve, model.outputs)

    def _more_outputs(self, first: _Wire, number: int) -> list[_Wire]:
        """Only its users show how many outputs a custom layer has."""
        node = self._graph.producer(first.tensor)
        if number > _MAX_OUTPUTS:
            raise _malformed(f"it gives the layer {node.origin} {number} outputs")
        node.types += [UNKNOWN] * (number - len(node.types))
        return [_Wire(tensor) for tensor in node.outputs]

    def _state(self, wire: _Wire, stated: TensorType) -> None:
        """Take the file's word for what could not be worked out."""
        types, index = self._graph.producer(wire.tensor).types, index_of(wire.tensor)
        dtype, shape = types[index]
        types[index] = TensorType(dtype or stated.dtype, stated.shape if shape is None else shape)

    def _apply(self, layer: Definition, call: Call, scope: str, training: bool | None) -> Any:
        name = f"{scope}/{layer.name}" if scope else layer.name
        if layer.kind == "TensorFlowOpLayer" and layer.is_op:
            node: Node = ops.raw_op(self._graph, name, layer.settings, [w.tensor for w in leaves(call.args)])
            node.types = self._op_types.of_raw_op(node)
        elif layer.is_op:
            kind, call = ops.name_op(layer, call)
            node = self._add_call(Layer(name, kind, origin=self._origin(layer, name), scope=scope), call)
            node.types = self._op_types.of_op(node)
        else:
            call = _normalize(layer, call, training)
            if layer.members:
                fed = self._with_masks(call.args[0], call.kwargs.get("mask"), name)
                return self._run_model(layer, fed, name, call.kwargs.get("training"))
            node = self._add_layer(layer, call, name, scope)
        return [_Wire(tensor) for tensor in node.outputs]

    def _with_masks(self, fed: Any, masks: Any, scope: str) -> Any:
        by_input = dict(zip(flatten(fed), flatten(masks), strict=False))

        def attach(wire: Any) -> Any:
            if by_input.get(wire) is None:
                return wire
            node = Layer(f"{scope}/masked", "Identity", types=[self._graph.type_of(wire.tensor)], scope=scope)
            return _Wire(self._add_call(node, Call([wire], {"mask": by_input[wire]})).outputs[0])

        return map_leaves(attach, fed)

    def _add_layer(self, layer: Definition, call: Call, name: str, scope: str) -> Layer:
        first = next((leaf for leaf in leaves(call.args) if isinstance(leaf, _Wire)), None)
        node = self._describe(layer, name, scope, self._graph.type_of(first.tensor) if first else UNKNOWN)
        self._add_call(node, call)
        inputs = [self._graph.type_of(tensor) for tensor in node.inputs]
        node.types = output_types(node, inputs)
        in_order = [Operand(position) for position in range(len(inputs))]
        if not node.kwargs and (node.args == in_order or (node.args == [in_order] and not layer.is_custom_class)):
            node.args = []
        return node

    def _describe(self, layer: Definition, name: str, scope: str, given: TensorType) -> Layer:
        """The layer with its settings and weights, not yet wired."""

        def wrapped(value: Any) -> Any:
            if not isinstance(value, Definition):
                return value
            return self._describe(value, f"{name}/{value.name}", name, wrapped_input(layer.kind, given))

        attrs = map_leaves(wrapped, layer.settings)
        if layer.members:
            attrs["graph"] = _Builder(self._origins).build(layer, {}, given)
        is_custom = any(inner.is_custom_class or inner.has_custom_activation for inner in layer.walk())
        kind, origin = "Functional" if layer.members else layer.kind, self._origin(layer, name)
        make = CustomLayer if layer.is_custom_class else Layer
        node = make(name, kind, attrs=attrs, origin=origin, weights=layer.weights, scope=scope, is_custom=is_custom)
        node.version = layer.version
        return node

    def _origin(self, layer: Definition, full_name: str) -> str:
        """Nested models each define the layers that they share, and only the weights show that they are one."""
        identity = (layer.kind, frozenset(layer.weights.values())) if layer.weights else layer
        if identity not in self._origins:
            origin = full_name if layer.name in self._origins else layer.name
            while origin in self._origins:
                origin += "_"
            self._origins[identity] = self._origins[origin] = origin
        return self._origins[identity]

    def _add_call(self, node: Layer, call: Call) -> Layer:
        def operand(value: Any) -> Any:
            if isinstance(value, Constant):
                value = _Wire(ops.add_constant(self._graph, f"{node.name}/constant", value))
            if not isinstance(value, _Wire):
                return value
            node.inputs.append(value.tensor)
            return Operand(len(node.inputs) - 1)

        node.args, node.kwargs = map_leaves(operand, call.args), map_leaves(operand, call.kwargs)
        return self._graph.add(node)


def _normalize(layer: Definition, call: Call, training: bool | None) -> Call:
    """One positional argument, and no keywords that say nothing."""
    args, kwargs = call.args, dict(call.kwargs)
    if not layer.is_custom_class:
        first, *others = look_up(_PARAMETERS, layer.kind)
        kwargs = dict(zip(others, args[1:], strict=False)) | kwargs
        args = args[:1] or [kwargs.pop(first if first in kwargs else next(iter(kwargs)))]
        if re.fullmatch(_RECURRENT, layer.kind) and isinstance(args[0], list):  # Keras 2 appends the states
            sequence, *states = args[0]
            if constants := layer.stored.get("num_constants"):
                states, kwargs["constants"] = states[:-constants], states[-constants:]
            args, kwargs["initial_state"] = [sequence], states
        if kwargs.get("initial_state"):
            kwargs["initial_state"] = as_list(kwargs["initial_state"])
        if layer.stored.get("causal"):
            kwargs["use_causal_mask"] = True
        kwargs = {
            key: value
            for key, value in kwargs.items()
            if key == "training" or any(leaf is not None and leaf is not False for leaf in leaves(value))
        }
    pinned = kwargs.pop("training", None)
    if pinned is None or _is_default_flag(layer, pinned):
        pinned = training
    if pinned is not None and (layer.members or layer.is_custom_class or _HEEDS_TRAINING.fullmatch(layer.kind)):
        kwargs["training"] = pinned
    return Call(args, kwargs)


def _is_default_flag(layer: Definition, training: object) -> bool:
    """Earlier versions of Keras 3 store the default of `training` as if it had been passed."""
    if not (3, 0) <= layer.version < (3, 16) or layer.members or layer.kind == "BatchNormalization":
        return False
    return layer.is_custom_class or training is bool(re.fullmatch(f"RandomCrop|Pipeline|{AUGMENTATIONS}", layer.kind))


def _call_numbers(model: Definition) -> dict[str, dict[int, int]]:
    """From the number by which the config refers to a call to its place among the layer's calls.

    Versions differ in where they start to count, and in whether calls in other models count. But a config lists just
    the calls that it uses, in order.
    """
    used: dict[str, set[int]] = {member.name: set() for member in model.members}
    references = [reference for member in model.members for call in member.calls for reference in call.references()]
    for reference in (*references, *leaves(model.outputs)):
        if reference.layer not in used:
            raise SourceError(
                f"The model's config uses a layer {printable(reference.layer)} that it does not define there. Keras 2 "
                "writes such a config where nested models share a layer. Save the model as .keras or as a SavedModel."
            )
        used[reference.layer].add(reference.call)
    numbers = {}
    for member in model.members:
        stated = sorted(used[member.name])
        if len(member.calls) <= 1:
            numbers[member.name] = dict.fromkeys(stated, 0)
        elif len(stated) == len(member.calls):
            numbers[member.name] = {number: place for place, number in enumerate(stated)}
        elif not member.members and all(0 <= number < len(member.calls) for number in stated):
            numbers[member.name] = {number: number for number in stated}
        else:
            raise _malformed(f"it does not show which call of its shared layer {member.name} is used where")
    return numbers


def _pair_inputs(model: Definition, fed: Any) -> Iterator[tuple[Reference, Any]]:
    declared = flatten(model.inputs)
    if isinstance(fed, dict) and isinstance(model.inputs, dict):
        fed = {key: fed[key] for key in model.inputs}
    elif isinstance(fed, dict) and all(reference.layer in fed for reference in declared):
        fed = [fed[reference.layer] for reference in declared]
    return zip(declared, flatten(fed), strict=True)


def _output_names(model: Definition, places: list[Route]) -> list[str]:
    """As a trace of the live model names them."""
    if not any(isinstance(key, str) for route in places for key in route):
        names = [reference.layer for reference in leaves(model.outputs) if reference]
        if model.version < (3, 0):
            names = _numbered(names or [model.members[-1].name] * len(places))
        if len(set(names)) == len(places):
            return names
    texts = ["/".join(map(str, route)) for route in places]
    return [
        text if route and isinstance(route[0], str) else f"output_{text}".rstrip("_")
        for route, text in zip(places, texts, strict=True)
    ]


def _numbered(names: list[str]) -> list[str]:
    unique: list[str] = []
    for name in names:
        candidates = (f"{name}_{number}" if number else name for number in range(len(names)))
        unique.append(next(candidate for candidate in candidates if candidate not in unique))
    return unique


def _malformed(fault: str) -> SourceError:
    return SourceError(f"The model's config is malformed: {printable(fault)}. Save the model again.")
