"""What `map` says and offers when the two models do not simply fit."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from tf_keras import layers
from torch import nn
from torch.nn import functional

import tf2torch
from tests.inference.pairs import Port, mapped, saved
from tests.support import relative_error


def sequential(shape, *parts, dtype="float32"):
    return tf_keras.Sequential([tf_keras.Input(shape, dtype=dtype), *parts])


def said(original, port, folder, rng, **options):
    result = tf2torch.infer_mapping(saved(original, folder, rng), port, **options)
    assert not result
    return " ".join(str(result).split())


def test_a_tie_that_the_source_lacks_is_named(tmp_path, rng):
    original = sequential((5,), layers.Embedding(10, 4), layers.Dense(10, use_bias=False), dtype="int32")
    port = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    port[1].weight = port[0].weight
    assert "ties 1.weight to 0.weight" in said(original, port, tmp_path, rng, weights_only=True)


@pytest.mark.parametrize("hide", [lambda layer: [layer], lambda layer: {"stage": (layer.weight,)}])
def test_unregistered_layers_are_named(tmp_path, rng, hide):
    port = Port(None, head=nn.Linear(4, 2), hidden=hide(nn.Linear(3, 4)))
    port.order = [port.head]  # registered as well, and so no fault
    text = said(sequential((3,), layers.Dense(4), layers.Dense(2)), port, tmp_path, rng, weights_only=True)
    assert "plain list, tuple or dict: hidden." in text


@pytest.mark.parametrize(
    ("theirs", "ours", "switch"),
    [
        (lambda: layers.GroupNormalization(4), nn.InstanceNorm1d(4), "affine"),
        (layers.LayerNormalization, nn.LayerNorm(4, elementwise_affine=False), "elementwise_affine"),
        (layers.BatchNormalization, nn.BatchNorm1d(4, track_running_stats=False), "track_running_stats"),
        (layers.BatchNormalization, nn.BatchNorm1d(4, affine=False), "affine"),
    ],
)
def test_a_norm_without_its_weights_is_named(tmp_path, rng, theirs, ours, switch):
    text = said(sequential((6, 4), theirs()), nn.Sequential(ours), tmp_path, rng, weights_only=True)
    assert f"With {switch}=False" in text


@pytest.mark.parametrize(("choice", "kept"), [("start: 1", slice(1, None)), ("stop: 10", slice(10))])
def test_a_head_with_fewer_classes_is_offered_a_select(tmp_path, rng, choice, kept):
    original = sequential((3,), layers.Dense(4, "tanh"), layers.Dense(11))
    port = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 10))
    source = saved(original, tmp_path, rng)
    result = tf2torch.infer_mapping(source, port, weights_only=choice == "stop: 10")
    assert result.undecided == ("2",)
    lines = [line.replace("# - ", "- ") if choice in line else line for line in result.text.splitlines()]
    (tmp_path / "m.yaml").write_text("\n".join(lines))
    tf2torch.load_into(port, source, tmp_path / "m.yaml")
    x = torch.randn(2, 3)
    assert relative_error(port(x).detach(), original(x.numpy()).numpy()[:, kept]) < 1e-5


def test_a_fault_that_keeps_a_choice_open_is_diagnosed(tmp_path, rng):
    original = sequential((4, 4, 3), layers.Conv2D(2, 1, activation="relu"), layers.Flatten(), layers.Dense(3))
    port = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Sigmoid(), nn.Flatten(), nn.Linear(32, 3))
    result = tf2torch.infer_mapping(saved(original, tmp_path, rng), port)
    assert not result.complete
    assert "activation" in {finding.cause for finding in result.trial.mismatches}
    assert str(result.trial) in str(result)


def by_patches(self, x):
    return torch.einsum("nkp,okp->nop", functional.unfold(x, (3, 2)), self.weight).unflatten(2, (3, 3)) + self.bias


def by_windows(self, x):
    windows = x.unfold(2, 3, 1).unfold(3, 2, 1).flatten(-2)
    return (windows.unsqueeze(1) * self.weight).sum((2, -1)) + self.bias


@pytest.mark.parametrize(("run", "shape"), [(by_patches, (3, 18, 9)), (by_windows, (1, 3, 3, 3, 3, 6))])
def test_a_locally_connected_layer_is_found_in_any_order_of_axes(tmp_path, rng, run, shape):
    port = nn.Sequential(Port(run, weight=torch.zeros(shape), bias=torch.zeros(3, 3, 3)))
    mapped(sequential((5, 4, 3), layers.LocallyConnected2D(3, (3, 2))), port, tmp_path, rng)


def test_a_fused_lstm_is_known_by_its_op(tmp_path, rng):
    v1, x = tf.compat.v1, rng.normal(size=(4, 3, 5)).astype("float32")
    with tf.Graph().as_default(), v1.Session() as session:
        given, state, off = v1.placeholder("float32", x.shape, "x"), tf.zeros((3, 2)), tf.zeros(2)
        w, b = (
            v1.get_variable(f"encoder/{name}", initializer=rng.normal(size=shape).astype("float32"))
            for name, shape in (("kernel", (7, 8)), ("bias", (8,)))
        )
        unused = {"cs_prev": state, "h_prev": state, "wci": off, "wcf": off, "wco": off, "cell_clip": -1.0}
        output = tf.identity(tf.raw_ops.BlockLSTM(seq_len_max=np.int64(4), x=given, w=w, b=b, **unused).h, "out")
        session.run(v1.global_variables_initializer())
        expected, source = session.run(output, {given: x}), v1.train.Saver().save(session, str(tmp_path / "model"))
    port = Port(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(5, 2))
    assert tf2torch.infer_mapping(source, port, tmp_path / "m.yaml")
    tf2torch.load_into(port, source, tmp_path / "m.yaml")
    assert relative_error(port(torch.from_numpy(x)).detach(), expected) < 1e-5


def test_statistics_are_proven_by_the_layers_that_they_reach(tmp_path, rng):
    numbers, ids = tf_keras.Input((3,)), tf_keras.Input((), dtype="int32")
    joined = layers.Concatenate()([layers.Normalization()(numbers), layers.Embedding(7, 2)(ids)])
    original = tf_keras.Model([numbers, ids], layers.Dense(4)(joined))
    port = Port(
        lambda self, x, i: self.head(torch.cat([(x - self.mean) / self.std, self.table(i)], 1)),
        {"mean": torch.zeros(3), "std": torch.ones(3)},
        table=nn.Embedding(7, 2),
        head=nn.Linear(5, 4),
    )
    result = tf2torch.infer_mapping(saved(original, tmp_path, rng), port)
    assert result, str(result)
    assert "power: 0.5" in result.text
