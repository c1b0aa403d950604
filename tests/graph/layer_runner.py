"""Run a layer graph with Keras 3's own layers and TensorFlow's own ops, to see that it computes what its source did."""

import keras
import numpy as np
import tensorflow as tf

from tf2torch.checkpoint.layouts import tensorflow_order
from tf2torch.common.dtypes import DTYPES
from tf2torch.frontends.tensorflow.session import evaluate
from tf2torch.graph import Graph, Layer, Operand
from tf2torch.importers.tensorflow.graph_def import op_definition

_ACTIVATIONS = {
    "legacy_hard_sigmoid": lambda x: tf.clip_by_value(0.2 * x + 0.5, 0, 1),
    "gelu_approximate": lambda x: tf.nn.gelu(x, approximate=True),
}


def layers_of(graph):
    return [node for node in graph.nodes.values() if isinstance(node, Layer)]


def ops_of(graph):
    leaves = ("Const", "Placeholder")
    return [node.kind for node in graph.nodes.values() if not isinstance(node, Layer) and node.kind not in leaves]


def run(graph, feeds):
    """The outputs by name."""
    values = dict(feeds)

    def fetch(tensors):
        if missing := [tensor for tensor in tensors if tensor not in values]:
            rest = Graph(graph.copy().nodes, functions=graph.functions, version=graph.version)
            fed = {t: rest.add_input(t, _dtype(v), v.shape) for t, v in values.items() if t not in feeds}
            rest.redirect(fed)
            rest.inputs |= graph.inputs
            rest.nodes = {node.name: node for node in rest.upstream(missing)}
            for node in rest.nodes.values():
                _add_type_attributes(rest, node)
            given = {fed.get(t, t): v for t, v in values.items() if fed.get(t, t).partition(":")[0] in rest.nodes}
            results = dict(zip(missing, evaluate(rest, given, missing), strict=True))
            return [values[tensor] if tensor in values else results[tensor] for tensor in tensors]
        return [values[tensor] for tensor in tensors]

    for node in layers_of(graph):
        results = tf.nest.flatten(_call(node, [tf.constant(x) for x in fetch(node.inputs)]))
        values |= {tensor: np.asarray(result) for tensor, result in zip(node.outputs, results, strict=True)}
        for (dtype, shape), result in zip(node.types, results, strict=True):
            assert dtype == result.dtype.name
            assert result.shape.is_compatible_with(shape), node.name
    return dict(zip(graph.outputs, fetch(list(graph.outputs.values())), strict=True))


def _add_type_attributes(graph, node):
    """TFLite's ops lack the attributes that only repeat the types of their inputs."""
    position, node.attrs = 0, dict(node.attrs)
    for argument in op_definition(node.kind).input_arg:
        if argument.type_attr and argument.type_attr not in node.attrs:
            node.attrs[argument.type_attr] = DTYPES[graph.type_of(node.inputs[position]).dtype]
        position += node.attrs[argument.number_attr] if argument.number_attr else 1


def _in_keras_layout(node, tensor):
    values = tensor.read()
    if tensor.layout == "1HWO":
        return values.reshape(*values.shape[1:3], -1, node.attrs["depth_multiplier"])
    if tensor.layout:
        values = values.transpose(tensorflow_order(tensor.layout))
        return values.swapaxes(-1, -2) if node.kind.endswith("Transpose") else values
    return values


def _dtype(values):
    return DTYPES[values.dtype.name]


def _call(node, inputs):
    settings = {name: _ACTIVATIONS.get(v, v) if isinstance(v, str) else v for name, v in node.attrs.items()}
    weights = {name: _in_keras_layout(node, tensor) for name, tensor in node.weights.items()}
    if "recurrent_bias" in weights:
        weights["bias"] = np.stack([weights["bias"], weights.pop("recurrent_bias")])
    if settings.pop("kernel_layout", None):
        weights["kernel"] = weights["kernel"].T
    if settings.pop("fused_kernel", False):
        weights = _unfused(node.kind, weights, settings["units"], settings.pop("forget_bias", 0))
    if node.kind == "EinsumDense":
        del settings["use_bias"]
    layer = getattr(keras.layers, node.kind)(**settings)
    layer.supports_masking = True  # or Keras warns of the mask that it is given
    kwargs = tf.nest.map_structure(lambda v: inputs[v.position] if isinstance(v, Operand) else v, node.kwargs)
    x = inputs if node.kind in ("Add", "Multiply", "Concatenate") else inputs[0]
    if weights:
        layer.build(tuple(x.shape))
        assert sorted(weights) == sorted(variable.name for variable in layer.weights)
        for variable in layer.weights:
            values = weights[variable.name]
            is_stored_as_2d = "1D" in node.kind and node.weights[variable.name].layout
            variable.assign(values.reshape(variable.shape) if node.kind == "PReLU" or is_stored_as_2d else values)
    return layer(x, **kwargs)


def _unfused(kind, weights, units, forget_bias):
    def joined(name):
        if kind == "GRU":
            r, z = np.split(weights[f"gates_{name}"], 2, -1)
            return np.concatenate([z, r, weights[f"candidate_{name}"]], -1)
        if kind == "LSTM":
            i, c, f, o = np.split(weights[name], 4, -1)
            return np.concatenate([i, f + forget_bias if name == "bias" else f, c, o], -1)
        return weights[name]

    return {"kernel": joined("kernel")[:-units], "recurrent_kernel": joined("kernel")[-units:], "bias": joined("bias")}
