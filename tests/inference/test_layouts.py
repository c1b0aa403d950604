"""Ports that hold the same weights in other layers, orders or shapes."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from tf_keras import layers
from torch import nn
from torch.nn import functional

import tf2torch
from tests.inference.pairs import Port, assert_same_outputs, mapped, saved


def model(shape, function, dtype="float32"):
    given = tf_keras.Input(shape, dtype=dtype)
    return tf_keras.Model(given, function(given))


def attend(q, k, v):
    """On (batch, time, heads, size)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def tf_attend(q, k, v):
    weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5)
    return tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, v), (-1, q.shape[1], q.shape[2] * q.shape[3]))


FUSED = {
    "qkv": lambda x: x.unflatten(-1, (3, 2, 4)).unbind(2),
    "kvq": lambda x: [x.unflatten(-1, (3, 2, 4))[:, :, n] for n in (2, 0, 1)],
    "by head": lambda x: x.unflatten(-1, (2, 3, 4)).unbind(3),
}


def tf_fused(x, layout):
    fused = layers.Dense(24, name="qkv")(x)
    shape, axis = ((-1, 5, 2, 3, 4), 3) if layout == "by head" else ((-1, 5, 3, 2, 4), 2)
    return layers.Dense(8, name="out")(tf_attend(*tf.unstack(tf.reshape(fused, shape), axis=axis)))


@pytest.mark.parametrize("theirs", ["attention", "qkv", "by head"])
@pytest.mark.parametrize("ours", [*FUSED, "separate", "attention"])
def test_fused_projections(tmp_path, rng, theirs, ours):
    if theirs == "attention":
        original = model((5, 8), lambda x: layers.MultiHeadAttention(2, 4)(x, x))
    else:
        original = model((5, 8), lambda x: tf_fused(x, theirs))
    if ours == "attention":
        port = Port(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2, batch_first=True))
    elif ours == "separate":
        linears = {name: nn.Linear(8, 8) for name in "abcd"}
        port = Port(lambda m, x: m.a(attend(*(f(x).unflatten(-1, (2, 4)) for f in (m.c, m.d, m.b)))), **linears)
    else:
        port = Port(lambda m, x: m.a(attend(*FUSED[ours](m.b(x)))), a=nn.Linear(8, 8), b=nn.Linear(8, 24))
    mapped(original, port, tmp_path, rng, name="saved")


def test_cross_attention_with_other_widths(tmp_path, rng):
    query, memory = tf_keras.Input((5, 8)), tf_keras.Input((7, 6))
    original = tf_keras.Model([query, memory], layers.MultiHeadAttention(2, 4)(query, memory))
    attention = nn.MultiheadAttention(8, 2, kdim=6, vdim=6, batch_first=True)
    mapped(original, Port(lambda m, x, y: m.a(x, y, y)[0], a=attention), tmp_path, rng)


def test_separable_convolution_as_two_plain_ones(tmp_path, rng):
    original = model((6, 6, 3), lambda x: layers.SeparableConv2D(5, 3, depth_multiplier=2)(x))
    result = mapped(original, nn.Sequential(nn.Conv2d(3, 6, 3, groups=3), nn.Conv2d(6, 5, 1)), tmp_path, rng)
    assert "separable_conv" in result.text


def test_dense_as_convolution_and_back(tmp_path, rng):
    def run(m, x):
        x = m.patches(x)
        return x * m.gate(m.squeeze(x.mean((2, 3), keepdim=True)).flatten(1))[..., None, None]

    def original(x):
        x = layers.Conv2D(6, 2, 2)(x)
        squeezed = layers.Dense(3)(layers.GlobalAveragePooling2D(keepdims=True)(x))
        return layers.Multiply()([x, layers.Conv2D(6, 1)(squeezed)])

    port = Port(run, patches=nn.Conv2d(4, 6, 2, 2), squeeze=nn.Conv2d(6, 3, 1), gate=nn.Linear(3, 6))
    mapped(model((4, 4, 4), original), port, tmp_path, rng)


