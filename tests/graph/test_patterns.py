"""Layers that are found among ops are those of the live model, and compute the same."""

import os
from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf2torch
from tests import zoo
from tests.graph.layer_runner import layers_of, ops_of, run
from tests.support import randomise, relative_error
from tf2torch.common.dtypes import DTYPES
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.graph import tensor_name
from tf2torch.graph.patterns import lift
from tf2torch.importers.dispatch import layer_graph, op_graph

SEEDS = range(int(os.environ.get("TF2TORCH_PATTERN_SEEDS", "1")))
v1 = tf.compat.v1


@contextmanager
def lifted(path, **options):
    with tf2torch.read(path) as checkpoint:
        yield lift(op_graph(checkpoint, RecordingOptions(**options)))


def exported(function, variables, shape, folder, frozen=False, dtype="float32", lowered=False):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, dtype))
    if frozen:
        graph = convert_variables_to_constants_v2(traced, lower_control_flow=lowered).graph.as_graph_def()
        (folder / "model.pb").write_bytes(graph.SerializeToString())
        return folder / "model.pb"
    holder = tf.Module()
    holder.held = [getattr(variable, "_value", variable) for variable in variables]
    tf.saved_model.save(holder, str(folder / "model"), signatures=traced)
    return folder / "model"


def converted(model, shape, folder):
    traced = tf.function(lambda x: model(x), autograph=False).get_concrete_function(tf.TensorSpec(shape))
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    (folder / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([frozen], tf.Module()).convert())
    return folder / "m.tflite"


def assert_computes(graph, x, expected):
    results = run(graph, {next(iter(graph.inputs.values())): x})
    for name, wanted in zip(sorted(results), tf.nest.flatten(expected), strict=True):
        assert results[name].shape == wanted.shape
        assert np.abs(results[name] - wanted).max() <= 1e-4 * np.abs(wanted).max()


def spelled(keras, name, value):
    if name.endswith("activation"):
        old = {"hard_sigmoid": "legacy_hard_sigmoid"} if keras is tf_keras else {}
        return {"swish": "silu", **old}.get(value, value)
    return np.ravel(value).tolist() if isinstance(value, int | list | tuple) else value


def assert_same_layers(keras, graph, live):
    found = layers_of(graph)
    assert [node.kind for node in found] == [type(layer).__name__ for layer in live]
    for node, layer in zip(found, live, strict=True):
        config = layer.get_config()
        for name in (node.attrs.keys() & config.keys()) - {
            "axis",
            "zero_output_for_mask",
            "output_padding",
            "target_shape",
        }:
            assert spelled(None, name, node.attrs[name]) == pytest.approx(spelled(keras, name, config[name])), name
        stored = sorted(tensor.read().tobytes() for tensor in node.weights.values())
        assert stored == sorted(variable.numpy().tobytes() for variable in layer.weights)


