"""TFLite's graphs, against TensorFlow's own schema module and interpreter."""

import re

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.lite.python import schema_py_generated as official
from tensorflow.python.framework import op_def_registry

import tf2torch
from tests import zoo
from tests.support import randomise, relative_error
from tf2torch.common.dtypes import DType
from tf2torch.common.errors import Tf2TorchError
from tf2torch.graph import Callee, Layer
from tf2torch.graph.patterns import lift
from tf2torch.importers import tflite
from tf2torch.importers.tflite import schema

KINDS = {code: name for name, code in vars(official.BuiltinOperator).items() if name.isupper()}
KERAS_ORDER = {"OHWI": (1, 2, 3, 0), "OI": (1, 0)}


def activation(name):
    special = {"relu6": tf.nn.relu6, "hard_silu": lambda x: x * tf.nn.relu6(x + 3) / 6}
    special |= {"gelu_approximate": lambda x: tf.nn.gelu(x, True), "hard_tanh": lambda x: tf.clip_by_value(x, -1, 1)}
    return special.get(name, name)


def call_layer(node, x):
    settings = {
        name: activation(value) if name == "activation" else value
        for name, value in node.attrs.items()
        if name not in ("cell_clip", "stateful")
    }
    weights = []
    for tensor in node.weights.values():
        values = tensor.read()
        if node.kind == "Conv2DTranspose" and tensor.layout:
            values = values.transpose(1, 2, 0, 3)
        elif tensor.layout == "1HWO":
            values = values.reshape(*values.shape[1:3], -1, settings["depth_multiplier"])
        elif tensor.layout:
            values = values.transpose(KERAS_ORDER[tensor.layout])
        weights.append(values)
    if node.kind == "LSTM":
        weights = [np.concatenate(weights[at : at + 4], -1) for at in (0, 4, 8)]
    layer = getattr(tf_keras.layers, node.kind)(**settings)
    layer.build(x.shape)
    layer.set_weights(weights)
    return layer(x)


def evaluate(graph, arguments, variables):
    """With Keras' layers and TensorFlow's raw ops, which refuse any operand or attribute that is not theirs."""
    values = dict(zip(graph.inputs.values(), map(tf.convert_to_tensor, arguments), strict=True))
    for node in graph.nodes.values():
        inputs = [values[tensor] for tensor in node.inputs]
        if node.kind == "Placeholder":
            continue
        if isinstance(node, Layer):
            result = call_layer(node, *inputs)
        elif node.kind == "Const":
            result = tf.constant(node.value.read())
        elif node.kind == "VarHandleOp":
            result = variables.setdefault(node.attrs["shared_name"], tf.Variable(node.value.read())).handle
        elif node.kind == "While":
            result = inputs
            while evaluate(graph.functions[node.attrs["cond"].name], result, variables)[0]:
                result = evaluate(graph.functions[node.attrs["body"].name], result, variables)
        elif node.kind == "If":
            branch = node.attrs["then_branch" if inputs[0] else "else_branch"]
            result = evaluate(graph.functions[branch.name], inputs[1:], variables)
        else:
            keywords = {
                name: v.name if isinstance(v, DType) else v
                for name, v in node.attrs.items()
                if name not in ("N", "SrcT")
            }
            for argument in op_def_registry.get(node.kind).input_arg:
                taken = [inputs.pop(0) for _ in range(node.attrs[argument.number_attr] if argument.number_attr else 1)]
                name = {"split_dim": "axis", "dim": "axis", "reduction_indices": "axis"}.get(
                    argument.name, argument.name
                )
                keywords[name] = taken if argument.number_attr else taken[0]
            assert not inputs
            if "squeeze_dims" in keywords:
                keywords["axis"] = keywords.pop("squeeze_dims")
            result = getattr(tf.raw_ops, node.kind)(**keywords)
        results = result if isinstance(result, list | tuple) else [result]
        for tensor, value in zip(node.outputs, results, strict=False):
            for dtype, (scale,), (zero,), _ in graph.roundings.get(tensor, ()):
                limits = np.iinfo(dtype)
                value = (tf.clip_by_value(tf.round(value / scale) + zero, limits.min, limits.max) - zero) * scale
            values[tensor] = value
    return [values[tensor] for tensor in graph.outputs.values()]