@pytest.mark.parametrize("channels_first", [True, False])
def test_flatten_and_reshape(tmp_path, rng, channels_first):
    def run(m, x):
        x = m.down(x)
        if channels_first:
            return m.up(m.grow(m.code(x.flatten(1))).view(-1, 5, 2, 3))
        return m.up(m.grow(m.code(x.movedim(1, -1).flatten(1))).view(-1, 2, 3, 5).movedim(-1, 1))

    steps = [layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(7), layers.Dense(30), layers.Reshape((2, 3, 5))]
    original = tf_keras.Sequential([tf_keras.Input((5, 6, 2)), *steps, layers.Conv2DTranspose(2, 2, 2)])
    linears = {"code": nn.Linear(48, 7), "grow": nn.Linear(7, 30)}
    port = Port(run, down=nn.Conv2d(2, 4, 3), up=nn.ConvTranspose2d(5, 2, 2, 2), **linears)
    assert ("flatten" in mapped(original, port, tmp_path, rng).text) == channels_first


def test_norms_on_a_flattened_axis(tmp_path, rng):
    steps = [layers.Conv2D(4, 3), layers.Flatten(), layers.BatchNormalization(), layers.Dense(7, "tanh")]
    steps += [layers.Dense(30), layers.BatchNormalization(), layers.ReLU(), layers.Reshape((2, 3, 5))]
    original = tf_keras.Sequential([tf_keras.Input((5, 6, 2)), *steps, layers.Conv2DTranspose(2, 2, 2)])
    down = [nn.Conv2d(2, 4, 3), nn.Flatten(), nn.BatchNorm1d(48, 1e-3), nn.Linear(48, 7), nn.Tanh()]
    up = [nn.Linear(7, 30, bias=False), nn.BatchNorm1d(30, 1e-3), nn.ReLU(), nn.Unflatten(1, (5, 2, 3))]
    mapped(original, nn.Sequential(*down, *up, nn.ConvTranspose2d(5, 2, 2, 2)), tmp_path, rng)


class Tokens(layers.Layer):
    def build(self, shape):
        self.token = self.add_weight("token", (1, 1, shape[-1]))
        self.table = self.add_weight("table", (shape[1] + 1, shape[-1]))
        self.scale = self.add_weight("layer_scale", shape[-1:])
        self.mix = self.add_weight("mix", (shape[-1], shape[-1]))

    def call(self, x):
        x = tf.concat([tf.tile(self.token, (tf.shape(x)[0], 1, 1)), x], 1) + self.table
        return tf.tanh(x * self.scale) @ self.mix


def test_bare_parameters_and_own_buffers(tmp_path, rng):
    def run(m, x):
        x = torch.cat([m.d.expand(len(x), 1, -1), m.embed(x)], 1) + m.c
        return m.head(functional.linear((x * m.b).tanh() * m.mask[:5, :6] * m.one, m.a))

    original = model((4, 3), lambda x: layers.Dense(2)(Tokens()(layers.Dense(6)(x))))
    bare = {"a": torch.zeros(6, 6), "b": torch.zeros(6), "c": torch.zeros(1, 5, 6), "d": torch.zeros(6)}
    buffers = {"mask": torch.ones(9, 9), "one": torch.tensor(1.0)}
    result = mapped(
        original, Port(run, buffers, embed=nn.Linear(3, 6), head=nn.Linear(6, 2), **bare), tmp_path, rng, name="saved"
    )
    assert "keep: [mask]" in result.text


class Tied(layers.Layer):
    def build(self, shape):
        self.table, self.mix = self.add_weight("table", (11, 4)), layers.Dense(4, "tanh")
        self.offsets = self.add_weight("output_bias", (11,))

    def call(self, ids):
        return tf.matmul(self.mix(tf.gather(self.table, ids)), self.table, transpose_b=True) + self.offsets


