"""What TFLite's ops say about their constants, against the real interpreter."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils
from torch import nn

import tf2torch
from tests.support import migrated, randomise, write_mapping

OP, TYPE = schema.BuiltinOperator, schema.TensorType
layers = tf_keras.layers


def interpret(path, x):
    resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = tf.lite.Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


class Builder:
    """Writes the files of converters that no longer install."""

    def __init__(self, path):
        self.path, self.graph = path, schema.SubGraphT([], [0], [], [])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])

    def tensor(self, shape, kind=TYPE.FLOAT32, name="", scale=None, zero=0, **rest):
        quantisation = scale and schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
        self.graph.tensors.append(schema.TensorT(list(shape), kind, 0, name, quantisation, **rest))
        return len(self.graph.tensors) - 1

    def constant(self, name, values, scale=None, zero=0):
        index = self.tensor(values.shape, TYPE.UINT8 if scale else TYPE.FLOAT32, name, scale, zero)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), "uint8")))
        return index

    def op(self, code, inputs, output, options=None):
        kind = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        self.graph.operators.append(schema.OperatorT(len(self.model.operatorCodes), inputs, [output], kind, options))
        self.model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
        self.graph.outputs = [output]
        return output

    def save(self):
        self.path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))
        return self.path


@pytest.fixture
def build(tmp_path):
    return Builder(tmp_path / "m.tflite")


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


@pytest.mark.parametrize("kind", ["dense", "conv", "lookup", "rnn", "svdf", "dequantize", "uint8"])
def test_uint8_weights_read_as_the_interpreter_computes_with_them(build, rng, kind):
    """Each op is given inputs that make it return its kernel."""
    stored, eye = rng.integers(-127, 128, (8, 8)).astype("int8"), np.eye(8, dtype="float32")
    shape = (8, 1, 1, 8) if kind == "conv" else (8, 8)
    x = {"lookup": np.arange(8, dtype="int32"), "uint8": eye.astype("uint8")}.get(kind, eye.reshape(shape))
    quantised = {"kind": TYPE.UINT8, "scale": 1.0} if kind == "uint8" else {}
    given = build.tensor(x.shape, **({"kind": TYPE.INT32} if kind == "lookup" else quantised))
    kernel = build.constant("w", stored.reshape(shape), 1.0, 100 if kind == "dequantize" else 0)
    result, bias = build.tensor(shape, **quantised), build.constant("b", np.zeros(8, "float32"))
    if kind == "dequantize":
        kernel = build.op(OP.DEQUANTIZE, [kernel], build.tensor(shape))
    if kind == "conv":
        build.op(OP.CONV_2D, [given, kernel, bias], result, schema.Conv2DOptionsT(strideW=1, strideH=1))
    elif kind == "lookup":
        build.op(OP.EMBEDDING_LOOKUP, [given, kernel], result)
    elif kind == "rnn":
        inputs = [given, kernel, build.constant("r", stored, 1.0), bias, build.tensor(shape, isVariable=True)]
        build.op(OP.RNN, inputs, result, schema.RNNOptionsT())
    elif kind == "svdf":
        ones, state = build.constant("t", np.ones((8, 1), "int8"), 1.0), build.tensor(shape, isVariable=True)
        build.op(OP.SVDF, [given, kernel, ones, bias, state], result, schema.SVDFOptionsT(rank=1))
    else:
        build.op(OP.FULLY_CONNECTED, [given, kernel, -1], result, schema.FullyConnectedOptionsT())
    expected = interpret(build.save(), x).reshape(8, 8)
    with tf2torch.read(build.path) as checkpoint:
        read = checkpoint["w"].reshape(8, 8)
    np.testing.assert_allclose(read if kind == "lookup" else read.T, expected, atol=0.01)
    assert (read.min() < 0) == (kind != "uint8")


def test_a_hybrid_weight_with_a_zero_point_is_refused(build):
    inputs = [build.tensor((1, 2)), build.constant("w", np.ones((2, 2), "uint8"), 1.0, 128), -1]
    build.op(OP.FULLY_CONNECTED, inputs, build.tensor((1, 2)))
    with pytest.raises(tf2torch.SourceError, match="both as signed and as unsigned"):
        tf2torch.read(build.save())["w"]


def dense_then_add(build, rng, activation=0):
    values = {"w": normal(rng, 4, 3), "zeros": np.zeros(4, "float32"), "b": normal(rng, 4)}
    given, options = build.tensor((1, 3)), schema.FullyConnectedOptionsT(fusedActivationFunction=activation)
    kernel, zeros, bias = (build.constant(name, value) for name, value in values.items())
    product = build.op(OP.FULLY_CONNECTED, [given, kernel, zeros], build.tensor((1, 4)), options)
    build.op(OP.ADD, [product, bias], build.tensor((1, 4)), schema.AddOptionsT())
    return build.save(), values


def test_a_vector_added_after_the_op_is_its_bias(build, rng):
    source, _ = dense_then_add(build, rng)
    made, x = migrated(source, "rules: [{from: w, to: fc, layer: dense}]"), normal(rng, 1, 3)
    np.testing.assert_allclose(x @ made["fc.weight"].T + made["fc.bias"], interpret(source, x), atol=1e-5)


def test_a_vector_added_after_an_activation_is_no_bias(build, rng):
    source, _ = dense_then_add(build, rng, schema.ActivationFunctionType.RELU)
    with pytest.raises(tf2torch.MappingError, match=r"not mapped:\s+b "):
        migrated(source, "rules: [{from: w, to: fc, layer: dense}]")


def test_a_mapping_that_deals_with_the_bias_itself_is_obeyed(build, rng):
    source, values = dense_then_add(build, rng)
    kernel = "{from: w, to: fc, layer: dense, ops: [{flip: 1}]}"
    made = migrated(source, f"ignore: zeros\nrules: [{kernel}, {{from: b, to: shift}}]")
    assert {key: value.tolist() for key, value in made.items()} == {
        "fc.weight": values["w"][:, ::-1].tolist(),
        "shift": values["b"].tolist(),
    }
    assert list(migrated(source, f"ignore: '**'\nrules: [{kernel}]")) == ["fc.weight"]


def mapped(source, model):
    """The torch model, filled through the mapping that `map` writes."""
    tf2torch.infer_mapping(source, model, source.with_suffix(".yaml"))
    tf2torch.migrate(source, source.with_suffix(".yaml"), source.with_suffix(".pt"))
    model.load_state_dict(torch.load(source.with_suffix(".pt")))
    return model


def test_map_follows_the_ops_where_the_converter_numbered_backwards(build, rng):
    value, shared = build.tensor((1, 4)), normal(rng, 4)
    biases = [build.constant("arith.constant7", shared)] * 2 + [build.constant("arith.constant8", normal(rng, 4))]
    for number, bias in zip((3, 2, 1), biases, strict=True):
        inputs = [value, build.constant(f"arith.constant{number}", normal(rng, 4, 4)), bias]
        value = build.op(OP.FULLY_CONNECTED, inputs, build.tensor((1, 4)), schema.FullyConnectedOptionsT())
    model, x = mapped(build.save(), nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))), normal(rng, 1, 4)
    np.testing.assert_allclose(model(torch.tensor(x)).detach(), interpret(build.path, x), atol=1e-4)


def converted(folder, rng, shape, stack, float16=False):
    model = randomise(tf_keras.Sequential([layers.Input(shape, batch_size=1), *stack]), rng)
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if float16:
        converter.optimizations, converter.target_spec.supported_types = [tf.lite.Optimize.DEFAULT], [tf.float16]
    (folder / "m.tflite").write_bytes(converter.convert())
    return folder / "m.tflite"


@pytest.mark.parametrize("float16", [False, True])
def test_convolutions_of_todays_converter(tmp_path, rng, float16):
    stack = [
        layers.Conv2D(4, 3, activation="relu"),
        layers.DepthwiseConv2D(3, use_bias=False),
        layers.Conv2D(4, 1, use_bias=False),
        layers.Conv2DTranspose(5, 2, 2),
    ]
    source, x = converted(tmp_path, rng, (8, 8, 3), stack, float16), normal(rng, 1, 8, 8, 3)

    def port():
        each, up = nn.Conv2d(4, 4, 3, groups=4, bias=False), nn.ConvTranspose2d(4, 5, 2, 2)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), each, nn.Conv2d(4, 4, 1), up)

    with tf2torch.read(source) as checkpoint:
        paths = {tensor.shape: path for path, tensor in checkpoint.tensors.items()}
    kinds = {0: ((4, 3, 3, 3), "conv"), 2: ((1, 3, 3, 4), "depthwise_conv"), 3: ((4, 1, 1, 4), "conv")}
    kinds[4] = ((5, 2, 2, 4), "conv_transpose")
    rules = [{"from": paths[shape], "to": to, "layer": layer} for to, (shape, layer) in kinds.items()]
    by_hand = port()
    tf2torch.load_into(by_hand, source, write_mapping(tmp_path, f"rules: {rules}", "hand.yaml"))
    for model in (by_hand, mapped(source, port())):
        result = model(torch.tensor(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach()
        np.testing.assert_allclose(result, interpret(source, x), atol=1e-4)


def test_fused_lstms(tmp_path, rng):
    stack = [layers.LSTM(6, return_sequences=True), layers.LSTM(6, return_sequences=True), layers.Dense(2)]
    source, x = converted(tmp_path, rng, (5, 6), stack), normal(rng, 1, 5, 6)
    model = mapped(source, nn.ModuleDict({"rnn": nn.LSTM(6, 6, 2, batch_first=True), "fc": nn.Linear(6, 2)}))
    np.testing.assert_allclose(model.fc(model.rnn(torch.tensor(x))[0]).detach(), interpret(source, x), atol=1e-4)


def test_a_fused_simple_rnn(build, rng):
    given, shapes = build.tensor((1, 5, 3)), {"w": (4, 3), "r": (4, 4), "b": (4,)}
    weights = [build.constant(name, normal(rng, *shape)) for name, shape in shapes.items()]
    options = schema.SequenceRNNOptionsT(fusedActivationFunction=schema.ActivationFunctionType.TANH)
    inputs = [given, *weights, build.tensor((1, 4), isVariable=True)]
    build.op(OP.UNIDIRECTIONAL_SEQUENCE_RNN, inputs, build.tensor((1, 5, 4)), options)
    model, x = nn.RNN(3, 4, batch_first=True), normal(rng, 1, 5, 3)
    mapping = write_mapping(build.path.parent, "rules: [{from: RNN#0, to: ., layer: rnn}]")
    tf2torch.load_into(model, build.save(), mapping)
    np.testing.assert_allclose(model(torch.tensor(x))[0].detach(), interpret(build.path, x), atol=1e-4)
