"""Kernels that a graph normalises or scales before it uses them."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import tf2torch
from tests.support import migrated, relative_error, save_named, write_mapping
from tf2torch.graph.computed import find_computed
from tf2torch.importers.dispatch import op_graph

v1 = tf.compat.v1
SHAPE = (3, 3, 2, 4)
X = np.random.default_rng(1).normal(size=(2, 5, 5, 2)).astype("float32")


def spectral(var, iterations=1, vector="outputs"):
    kernel = var("w", SHAPE)
    matrix = tf.reshape(kernel, [-1, 4])
    turned = matrix if vector == "outputs" else tf.transpose(matrix)
    u = var("u", (1, turned.shape[1]))
    for _ in range(iterations):
        v = tf.math.l2_normalize(tf.matmul(u, turned, transpose_b=True))
        u = v @ turned / (tf.norm(v @ turned) + 1e-12)
    sigma = tf.stop_gradient(v) @ turned @ tf.transpose(tf.stop_gradient(u))
    return tf.reshape(matrix / sigma, tf.shape(kernel))


def by_square_root(var):
    v = var("V", SHAPE)
    return v * (
        tf.reshape(var("g", (4,)), [1, 1, 1, 4]) / tf.sqrt(tf.reduce_sum(v**2, [0, 1, 2], keepdims=True) + 1e-8)
    )


KERNELS = {
    "weight norm": lambda var: tf.math.l2_normalize(var("v", SHAPE), [0, 1, 2]) * var("g", (4,)),
    "weight norm by a square root": by_square_root,
    "weight norm of inputs": lambda var: tf.math.l2_normalize(var("v", SHAPE), [0, 1, 3]) * var("g", (2, 1)),
    "spectral norm": spectral,
    "spectral norm in three steps": lambda var: spectral(var, 3, "inputs") * 0.5,
    "equalised": lambda var: var("weight", SHAPE) * (2**0.5 / 18**0.5),
    "plain": lambda var: var("kernel", SHAPE),
}


def save(folder, *kernels, bias=lambda value: value):
    """A TF1 checkpoint of a convolution for each kernel, side by side. Returns its output, channels first."""
    rng = np.random.default_rng(0)
    with tf.Graph().as_default(), v1.Session() as session:
        x, total = v1.placeholder("float32", (None, 5, 5, 2)), []
        for number, kernel in enumerate(kernels):

            def var(name, shape, scope=f"conv{number}"):
                return v1.get_variable(f"{scope}/{name}", initializer=rng.normal(size=shape).astype("float32"))

            total.append(tf.nn.bias_add(tf.nn.conv2d(x, kernel(var), 1, "VALID"), bias(var("bias", (4,)))))
        y = total[0] if len(total) == 1 else tf.tanh(total[0]) + total[1]
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(folder / "ck/model.ckpt"))
        return np.moveaxis(session.run(y, {x: X}), -1, 1)


def ported(folder, model, wanted):
    summary = tf2torch.migrate(folder / "ck", output=folder / "net.pt", model=model)
    assert summary.verified, summary
    model.load_state_dict(torch.load(folder / "net.pt"))
    with torch.no_grad():
        assert relative_error(model.eval()(torch.tensor(X).movedim(-1, 1)), wanted) < 1e-5
    return str(summary)


@pytest.mark.parametrize("name", list(KERNELS)[:-1])
def test_they_are_folded_for_a_plain_layer(name, tmp_path):
    wanted = save(tmp_path, KERNELS[name], bias=lambda value: value * 0.01 + 1)
    assert "Folded" in ported(tmp_path, nn.Sequential(nn.Conv2d(2, 4, 3)), wanted)


@pytest.mark.parametrize("name", ["weight norm", "spectral norm", "equalised"])
def test_a_port_has_the_folded_weight(name, tmp_path):
    save(tmp_path, KERNELS[name])
    result = tf2torch.port(tmp_path / "ck", tmp_path / "port")
    assert result and result.report, result
    assert any("Folded" in note for note in result.notes)
    assert len(tf2torch.read(tmp_path / "port/model.safetensors")) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "wrap", "key", "stored"),
    [
        ("weight norm", parametrizations.weight_norm, "parametrizations.weight.original1", "v"),
        ("weight norm", nn.utils.weight_norm, "weight_v", "v"),
        ("spectral norm", parametrizations.spectral_norm, "parametrizations.weight.original", "w"),
        ("spectral norm", nn.utils.spectral_norm, "weight_orig", "w"),
        ("weight norm of inputs", parametrizations.weight_norm, None, None),
        ("plain", parametrizations.spectral_norm, "parametrizations.weight.original", "kernel"),
    ],
)
def test_they_fill_torchs_own_parametrisation(name, wrap, key, stored, tmp_path):
    wanted, model = save(tmp_path, KERNELS[name]), nn.Sequential(wrap(nn.Conv2d(2, 4, 3)))
    text = ported(tmp_path, model, wanted)
    assert ("would rescale" in text) == (name == "plain")
    if key:
        kernel = tf2torch.read(tmp_path / "ck")[f"conv0/{stored}"]
        assert np.array_equal(model[0].state_dict()[key], kernel.transpose(3, 2, 0, 1))


class Equalised(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight * (2**0.5 / 18**0.5), self.bias)


class Pair(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first(2, 4, 3), second(2, 4, 3)

    def forward(self, x):
        return self.first(x).tanh() + self.second(x)


@pytest.mark.parametrize("second", [Equalised, nn.Conv2d])
def test_a_torch_layer_that_scales_its_own_weight_gets_the_stored_one(second, tmp_path):
    wanted = save(tmp_path, KERNELS["equalised"], KERNELS["equalised"])
    assert ("Folded" in ported(tmp_path, Pair(Equalised, second), wanted)) == (second is nn.Conv2d)


def test_two_layers_with_torchs_older_spectral_norm(tmp_path):
    def normalised(*sizes):
        return nn.utils.spectral_norm(nn.Conv2d(*sizes))

    assert "Filled" in ported(tmp_path, Pair(normalised, normalised), save(tmp_path, spectral, spectral))


def test_a_weight_with_two_uses_is_not_folded(tmp_path):
    shared = []

    def scaled(var):
        shared.append(var("w", SHAPE))
        return shared[0] * 2

    save(tmp_path, scaled, lambda var: shared[0], bias=tf.exp)
    with tf2torch.read(tmp_path / "ck") as checkpoint:
        assert find_computed(op_graph(checkpoint), checkpoint) == []


def test_keras_spectral_normalisation_is_in_the_kernel_already(tmp_path, rng):
    import keras

    layer = keras.layers.SpectralNormalization(keras.layers.Conv2D(4, 3, bias_initializer="random_normal"))
    model = keras.Sequential([keras.Input((5, 5, 2)), layer])
    model(X, training=True)
    model.save(tmp_path / "m.keras")
    summary = tf2torch.migrate(
        tmp_path / "m.keras", output=tmp_path / "net.pt", model=nn.Sequential(nn.Conv2d(2, 4, 3))
    )
    assert summary.verified, summary


def test_a_large_weight_is_computed_piece_by_piece(tmp_path, rng):
    v, g = rng.normal(size=(3000, 1500)).astype("float32"), rng.normal(size=1500).astype("float32")
    text = 'computed: {v: {weight_norm: g}}\nrules: [{from: v, to: w, ops: [{rearrange: "i o -> o i"}]}]'
    weight = migrated(save_named(tmp_path / "m", {"v": v, "g": g}), text)["w"]
    assert relative_error(weight.T, v * g / np.linalg.norm(v.astype("float64"), axis=0)) < 1e-7


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("computed: {v: {weight_norm: g}}\nrules: [{from: v, to: w}, {from: g, to: g}]", "also folded into v"),
        ("computed: {v: {weight_norm: h}}\nrules: [{from: v, to: w}]", "names h"),
        ("computed: {v: {weight_norm: g, axis: 0}}\nrules: [{from: v, to: w}]", "does not fit"),
        ("computed: {v: {iterations: 2}}\nrules: [{from: v, to: w}]", "needs `spectral_norm`"),
        ("computed: {v: {weight_norm: g, scale: 1e300}}\nrules: [{from: v, to: w}]", "not finite"),
    ],
)
def test_refusals(text, words, cli, tmp_path):
    source = save_named(tmp_path / "m", {"v": np.ones((3, 2), "float32"), "g": np.ones(2, "float32")})
    assert words in cli("migrate", source, "--mapping", write_mapping(tmp_path, text)).err


def test_an_optimizers_state_is_not_given_to_a_folded_weight(tmp_path):
    source, model = save_named(tmp_path / "m", {"w": np.ones((2, 2), "float32")}), nn.Linear(2, 2, bias=False)
    mapping = write_mapping(tmp_path, "computed: {w: {scale: 2}}\nrules: [{from: w, to: weight}]")
    with pytest.raises(tf2torch.MappingError, match="Start a new optimizer"):
        tf2torch.load_optimizer(torch.optim.Adam(model.parameters()), model, source, mapping)