def test_tied_embedding(tmp_path, rng):
    port = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 11))
    port[3].weight = port[0].weight
    mapped(model((3,), Tied(), "int32"), port, tmp_path, rng, ids=11, name="saved")


def test_many_parallel_branches(tmp_path, rng):
    order = rng.permutation(7).tolist()
    original = model((3,), lambda x: layers.Concatenate()([layers.Dense(2)(layers.Dense(4, "tanh")(x)) for _ in order]))
    experts = nn.ModuleList(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)) for _ in order)

    def run(m, x):
        results = [expert(x) for expert in m.experts]
        return torch.cat([results[number] for number in order], 1)

    mapped(original, Port(run, experts=experts), tmp_path, rng)


def test_recurrent_directions_as_separate_modules(tmp_path, rng):
    def run(m, x):
        backward = m.a(x.flip(1))[0].flip(1)
        return m.head(torch.cat([m.b(x)[0], backward], -1))

    original = model((5, 3), lambda x: layers.Dense(2)(layers.Bidirectional(layers.GRU(4, return_sequences=True))(x)))
    cells = {name: nn.GRU(3, 4, batch_first=True) for name in "ab"}
    mapped(original, Port(run, head=nn.Linear(8, 2), **cells), tmp_path, rng)


def test_a_bias_that_only_torch_has_is_zero(tmp_path, rng):
    original = model((3,), lambda x: layers.Dense(2)(layers.Dense(4, use_bias=False)(x)))
    mapped(original, nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), tmp_path, rng)


@pytest.mark.parametrize("names", [("W", "b"), ("kernel", "bias"), ("weights", "offset")])
def test_tf1_variables_at_the_root(tmp_path, rng, names):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        w, b = (v1.Variable(rng.normal(size=s), name=n) for n, s in zip(names, [(4, 3), (3,)], strict=True))
        tf.identity(v1.placeholder("float64", (2, 4)) @ w + b, "y")
        session.run(v1.global_variables_initializer())
        source = v1.train.Saver().save(session, str(tmp_path / "model"))
    result = tf2torch.infer_mapping(source, nn.Sequential(nn.Linear(4, 3)))
    assert result and result.report, str(result)


def test_tf1_variables_without_names(tmp_path, rng):
    v1, x = tf.compat.v1, rng.normal(size=(2, 5, 5, 2)).astype("float32")
    with tf.Graph().as_default(), v1.Session() as session:
        shapes = [(3, 3, 2, 4), (4,), (36, 6), (6,), (6, 6), (6,)]
        w1, b1, w2, b2, w3, b3 = (v1.Variable(rng.normal(size=shape).astype("float32")) for shape in shapes)
        image = v1.placeholder("float32", x.shape)
        hidden = tf.reshape(tf.nn.relu(tf.nn.conv2d(image, w1, 1, "VALID") + b1), (-1, 36))
        output = tf.nn.relu(hidden @ w2 + b2) @ w3 + b3
        session.run(v1.global_variables_initializer())
        expected, source = session.run(output, {image: x}), v1.train.Saver().save(session, str(tmp_path / "model"))
    port = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 6), nn.ReLU(), nn.Linear(6, 6))
    result = tf2torch.infer_mapping(source, port, tmp_path / "m.yaml")
    assert result, str(result)
    tf2torch.load_into(port, source, tmp_path / "m.yaml")
    np.testing.assert_allclose(port(torch.from_numpy(x).movedim(-1, 1)).detach(), expected, rtol=1e-4, atol=1e-4)


def test_flattened_features_joined_with_others(tmp_path, rng):
    image, extra = tf_keras.Input((4, 5, 2)), tf_keras.Input((6,))
    joined = layers.Concatenate()([layers.Dense(7)(extra), layers.Flatten()(layers.Conv2D(3, 3)(image))])
    members = {"conv": nn.Conv2d(2, 3, 3), "side": nn.Linear(6, 7), "head": nn.Linear(25, 2)}
    port = Port(lambda m, x, y: m.head(torch.cat([m.side(y), m.conv(x).flatten(1)], 1)), **members)
    result = mapped(tf_keras.Model([image, extra], layers.Dense(2)(joined)), port, tmp_path, rng)
    assert "flatten_start: 7" in result.text