def assert_matches_schema(path):
    stored = official.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    with tf2torch.read(path) as checkpoint:
        main = tflite.op_graph(checkpoint)
        graphs = [main, *(main.functions[f"subgraph_{number}"] for number in range(1, len(stored.subgraphs)))]
        linked = {node.value.path for graph in graphs for node in graph.nodes.values() if node.weight}
        assert linked == {name for name, tensor in checkpoint.tensors.items() if tensor.role == "weight"}
    for graph, subgraph in zip(graphs, stored.subgraphs, strict=True):
        ops = [node for node in graph.nodes.values() if node.kind in schema.OPERATORS]
        names = dict(zip(subgraph.inputs if subgraph.inputs is not None else (), graph.inputs.values(), strict=True))
        for node, op in zip(ops, subgraph.operators or (), strict=True):
            code = stored.operatorCodes[op.opcodeIndex]
            assert node.kind == KINDS[max(code.builtinCode, code.deprecatedBuiltinCode)]
            for tensor, index in zip([*node.inputs, *node.outputs], [*op.inputs, *op.outputs], strict=True):
                assert names.setdefault(index, tensor) == tensor
                if index < 0:
                    assert graph.producer(tensor).kind == "NO_VALUE"
                    continue
                held = subgraph.tensors[index]
                shape = next((s for s in (held.shapeSignature, held.shape) if s is not None and len(s)), ())
                assert graph.type_of(tensor).shape == tuple(None if size < 0 else size for size in shape)
                if tensor in graph.quantization:
                    assert graph.quantization[tensor].scales == tuple(held.quantization.scale)
            for field, expected in vars(op.builtinOptions).items() if op.builtinOptions else ():
                name = re.sub("(?=[A-Z])", "_", field).lower()
                ours = node.attrs[schema.SUBGRAPH_OPTIONS.get(name, name)]
                if isinstance(ours, Callee):
                    assert ours.name == f"subgraph_{expected}"
                elif isinstance(ours, DType):
                    assert getattr(official.TensorType, ours.name.upper()) == expected
                elif name in schema.ENUMS:
                    assert schema.ENUMS[name].index(ours) == expected
                elif expected is not None:
                    assert np.array_equal(ours, expected.decode() if isinstance(expected, bytes) else expected)


def assert_matches_interpreter(path, rng, tolerance=1e-4, calls=1):
    resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = tf.lite.Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    with tf2torch.read(path) as checkpoint:
        graph, variables = tflite.layer_graph(tflite.op_graph(checkpoint)), {}
        for _ in range(calls):
            arguments = []
            for detail in interpreter.get_input_details():
                given = rng.normal(size=detail["shape"]).astype(detail["dtype"])
                interpreter.set_tensor(detail["index"], given)
                arguments.append(given)
            interpreter.invoke()
            for ours, detail in zip(
                evaluate(graph, arguments, variables), interpreter.get_output_details(), strict=True
            ):
                assert relative_error(ours.numpy(), interpreter.get_tensor(detail["index"])) < tolerance
    return graph


def convert(path, function, *shapes, owner=None):
    concrete = tf.function(function).get_concrete_function(*map(tf.TensorSpec, shapes))
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([concrete], owner or tf.Module()).convert())
    return path


def test_operators_have_the_schemas_names():
    assert dict(enumerate(schema.OPERATORS)).items() <= KINDS.items()


@pytest.mark.parametrize("model", zoo.parameters("tflite"))
def test_zoo_op_graph_is_what_the_schema_reads(model):
    assert_matches_schema(next(model.path.glob("*.tflite")))


