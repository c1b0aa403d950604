"""Names that are deduced, against files that contradict the deduction or cannot prove it."""

import json
import zipfile

import h5py
import numpy as np
import pytest
import torch

import tf2torch
from tests.readers.test_keras import by_name, is_keras3, saved, weights_of
from tests.support import assert_same_bits, assert_same_tensors, randomise, write_mapping
from tf2torch.checkpoint.ema import with_ema
from tf2torch.cli import main
from tf2torch.readers.keras.config import parse_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def keras3():
    import keras

    keras.backend.clear_session()
    return keras


def chain(keras, *layers, shape=(3,)):
    x = y = keras.Input(shape)
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y)


def block(keras, inner, name="block", inputs=1):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__(name=name)
            self.inner = inner

        def call(self, x):
            return self.inner(*[x] * inputs)

        def get_config(self):
            return {"name": name}

    return Block()


def unzipped(model, folder):
    model.save(str(folder / "m.keras"))
    zipfile.ZipFile(folder / "m.keras").extractall(folder / "m")
    return folder / "m"


def test_tensorflow_2_13_counts_each_layer_twice(shared):
    with tf2torch.read(shared / "cases/files/keras_213_wrong_layer/named_tf213.keras") as checkpoint:
        assert [checkpoint[f"fc{number}/kernel"][0, 0] for number in (1, 2, 3)] == [1, 2, 3]
        assert checkpoint["dense_4/kernel"][0, 0] == 3
        assert checkpoint.notes == []
    with tf2torch.read(shared / "cases/files/keras_213_wrong_layer/tf213.keras") as checkpoint:
        assert [checkpoint[f"{name}/kernel"][0, 0] for name in ("dense", "dense_1", "dense_2")] == [0, 1, 2]