def test_recurrent_layer_after_a_reshape(tmp_path, rng):
    steps = [layers.Conv2D(3, 3), layers.Reshape((4, 6)), layers.GRU(5, return_sequences=True)]
    members = {"conv": nn.Conv2d(2, 3, 3), "gru": nn.GRU(6, 5, batch_first=True)}
    port = Port(lambda m, x: m.gru(m.conv(x).transpose(1, 2).flatten(2))[0], **members)
    mapped(tf_keras.Sequential([tf_keras.Input((6, 4, 2)), *steps]), port, tmp_path, rng)


def test_text_convolution_as_wide_as_a_word(tmp_path, rng):
    steps = [layers.Embedding(11, 4), layers.Conv1D(5, 3), layers.GlobalMaxPooling1D()]
    members = {"table": nn.Embedding(11, 4), "conv": nn.Conv2d(1, 5, (3, 4))}
    port = Port(lambda m, x: m.conv(m.table(x)[:, None]).amax((2, 3)), **members)
    mapped(tf_keras.Sequential([tf_keras.Input((7,), dtype="int32"), *steps]), port, tmp_path, rng, ids=11)


@pytest.mark.parametrize("power", [1, 0.5])
def test_input_statistics_fill_the_models_buffers(tmp_path, rng, power):
    original = tf_keras.Sequential([tf_keras.Input((3,)), layers.Normalization(), layers.Dense(2)])
    source = saved(original, tmp_path, rng)
    buffers = {"a": torch.ones(3), "b": torch.zeros(3)}
    port = Port(lambda m, x: m.fc((x - m.b) / m.a**power), buffers, fc=nn.Linear(3, 2))
    assert tf2torch.infer_mapping(source, port, tmp_path / "m.yaml")
    assert_same_outputs(tf_keras.models.load_model(source), port, source, tmp_path / "m.yaml", rng)


def test_one_of_two_equal_heads_stays_undecided(tmp_path, rng):
    original = model((3,), lambda x: [layers.Dense(2)(hidden) for hidden in [layers.Dense(4, "tanh")(x)] * 2])
    port = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    result = tf2torch.infer_mapping(saved(original, tmp_path, rng), port)
    assert not result and any(key.startswith("2") for key in result.undecided)


@pytest.mark.parametrize("are_joined", [False, True])
def test_named_heads_returned_in_the_other_order(tmp_path, rng, are_joined):
    """Apart, their names tell them apart. Joined, the values contradict the names, and neither may win."""
    theirs, ours = (layers.Concatenate(), lambda heads: torch.cat(heads, 1)) if are_joined else (list, list)
    original = model((3,), lambda x: theirs([layers.Dense(2, name=name)(x) for name in ("mean", "spread")]))
    port = Port(lambda m, x: ours([m.spread(x), m.mean(x)]), mean=nn.Linear(3, 2), spread=nn.Linear(3, 2))
    result = tf2torch.infer_mapping(saved(original, tmp_path, rng), port)
    assert set(result.undecided) == ({"mean", "spread"} if are_joined else set())
    assert are_joined or "- {from: mean, to: mean," in result.text


def test_rows_that_make_up_for_a_transposed_output_are_reported(rng, tmp_path):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(9), keras.layers.Reshape((3, 3))])
    model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    model.save(tmp_path / "m.keras")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 9)

        def forward(self, x):
            return self.fc(x).view(-1, 3, 3).mT

    inference = tf2torch.infer_mapping(tmp_path / "m.keras", Net())
    assert any("the rows of fc were reordered" in note for note in inference.notes)