def random_stack(layers, rng, rank):
    """Layers for sequences, images or volumes. No two of them could be taken for one."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def named(name):
        return getattr(layers, name.format(rank))

    def common():
        names = ("linear", "relu", "gelu", "swish", "hard_sigmoid", "tanh", "mish")
        return {"use_bias": pick(True, False), "activation": pick(*names)}

    def window():
        step = pick({}, {"strides": 2}, {"dilation_rate": 2})
        return {"kernel_size": pick(2, 3), "padding": pick("same", "valid"), **step, **common()}

    def affine():
        return {"center": pick(True, False), "scale": pick(True, False), "epsilon": pick(1e-2, 1e-3, 1e-6)}

    stack = [
        named("Conv{}D")(4, **window()),
        layers.BatchNormalization(epsilon=pick(1e-2, 1e-3)),
        named("Conv{}DTranspose")(6, pick(2, 3), strides=pick(2, 3), padding=pick("same", "valid"), **common()),
        layers.LayerNormalization(**affine()),
        layers.PReLU(shared_axes=list(range(1, rank + 1))),
        layers.GroupNormalization(pick(1, 2, 3), **affine()),
        named("ZeroPadding{}D")(2),
        named(pick("MaxPooling{}D", "AveragePooling{}D"))(pick(2, 3), padding=pick("same", "valid")),
    ]
    if rank == 1:
        stack += [layers.Conv1D(4, 3, padding="causal", dilation_rate=pick(1, 2), **common()), layers.UpSampling1D(3)]
    if rank == 2:
        stack += [layers.UpSampling2D((2, 3), interpolation=pick("nearest", "bilinear"))]
    if rank < 3:
        stack += [named("SeparableConv{}D")(4, depth_multiplier=pick(1, 2), **window() | {"padding": "same"})]
        stack += [named("DepthwiseConv{}D")(3, padding="same", **common()), layers.LeakyReLU(0.1)]
    ending = pick([named("GlobalAveragePooling{}D")()], [layers.Reshape((-1, 2)), layers.GlobalMaxPooling1D()])
    return [
        *stack,
        layers.Dense(4, **common()),
        *ending,
        layers.Reshape((-1, 1)),
        layers.Flatten(),
        layers.Dense(3, activation="softmax"),
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_feed_forward_layers(keras, rank, seed, tmp_path):
    rng = np.random.default_rng([seed, rank, keras is tf_keras])
    size, stack = 9 if rng.integers(2) else None, random_stack(keras.layers, rng, rank)
    model = randomise(keras.Sequential([keras.Input((size,) * rank + (3,)), *stack]), rng)
    x = rng.normal(size=(2, *[9] * rank, 3)).astype("float32")
    path = exported(lambda x: model(x), model.variables, model.inputs[0].shape, tmp_path, (seed + rank) % 2)
    with lifted(path) as graph:
        assert ops_of(graph) == []
        assert_same_layers(keras, graph, stack)
        assert [node.origin for node in layers_of(graph)] == [layer.name for layer in stack]
        assert_computes(graph, x, model(x))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_recurrent_layers(keras, kind, seed, tmp_path):
    rng = np.random.default_rng([seed, len(kind), keras is tf_keras])
    flags = ("return_sequences", "return_state", "go_backwards", "use_bias", "zero_output_for_mask")
    settings = {name: bool(rng.integers(2)) for name in flags}
    settings |= {"activation": str(rng.choice(["tanh", "relu"])), "recurrent_dropout": rng.choice([0, 0.2])}
    if kind != "SimpleRNN":
        settings["recurrent_activation"] = str(rng.choice(["sigmoid", "hard_sigmoid"]))
    if kind == "GRU":
        settings["reset_after"] = bool(rng.integers(2))
    layer, (is_masked, has_state, is_free) = getattr(keras.layers, kind)(4, **settings), rng.integers(2, size=3)

    def call(x):
        state = [x[:, 0, :4], x[:, 1, :4]][: 2 if kind == "LSTM" else 1] if has_state else None
        return layer(x, initial_state=state, mask=x[..., 0] > -0.5 if is_masked else None)

    x = rng.normal(size=(3, 6, 5)).astype("float32")
    call(tf.constant(x))
    randomise(layer, rng)
    with lifted(exported(call, layer.variables, (None, None if is_free else 6, 5), tmp_path)) as graph:
        assert set(ops_of(graph)) <= {"StridedSlice", "Greater"}
        assert_same_layers(keras, graph, [layer])
        assert_computes(graph, x, call(tf.constant(x)))


def test_a_masked_stack_with_a_fixed_length(keras, tmp_path, rng):
    layers = keras.layers
    stack = [layers.Embedding(7, 3, mask_zero=True), *(layers.LSTM(n, return_sequences=True) for n in (4, 2))]
    stack += [layers.Dense(3)]
    model = randomise(keras.Sequential([keras.Input((5,), batch_size=2, dtype="int32"), *stack]), rng)
    x = np.array([[1, 0, 6, 2, 0], [0, 3, 3, 5, 4]], "int32")
    with lifted(exported(lambda x: model(x), model.variables, x.shape, tmp_path, dtype="int32")) as graph:
        assert ops_of(graph) == ["NotEqual"]
        assert_same_layers(keras, graph, stack)
        assert_computes(graph, x, model(x))


def test_masked_layers_in_loops_that_freezing_lowered(keras, tmp_path, rng):
    layers = keras.layers
    stack = [layers.Embedding(7, 3, mask_zero=True), layers.GRU(4, reset_after=False, return_sequences=True)]
    stack += [layers.Dense(3), layers.SimpleRNN(2, go_backwards=True)]
    model = randomise(keras.Sequential([keras.Input((5,), dtype="int32"), *stack]), rng)
    x = np.array([[1, 0, 6, 2, 0], [0, 3, 3, 5, 4]], "int32")
    with lifted(exported(lambda x: model(x), [], (None, 5), tmp_path, True, "int32", lowered=True)) as graph:
        assert ops_of(graph) == ["NotEqual"]
        assert all(None not in node.types[0].shape[1:] for node in layers_of(graph))
        assert_computes(graph, x, model(x))


def test_channels_first_and_groups(keras, tmp_path, rng):
    layers, first = keras.layers, {"data_format": "channels_first"}
    stack = [
        layers.Conv2D(4, 3, dilation_rate=2, padding="same", activation="relu", **first),
        layers.BatchNormalization(axis=1),
        layers.MaxPooling2D((2, 3), 1, **first),
        layers.DepthwiseConv2D(2, **first),
        layers.Conv2DTranspose(6, 3, strides=2, **first),
        layers.UpSampling2D((2, 3), **first),
        layers.Conv2D(6, 3, groups=3),
    ]
    model = randomise(keras.Sequential([keras.Input((3, 9, 9)), *stack]), rng)
    x = rng.normal(size=(2, 3, 9, 9)).astype("float32")
    with lifted(exported(lambda x: model(x), [], (None, 3, 9, 9), tmp_path, frozen=True)) as graph:
        assert ops_of(graph) == []
        assert_same_layers(keras, graph, stack)
        assert_computes(graph, x, model(x))


def test_layers_that_tflite_spells_out(keras, tmp_path, rng):
    layers = keras.layers
    stack = [
        layers.DepthwiseConv2D(3, dilation_rate=2, depth_multiplier=2, activation="relu"),
        layers.Reshape((20, 6)),
        layers.Conv1D(4, 3, dilation_rate=2, padding="causal", groups=2, activation="tanh"),
        layers.MaxPooling1D(2),
        layers.LayerNormalization(epsilon=0.01),
        layers.Conv1DTranspose(4, 3, strides=2),
        layers.Dense(5, activation="relu"),
    ]
    model = randomise(keras.Sequential([keras.Input((8, 9, 3)), *stack]), rng)
    x = rng.normal(size=(2, 8, 9, 3)).astype("float32")
    with tf2torch.read(converted(model, (None, 8, 9, 3), tmp_path)) as checkpoint:
        graph = layer_graph(checkpoint)
        assert ops_of(graph) == []
        found = [(node.kind, node.types[0].shape) for node in layers_of(graph)]
        assert found == [(type(layer).__name__, tuple(layer.output.shape)) for layer in stack]
        assert_computes(graph, x, model(x))


def test_loops_of_tflite(tmp_path, rng):
    import keras

    layers = keras.layers
    stack = [layers.GRU(4, return_sequences=True, go_backwards=True), layers.SimpleRNN(2, return_sequences=True)]
    stack += [layers.Bidirectional(layers.LSTM(3))]
    model = randomise(keras.Sequential([keras.Input((5, 3)), *stack]), rng)
    x = rng.normal(size=(2, 5, 3)).astype("float32")
    with tf2torch.read(converted(model, x.shape, tmp_path)) as checkpoint:
        graph = layer_graph(checkpoint)
        assert [node.kind for node in layers_of(graph)] == ["GRU", "SimpleRNN", "LSTM", "LSTM", "Concatenate"]
        assert ops_of(graph) == []
        assert_computes(graph, x, model(x))


def test_a_masked_stack_of_cells_that_runs_backwards(tmp_path, rng):
    cells = [tf_keras.layers.SimpleRNNCell(3), tf_keras.layers.SimpleRNNCell(2)]
    layer = tf_keras.layers.RNN(cells, return_sequences=True, go_backwards=True, time_major=True)

    def call(x):
        return layer(x, mask=x[..., 0] > -0.3)

    x = tf.constant(rng.normal(size=(6, 3, 5)).astype("float32"))
    call(x)
    randomise(layer, rng)
    with lifted(exported(call, [], (None, None, 5), tmp_path, frozen=True)) as graph:
        assert [node.kind for node in layers_of(graph)] == ["SimpleRNN", "SimpleRNN"]
        assert_computes(graph, x.numpy(), call(x))


def tf1_checkpoint(build, folder, x, frames=True):
    """Also gives what the graph computes."""
    with tf.Graph().as_default(), v1.Session() as session:
        given = v1.placeholder("float32", (None, None, x.shape[2]), name="x")
        if frames:
            v1.disable_control_flow_v2()
        try:
            with v1.variable_scope("net", initializer=v1.random_normal_initializer(0, 0.5, seed=1)):
                result = tf.identity(build(given), name="y")
        finally:
            v1.enable_control_flow_v2()
        for at, variable in enumerate(v1.global_variables()):
            session.run(variable.assign(tf.random.normal(variable.shape, 0, 0.5, seed=at)))
        return v1.train.Saver().save(session, str(folder / "model")), session.run(result, {given: x})


@pytest.mark.parametrize(
    ("cell", "kind", "time_major"),
    [("BasicLSTMCell", "LSTM", False), ("GRUCell", "GRU", True), ("BasicRNNCell", "SimpleRNN", False)],
)
def test_a_stack_of_tf1_cells(cell, kind, time_major, tmp_path, rng):
    from tf_keras.src.layers.rnn import legacy_cells as cells

    def build(x):
        stack = cells.MultiRNNCell([getattr(cells, cell)(units) for units in (4, 3)])
        return v1.nn.dynamic_rnn(stack, x, dtype="float32", time_major=time_major)[0]

    x = rng.normal(size=(2, 6, 5)).astype("float32")
    path, expected = tf1_checkpoint(build, tmp_path, x)
    with lifted(path, outputs=["net/y"]) as graph:
        assert [node.kind for node in layers_of(graph)] == [kind, kind]
        assert ops_of(graph) == (["Transpose", "Transpose"] if time_major else [])
        assert_computes(graph, x, expected)


@pytest.mark.parametrize("frames", [True, False])
@pytest.mark.parametrize("time_major", [True, False])
def test_tf1_sequence_lengths_become_a_mask(frames, time_major, tmp_path, rng):
    from tf_keras.src.layers.rnn import legacy_cells as cells

    def build(x):
        stack = cells.MultiRNNCell([cells.GRUCell(4), cells.BasicLSTMCell(3)])
        outputs, state = v1.nn.dynamic_rnn(stack, x, [2, 0, 4], dtype="float32", time_major=time_major)
        return tf.concat([tf.reshape(part, [-1]) for part in (outputs, outputs[-1], *tf.nest.flatten(state))], 0)

    x = rng.normal(size=(6, 3, 5) if time_major else (3, 6, 5)).astype("float32")
    path, expected = tf1_checkpoint(build, tmp_path, x, frames)
    with lifted(path, outputs=["net/y"]) as graph:
        assert [node.kind for node in layers_of(graph) if "mask" in node.kwargs] == ["GRU", "LSTM"]
        assert_computes(graph, x, expected)


def lifted_function(function, tmp_path, rng, **shapes):
    """The kinds of its layers, and its ops, once it is seen to compute the same."""
    weights = {name: tf.Variable(rng.uniform(0.5, 1.5, shape).astype("float32")) for name, shape in shapes.items()}
    x = rng.normal(size=(4, 4, 4)).astype("float32")
    with lifted(exported(lambda x: function(x, **weights), weights.values(), (None, 4, 4), tmp_path)) as graph:
        assert_computes(graph, x, function(tf.constant(x), **weights))
        return layers_of(graph), ops_of(graph)


def normalized(x, axes, variance_axes=None):
    mean = tf.reduce_mean(x, axes, keepdims=True)
    return (x - mean) / tf.sqrt(tf.reduce_mean(tf.square(x - mean), variance_axes or axes, keepdims=True) + 1e-5)


def scanned(x, k, r, steps=None, leak=0.0):
    inputs = tf.TensorArray("float32", 4).unstack(tf.transpose(x, [1, 0, 2]))

    def step(time, h):
        total = inputs.read(time) @ k + h @ r
        return time + 1, tf.tanh(total + leak * h if leak else total)

    return tf.while_loop(lambda time, _: time < (steps or 4), step, (0, tf.zeros_like(x[:, 0])))[1]


def tanh_gelu(x, cubic=0.044715):
    return x * (0.5 * (1 + tf.tanh(np.sqrt(2 / np.pi) * (x + cubic * tf.pow(x, 3)))))


def rms(x, g):
    return g * (x * tf.math.rsqrt(tf.reduce_mean(x**2, -1, keepdims=True) + 1e-6))


K, KR, KB, GB = {"k": (4, 4)}, {"k": (4, 4), "r": (4, 4)}, {"k": (4, 4), "b": (4,)}, {"g": (4,), "b": (4,)}
BY_HAND = {
    "transposed kernel": ("Dense", K, lambda x, k: tf.matmul(x, k, transpose_b=True)),
    "einsum": ("EinsumDense", {"k": (4, 2, 3), "b": (2, 3)}, lambda x, k, b: tf.einsum("abc,cde->abde", x, k) + b),
    "layer norm": ("LayerNormalization", GB, lambda x, g, b: g * normalized(x, [-1]) + b),
    "instance norm": ("GroupNormalization", GB, lambda x, g, b: g * normalized(x, [1]) + b),
    "batch norm": ("BatchNormalization", GB, lambda x, g, b: tf.nn.batch_normalization(x, b, g, None, None, 0.1)),
    "rms norm": ("RMSNormalization", {"g": (4,)}, rms),
    "gelu": ("Activation", {}, tanh_gelu),
    "hard swish": ("Activation", {}, lambda x: x * tf.nn.relu6(x + 3) / 6),
    "leaky relu": ("LeakyReLU", {}, lambda x: tf.maximum(0.1 * x, x)),
    "loop": ("SimpleRNN", KR, scanned),
}
NEAR_MISSES = {
    "computed kernel": ("MatMul", K, lambda x, k: x[:, 0] @ (2 * k)),
    "bias along time": ("AddV2", KB, lambda x, k, b: x @ k + tf.reshape(b, (4, 1))),
    "product used twice": ("AddV2", KB, lambda x, k, b: [(y := x @ k) + b, tf.sin(y)]),
    "moments of other axes": ("Sqrt", GB, lambda x, g, b: g * normalized(x, [2], [1]) + b),
    "another cubic": ("Pow", {}, lambda x: tanh_gelu(x, 0.0447)),
    "steep leak": ("Maximum", {}, lambda x: tf.maximum(2 * x, x)),
    "reshape across the batch": ("Reshape", {}, lambda x: tf.reshape(x, (-1, 8))),
    "loop that stops early": ("TensorListFromTensor", KR, lambda x, k, r: scanned(x, k, r, steps=3)),
    "leaky loop": ("TensorListFromTensor", KR, lambda x, k, r: scanned(x, k, r, leak=0.1)),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_layer_written_by_hand(name, tmp_path, rng):
    kind, shapes, function = BY_HAND[name]
    layers, ops = lifted_function(function, tmp_path, rng, **shapes)
    assert ([node.kind for node in layers], ops) == ([kind], [])


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_ops(name, tmp_path, rng):
    op, shapes, function = NEAR_MISSES[name]
    assert op in lifted_function(function, tmp_path, rng, **shapes)[1]


def test_calls_with_the_same_weights_share_an_origin(tmp_path, rng):
    (first, other, again), _ = lifted_function(lambda x, k, r: x @ k @ r @ k, tmp_path, rng, **KR)
    assert first.origin == again.origin != other.origin


def test_dropout_that_always_runs_keeps_its_rate(tmp_path):
    with lifted(exported(lambda x: tf.nn.dropout(x, 0.3), [], (None, 4), tmp_path)) as graph:
        (node,) = layers_of(graph)
    assert (node.kind, node.attrs, node.kwargs, ops_of(graph)) == ("Dropout", {"rate": 0.3}, {"training": True}, [])


@pytest.mark.parametrize("model", zoo.parameters(*zoo.GRAPHS))
def test_the_zoos_layers_give_its_outputs(model):
    given, expected = model.example()
    with tf2torch.read(model.path) as checkpoint:
        program, feeds = op_graph(checkpoint, RecordingOptions(outputs=model.output_tensors)), {}
        for name, values in given.items():
            if name not in program.inputs and values.ndim:  # the example starts further in
                program.redirect({tensor_name(name): program.add_input(name, DTYPES[values.dtype.name], values.shape)})
            if name in program.inputs:
                feeds[program.inputs[name]] = values
        graph = lift(program)
        results = run(graph, feeds)
    assert not {"Conv2D", "MatMul", "FusedBatchNorm", "FusedBatchNormV3", "StatelessWhile"} & set(ops_of(graph))
    for name, wanted in zip(model.output_tensors or sorted(results), expected, strict=True):
        if wanted.dtype.kind == "f":
            assert relative_error(results[name], wanted) < 1e-4
        else:
            np.testing.assert_array_equal(np.asarray(results[name]).astype(wanted.dtype), wanted)
