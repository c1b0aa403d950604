"""Run a Keras layer graph with Keras 3's layers, for the files that no Keras of today can load.

The layer graph has every setting as the saving version meant it, so old defaults such as `reset_after` are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.layouts import UNKNOWN, mirrored_axes, tensorflow_order
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.graph import Graph, Layer, Node, Operand
from tf2torch.graph.op_table import CONSTANT, PLACEHOLDER
from tf2torch.importers.keras.defaults import DROPS_MASKS
from tf2torch.importers.keras.values import map_leaves
from tf2torch.importers.tensorflow import cudnn
from tf2torch.importers.tensorflow.linking import STATE_NOTE, THEANO_PADDING_NOTE, layer_settings
from tf2torch.importers.tensorflow.live import trace_function
from tf2torch.importers.tensorflow.program import Input, Model, Program, link
from tf2torch.importers.tensorflow.runtime import keras_package, short_message, tensorflow
from tf2torch.readers.storage import computed

_KERAS1_GATES = {"LSTM": "ifco", "GRU": "zrh", "ConvLSTM2D": "ifco"}
_KERAS1_WEIGHTS = {"kernel": "W", "recurrent_kernel": "U", "bias": "b"}
_LEARNED_SETTINGS = frozenset({"bin_boundaries", "vocabulary", "idf_weights"})
_NOT_FOR_KERAS = ("_regularizer", "_constraint", "trainable", "theano_padding", "cudnn_weights")
_LEGACY_HARD_SIGMOID = "legacy_hard_sigmoid"


class _Unsupported(Tf2TorchError):
    """Keras 3 has nothing that computes what this layer did."""


def open_layer_graph(graph: Graph) -> Model:
    inputs = [Input(name, *graph.type_of(tensor)) for name, tensor in graph.inputs.items()]
    return Model(inputs, partial(_trace, graph))


def _trace(graph: Graph, inputs: list[Input]) -> Program:
    layers = _Layers()
    try:
        with layers.keras.saving.custom_object_scope({_LEGACY_HARD_SIGMOID: legacy_hard_sigmoid}):
            program, variables = trace_function(lambda *tensors: layers.run(graph, list(tensors)), inputs)
    except Tf2TorchError:
        if layers.refusal:
            raise layers.refusal from None
        raise
    program.outputs = dict(zip(graph.outputs, program.outputs.values(), strict=True))
    program.notes += [*graph.notes, *layers.notes]
    for name, variable in variables.items():
        node, values = program.nodes[name], np.asarray(variable.numpy())
        if stored := layers.stored.get(id(variable.handle)):
            tensor, owner = stored
            link(node, tensor)
            program.layer_settings[tensor.path] = layer_settings(owner.attrs.get)
        node.value = computed(node.weight.path if node.weight else name, values.shape, node.attrs["dtype"], values.copy)
    return program


def legacy_hard_sigmoid(x: Any) -> Any:
    return tensorflow().clip_by_value(x * 0.2 + 0.5, 0.0, 1.0)


class _Layers:
    """Makes and fills each layer when it is first called."""

    def __init__(self) -> None:
        self.keras, self._tf = keras_package("keras"), tensorflow()
        self.stored: dict[int, tuple[Tensor, Layer]] = {}  # by the id of a variable's handle
        self.notes: list[str] = []
        self.refusal: Tf2TorchError | None = None
        self._made: dict[str, Any] = {}
        self._gates: dict[str, list[tuple[Any, list[Any]]]] = {}  # a layer's variables that were stored by gate

    def run(self, graph: Graph, inputs: list[Any]) -> list[Any]:
        values = dict(zip(graph.inputs.values(), inputs, strict=True))
        for node in graph.upstream(graph.outputs.values()):
            if node.kind in PLACEHOLDER:
                continue
            try:
                results = self._tf.nest.flatten(self._apply(node, [values[tensor] for tensor in node.inputs]))
            except _Unsupported as error:
                self.refusal = self.refusal or Tf2TorchError(
                    f"The {node.kind} layer {node.origin} cannot be rebuilt: {error}\n"
                    "Pass --tf-model SPEC with code that builds the model."
                )
                raise
            values |= {f"{node.name}:{at}": result for at, result in enumerate(results)}
        return [values[tensor] for tensor in graph.outputs.values()]

    def _apply(self, node: Node, inputs: list[Any]) -> Any:
        if node.kind in CONSTANT and node.value:
            return self._tf.constant(node.value.read())
        if not isinstance(node, Layer) or node.kind.startswith("tf."):
            raise _Unsupported("it is a function of an older TensorFlow.")
        args, kwargs = map_leaves(
            lambda v: inputs[v.position] if isinstance(v, Operand) else v, [node.args, node.kwargs]
        )
        if node.kind == "ops.get_item":
            return self.keras.ops.get_item(kwargs["x"], tuple(kwargs["key"]))
        if node.kind.startswith("ops."):
            function: Any = reduce(getattr, node.kind.split("."), self.keras)
            return function(*args, *kwargs.pop("operands", ()), **kwargs)
        return self._call(node, args or [inputs[0] if len(inputs) == 1 else inputs], kwargs)

    def _call(self, node: Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if node.kind == "Functional":
            return self.run(node.attrs["graph"], args)[0]
        if node.kind == "TimeDistributed":
            return self._for_each_step(node.attrs["layer"], args[0], kwargs)
        if node.kind == "Identity" and "mask" in kwargs:
            return self._with_mask(args[0], kwargs["mask"])
        if node.origin not in self._made:
            self._made[node.origin] = self._build(node, args, kwargs)
        layer, gates = self._made[node.origin], self._gates.get(node.origin)
        if not gates:
            return layer(*args, **kwargs)
        # Each gate stays a variable of its own, so that every stored tensor is seen to take part.
        joined = [(variable, self._tf.concat(parts, -1)) for variable, parts in gates]
        with self.keras.StatelessScope(joined, initialize_variables=False) as scope:
            results = layer(*args, **kwargs)
        for state in self._states(layer):
            state.assign(scope.get_current_value(state))
        return results

    def _for_each_step(self, node: Layer, sequence: Any, kwargs: dict[str, Any]) -> Any:
        """Keras 3's own wrapper needs a fixed number of steps, and a layer object."""
        tf, ops = self._tf, self.keras.ops
        batch, steps, *features = ops.shape(sequence)
        flags = {"training": kwargs["training"]} if "training" in kwargs else {}
        result = self._call(node, [tf.reshape(sequence, [-1, *features])], flags)
        result = tf.reshape(result, [batch, steps, *ops.shape(result)[1:]])
        return self._with_mask(result, kwargs.get("mask", getattr(sequence, "_keras_mask", None)))

    def _with_mask(self, tensor: Any, mask: Any) -> Any:
        tensor = self._tf.identity(tensor)
        if mask is not None:
            tensor._keras_mask = mask
        return tensor

    def _build(self, node: Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        def symbolic(value: Any) -> Any:
            if not self._tf.is_tensor(value):
                return value
            return self.keras.KerasTensor(tuple(value.shape), value.dtype.name)

        with self._tf.init_scope():
            layer = self._make(node)
            if isinstance(layer, self.keras.layers.RNN | self.keras.layers.Bidirectional):
                layer.supports_masking = node.version < DROPS_MASKS
            results = layer(*map_leaves(symbolic, args), **map_leaves(symbolic, kwargs))
            if wanted := node.attrs.get("output_size") if node.kind.endswith("Transpose") else None:
                sizes = results.shape[2:] if node.attrs["data_format"] == "channels_first" else results.shape[1:-1]
                if list(sizes) != wanted:
                    raise _Unsupported(f"its output has the size {tuple(wanted)}, where Keras 3 gives {sizes}.")
            self._fill(node, layer, self._gates.setdefault(node.origin, []))
        if self._states(layer):
            self.notes.append(STATE_NOTE)
        return layer

    def _make(self, node: Layer) -> Any:
        def setting(value: Any) -> Any:
            if isinstance(value, Layer):
                return self._make(value)
            return legacy_hard_sigmoid if isinstance(value, str) and value == _LEGACY_HARD_SIGMOID else value

        if not hasattr(self.keras.layers, node.kind):
            raise _Unsupported("Keras 3 has no such class.")
        if node.attrs.get("theano_padding"):
            self.notes.append(THEANO_PADDING_NOTE)
        settings = {key: value for key, value in node.attrs.items() if not key.endswith(_NOT_FOR_KERAS)}
        if node.kind.endswith("Transpose"):
            settings.pop("output_size", None)
        if node.kind == "Embedding":
            settings.pop("dropout", None)  # Keras 1 had it, for training
        if node.kind.startswith("SpatialDropout"):
            settings.pop("noise_shape", None)
        learned = {name: t.read().tolist() for name, t in node.weights.items() if name in _LEARNED_SETTINGS}
        if "bin_boundaries" in learned:
            settings["num_bins"] = None
        if "vocabulary" in learned:
            learned["vocabulary"] = [one.decode() if isinstance(one, bytes) else one for one in learned["vocabulary"]]
        try:
            return getattr(self.keras.layers, node.kind)(
                name=node.name.replace("/", "_"), **map_leaves(setting, settings) | learned
            )
        except (TypeError, ValueError) as error:
            raise _Unsupported(short_message(error)) from error

    def _fill(self, node: Layer, layer: Any, gates: list[tuple[Any, list[Any]]]) -> None:
        """Every variable must get a tensor, and every tensor a variable."""
        if parts := list(_wrapped(node, layer)):
            for inner_node, inner in parts:
                self._fill(inner_node, inner, gates)
            return
        if _LEARNED_SETTINGS & node.weights.keys():
            return  # the layer was built with them
        unused = dict(node.weights)
        for variable in layer.weights:
            names = _stored_names(node, variable.path)
            if not names:
                raise _Unsupported(f"the file holds nothing for its variable {variable.name}.")
            tensors = [unused.pop(name) for name in names]
            shape = (*variable.shape[:-1], variable.shape[-1] // len(names)) if variable.shape else ()
            arrays = [_values(node, name, tensor, shape) for name, tensor in zip(names, tensors, strict=True)]
            if len(names) == 1:
                variable.assign(arrays[0])
                holders = [variable.value]
            else:
                holders = [self._tf.Variable(array, dtype=variable.dtype) for array in arrays]
                gates.append((variable, holders))
            self.stored |= {id(h.handle): (tensor, node) for h, tensor in zip(holders, tensors, strict=True)}
        if unused:
            raise _Unsupported(f"it has no variable for {some(tensor.path for tensor in unused.values())}.")
        finalize: Callable[[], None] = getattr(layer, "finalize_state", lambda: None)
        finalize()

    def _states(self, layer: Any) -> list[Any]:
        stateful = (inner for inner in layer._flatten_layers() if getattr(inner, "stateful", False))
        return [state for inner in stateful for state in self._tf.nest.flatten(getattr(inner, "states", None) or [])]


def _wrapped(node: Layer, layer: Any) -> Iterator[tuple[Layer, Any]]:
    if node.kind == "Bidirectional":
        yield node.attrs["layer"], layer.forward_layer
        yield node.attrs["backward_layer"], layer.backward_layer
    elif node.kind == "RNN":
        yield node.attrs["cell"], layer.cell
    elif node.kind == "StackedRNNCells":
        yield from zip(node.attrs["cells"], layer.cells, strict=True)


def _stored_names(node: Layer, path: str) -> list[str]:
    """One name, or one for each gate in Keras 3's order."""
    if whole := [name for name in node.weights if path.endswith(f"/{name}")]:
        return [max(whole, key=len)]
    letter = _KERAS1_WEIGHTS.get(path.rpartition("/")[2])
    by_gate = [f"{letter}_{gate}" for gate in _KERAS1_GATES.get(node.kind, "")]
    return by_gate if node.weights.keys() >= set(by_gate) else []


def _values(node: Layer, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Array:
    """In the layout of Keras 3's variable."""
    values = tensor.read()
    if tensor.layout == UNKNOWN:
        raise _Unsupported(f"the order of the axes of {tensor.path} is unknown.")
    if tensor.layout:
        values = np.flip(values, mirrored_axes(tensor.layout)).transpose(tensorflow_order(tensor.layout))
        if node.kind.endswith("Transpose") and "O" in tensor.layout:
            values = values.swapaxes(-1, -2)
    if node.attrs.get("cudnn_weights"):
        values = cudnn.plain_weight(name, values, node.kind)
    if node.kind == "Conv1D" and values.ndim == 4:  # Keras 1 ran it as a 2D convolution
        values = values.squeeze(1) if values.shape[1] == 1 else values
    if values.shape != tuple(shape):
        raise _Unsupported(f"{tensor.path} has the shape {values.shape}, where the layer needs {tuple(shape)}.")
    return np.ascontiguousarray(values) if values.ndim else values