@pytest.mark.parametrize("model", zoo.parameters("tflite"))
def test_zoo_layers_with_the_stated_roundings_give_the_interpreters_outputs(model):
    if model.name == "visqol_lattice":
        pytest.skip("its 6,000 ops take too long, and other models have the same kinds")
    given, expected = model.example()
    with tf2torch.read(model.path) as checkpoint:
        graph = tflite.layer_graph(tflite.op_graph(checkpoint))
        arguments = list(given.values())
        for at, name in enumerate(graph.inputs):
            if quantization := graph.quantized_inputs.get(name):
                arguments[at] = (arguments[at].astype("float32") - quantization.zero_points[0]) * quantization.scales[0]
        results = evaluate(graph, arguments, {})
    for name, ours, theirs in zip(graph.outputs, results, expected, strict=True):
        if quantization := graph.quantized_outputs.get(name):
            steps = ours.numpy() / quantization.scales[0] + quantization.zero_points[0]
            assert np.abs(steps - theirs).max() < 3
        else:
            assert relative_error(ours.numpy(), theirs) < (0.05 if graph.roundings else 3e-4)


def test_layers_and_ops(tmp_path, rng):
    layers = tf_keras.layers
    image = layers.Input((9, 12, 4), batch_size=2)
    x = layers.Conv2D(6, (3, 2), strides=(2, 1), padding="same", activation=tf.nn.relu6)(image)
    x = layers.DepthwiseConv2D((2, 3), depth_multiplier=2, dilation_rate=(1, 2), padding="same")(x)
    x = layers.PReLU(shared_axes=[1, 2])(layers.Conv2D(4, 1, groups=2)(x))
    x = layers.Conv2DTranspose(3, (3, 2), strides=(2, 3), activation="relu")(x)
    x = layers.Conv2DTranspose(3, 3, strides=2, padding="same", output_padding=0)(x)
    x = layers.AveragePooling2D((3, 2), strides=(4, 5), padding="same")(tf.nn.gelu(x, True))
    x = tf.clip_by_value(x + tf.reduce_max(x, 1, keepdims=True), -1, 1)
    x = layers.Dense(5)(tf.gather(tf.concat([x, tf.nn.leaky_relu(x, 0.1)], 2), [3, 0, 1], axis=2))
    x = layers.LSTM(4, return_sequences=True)(tf.reshape(x, (2, -1, 5)))
    model = tf_keras.Model(image, [tf.nn.softmax(x), tf.math.l2_normalize(x[:, ::2], -1)])
    randomise(model, rng)
    path = tmp_path / "m.tflite"
    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    assert_matches_schema(path)
    graph = assert_matches_interpreter(path, rng)
    kinds = {node.kind for node in graph.nodes.values()}
    assert {"Conv2D", "DepthwiseConv2D", "Conv2DTranspose", "Conv2DBackpropInput", "PReLU", "LSTM", "Dense"} <= kinds


def test_loops_branches_and_variables(tmp_path, rng):
    module, kernel = tf.Module(), rng.normal(size=(3, 3)).astype("float32")
    module.total = tf.Variable(rng.normal(size=(2, 3)).astype("float32"))

    def step(x):
        _, y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.tanh(y @ kernel)), (0, x))
        y = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.exp(y @ kernel), lambda: tf.sin(y) - 1) + module.total
        module.total.assign(y * 0.5)
        return y

    path = convert(tmp_path / "m.tflite", step, (2, 3), owner=module)
    assert_matches_schema(path)
    graph = assert_matches_interpreter(path, rng, calls=6)
    graph = lift(graph)
    assert {"While", "If", "AssignVariableOp"} <= {node.kind for node in graph.nodes.values()}


def test_signature_names_and_free_dimensions(tmp_path):
    path = convert(tmp_path / "m.tflite", lambda left, right: {"gap": left - right}, (None, 3), (None, 3))
    with tf2torch.read(path) as checkpoint:
        graph = tflite.op_graph(checkpoint)
        with pytest.raises(Tf2TorchError, match="no signature `serve`"):
            tflite.op_graph(checkpoint, "serve")
    assert graph.producer(graph.outputs["gap"]).inputs == [graph.inputs["left"], graph.inputs["right"]]
    assert graph.type_of(graph.inputs["left"]) == ("float32", (None, 3))


def test_corpus(shared, rng):
    for path in (shared / "corpus" / "tflite").glob("*/*.tflite"):
        assert_matches_schema(path)
    graph = assert_matches_interpreter(shared / "corpus/tflite/mnist_lstm/trained_lstm.tflite", rng, tolerance=1e-3)
    assert [node.kind for node in graph.nodes.values() if isinstance(node, Layer)] == ["LSTM", "Dense"]