def test_shapes_that_contradict_the_config_take_its_names_away(rng, tmp_path):
    import tf_keras

    first, second = tf_keras.layers.Dense(2, name="dense_1"), tf_keras.layers.Dense(4, name="fc")
    folder = unzipped(randomise(chain(tf_keras, first, second), rng), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["config"]["layers"].reverse()
    (folder / "config.json").write_text(json.dumps(config))
    with tf2torch.read(folder) as checkpoint:
        assert_same_tensors(weights_of(checkpoint), by_name({"dense": first, "unnamed_dense_1": second}))
        assert "dense_1/kernel" not in checkpoint
        assert "stores no layer names" in checkpoint.notes[0]


def test_a_namesake_is_not_taken_for_a_shared_layer(keras, rng, tmp_path):
    inner, outer, tied = (keras.layers.Dense(3, name=name) for name in ("fc", "fc", "tied"))
    model = chain(keras, keras.Sequential([keras.Input((3,)), inner], name="inner"), block(keras, tied), outer, tied)
    with saved(randomise(model, rng), tmp_path / "m.keras") as checkpoint:
        assert_same_bits(checkpoint["fc/bias" if is_keras3(model) else "dense/bias"], outer.get_weights()[1])
        assert "tied/bias" not in weights_of(checkpoint)


def test_a_layer_added_twice_to_a_sequential(keras3, rng, tmp_path):
    a, b, c = (keras3.layers.Dense(3, name=name) for name in "abc")
    folder = unzipped(randomise(keras3.Sequential([keras3.Input((3,)), a, a, b, c]), rng), tmp_path)
    with h5py.File(folder / "model.weights.h5", "r+") as file:  # as before Keras stored names
        file.visititems(lambda _, item: item.attrs.clear())
    with tf2torch.read(folder) as checkpoint:
        assert_same_tensors(weights_of(checkpoint), by_name({"a": a, "b": b, "c": c}))


def test_a_counter_does_not_take_the_name_of_an_attribute(keras3, rng, tmp_path):
    class Net(keras3.Model):
        def __init__(self):
            super().__init__()
            self.dense_1, self.out = keras3.layers.Dense(3), keras3.layers.Dense(3)

        def call(self, x):
            return self.out(self.dense_1(x))

    model = Net()
    model(np.ones((1, 3), "float32"))
    randomise(model, rng).save_weights(tmp_path / "m.weights.h5")
    with h5py.File(tmp_path / "m.weights.h5", "r+") as file:
        file.visititems(lambda _, item: item.attrs.clear())
    with tf2torch.read(tmp_path / "m.weights.h5") as checkpoint:
        assert_same_bits(checkpoint["dense_1/kernel"], model.dense_1.get_weights()[0])
        assert_same_bits(checkpoint["unnamed_dense_1/kernel"], model.out.get_weights()[0])


@pytest.mark.parametrize("file", ["m.weights.h5", "m.keras"])
def test_an_own_class_under_a_built_in_name(keras3, rng, tmp_path, file):
    class LayerNormalization(keras3.layers.Layer):
        def build(self, shape):
            self.beta, self.gamma = (self.add_weight(name=name, shape=shape[-1:]) for name in ("beta", "gamma"))

        def call(self, x):
            return x * self.gamma + self.beta

    for norm in (LayerNormalization(), keras3.layers.LayerNormalization(name="layer_normalization")):
        model = randomise(chain(keras3, block(keras3, norm) if file == "m.keras" else norm, shape=(32,)), rng)
        scope = "block/layer_normalization" if file == "m.keras" else "layer_normalization"
        with saved(model, tmp_path / file) as checkpoint:
            if isinstance(norm, LayerNormalization):
                assert list(checkpoint) == [f"{scope}/vars/0", f"{scope}/vars/1"]
                assert f"{scope}/gamma" not in checkpoint
                assert "taken to be your own" in checkpoint.notes[-1]
            else:
                assert_same_tensors(weights_of(checkpoint), by_name({scope: norm}))
                assert "does not prove" in checkpoint.notes[-1]


@pytest.mark.parametrize(
    ("entry", "built_in"),
    [
        ({"class_name": "Dense", "module": "keras.layers"}, True),
        ({"class_name": "Custom>Dense"}, False),
        ({"class_name": "Dense", "module": "project.ops"}, False),
    ],
)
def test_whose_class_a_config_names(entry, built_in):
    config = parse_config({**entry, "config": {}})
    assert (config.kind, config.built_in) == ("dense", built_in)


@pytest.mark.parametrize("file", ["m.weights.h5", "m.keras"])
def test_batch_renormalisation(keras, rng, tmp_path, file):
    bn = keras.layers.BatchNormalization(renorm=True, name="batch_normalization")
    with saved(randomise(chain(keras, bn), rng), tmp_path / file) as checkpoint:
        assert_same_tensors(weights_of(checkpoint), by_name({bn.name: bn}))
        assert_same_bits(checkpoint[f"{bn.name}/vars/1"], bn.beta.numpy())


def test_a_name_does_not_make_a_class(keras3, rng, tmp_path):
    layers = keras3.layers
    mha, fc = layers.MultiHeadAttention(2, 3, name="attention"), layers.Dense(3, name="attention")
    bn = layers.BatchNormalization(center=False, name="normalization")
    lstm = layers.LSTM(2, name="gru")
    blocks = block(keras3, mha, "a", inputs=2), block(keras3, fc, "b"), block(keras3, bn, "c"), block(keras3, lstm, "d")
    with saved(randomise(chain(keras3, *blocks, shape=(2, 3)), rng), tmp_path / "m.keras") as checkpoint:
        for path, values in by_name({"a/attention/key": mha._key_dense, "b/attention": fc, "d/gru": lstm}).items():
            assert_same_bits(checkpoint[path], values)
        assert_same_bits(checkpoint["a/attention/key/vars/0"], mha._key_dense.kernel.numpy())
        assert "b/attention/scale" not in checkpoint
        assert "c/normalization/mean" not in checkpoint


def test_tensors_know_their_layers_settings(keras, tmp_path):
    model = chain(keras, keras.layers.GRU(2, name="gru"), keras.layers.Dense(4, name="fc"), shape=(1, 3))
    with saved(model, tmp_path / "m.keras") as checkpoint:
        assert [checkpoint.tensors[f"{name}/kernel"].settings["units"] for name in ("gru", "fc")] == [2, 4]


def test_a_layer_unfrozen_inside_a_frozen_model(keras3, rng, tmp_path):
    a, b, head = (keras3.layers.Dense(3, name=name) for name in ("a", "b", "head"))
    base = keras3.Sequential([keras3.Input((3,)), a, b], name="base")
    base.trainable = False
    b.trainable = True
    model = chain(keras3, base, head)
    model.compile(keras3.optimizers.Adam(use_ema=True), "mse", run_eagerly=True)
    model.train_on_batch(rng.normal(size=(4, 3)), rng.normal(size=(4, 3)))
    paths = [f"{layer}/{weight}" for layer in ("base/b", "head") for weight in ("kernel", "bias")]
    with saved(model, tmp_path / "m.keras") as checkpoint:
        for path, shadow in zip(paths, model.optimizer._model_variables_moving_average, strict=True):
            assert_same_bits(with_ema(checkpoint)[path], shadow.numpy())


@pytest.mark.parametrize("name", [None, "mine"])
def test_a_schedule_free_optimizer_does_not_pass_for_adamw(keras3, rng, tmp_path, name):
    model = chain(keras3, keras3.layers.Dense(20, name="fc"), shape=(30,))
    model.compile(keras3.optimizers.ScheduleFreeAdamW(name=name), "mse", run_eagerly=True)
    model.train_on_batch(rng.normal(size=(4, 30)), rng.normal(size=(4, 20)))
    model.save_weights(tmp_path / "m.weights.h5")
    net = torch.nn.ModuleDict({"fc": torch.nn.Linear(30, 20)})
    mapping = write_mapping(tmp_path, "rules: [{from: fc, to: fc, layer: dense}]")
    with pytest.raises(tf2torch.Tf2TorchError, match=r"(?i)schedule-?free.*fresh optimizer"):
        tf2torch.load_optimizer(torch.optim.AdamW(net.parameters()), net, tmp_path / "m.weights.h5", mapping)


def test_map_takes_a_subclassed_models_kernel_and_bias_together(keras, rng, tmp_path, monkeypatch):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = keras.layers.Conv2D(4, 3, name="conv"), keras.layers.Dense(5, name="fc")
            self.out = keras.layers.Dense(2, name="out")

        def call(self, x):
            return self.out(self.fc(self.conv(x)))

    model = Net()
    model(np.ones((1, 4, 4, 3), "float32"))
    randomise(model, rng).save_weights(str(tmp_path / "m.weights.h5"))
    (tmp_path / "subclassed_twin.py").write_text(
        "from torch import nn\n"
        "def make():\n"
        "    return nn.ModuleDict({'conv': nn.Conv2d(3, 4, 3), 'fc': nn.Linear(4, 5), 'out': nn.Linear(5, 2)})\n"
    )
    monkeypatch.chdir(tmp_path)
    assert main(["migrate", "m.weights.h5", "--model", "subclassed_twin.py:make", "--weights-only", "-o", "o.pt"]) == 0
    state = torch.load("o.pt")
    for name in ("conv", "fc", "out"):
        assert_same_bits(state[f"{name}.bias"].numpy(), getattr(model, name).get_weights()[1])
    assert_same_bits(state["out.weight"].numpy(), model.out.get_weights()[0].T)
