import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import tf2torch
from tests.frontends.recorded import assert_all_linked, assert_outputs, inputs_of, notes_of, ops_of, recorded
from tests.support import randomise, save_objects
from tf2torch import Tf2TorchError


def cnn(keras, side=8):
    layers = keras.layers
    image = keras.Input((side, side, 3), name="image")
    x = layers.Conv2D(4, 3, strides=2, padding="same", name="conv")(layers.ZeroPadding2D(1)(image))
    x = layers.ReLU()(layers.BatchNormalization(epsilon=0.002, momentum=0.9, name="bn")(x))
    return keras.Model(image, layers.Dense(5, name="fc")(layers.GlobalAveragePooling2D()(x)))


def subclassed(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.drop, self.second = keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(4)

        def call(self, x, training=True):
            return {"scores": self.second(self.drop(self.first(x), training=training))}

    model = Net()
    model(np.zeros((1, 4), "float32"))
    return model


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "export"])
def test_a_saved_model_is_recorded_without_its_code(keras, rng, tmp_path, name):
    model, source = randomise(cnn(keras), rng), tmp_path / name
    (model.export if name == "export" else model.save)(str(source))
    trace = recorded(source, tmp_path)
    assert list(trace.graph.inputs) == ["image"]
    assert_outputs(trace, model(inputs_of(trace)[0]))
    assert_all_linked(trace, source)
    (pad,), (conv,) = ops_of(trace, "Pad"), ops_of(trace, "Conv2D")
    assert pad.constants == [[0, 0, 1, 1, 1, 1, 0, 0]]
    assert (conv.inputs, conv.settings["padding"], conv.settings["strides"]) == (pad.outputs, "SAME", [1, 2, 2, 1])
    with tf2torch.read(source) as checkpoint:
        assert conv.weights == [checkpoint.find("conv/kernel").path]
        gamma = checkpoint.find("bn/gamma").path
    norm = next(op for op in trace.ops if gamma in op.weights)
    assert (norm.settings.get("epsilon") or norm.constants[0][0]) == pytest.approx(0.002)
    assert len(norm.outputs) == 1
    if name != "export":
        assert trace.weights[gamma].settings == {"momentum": 0.9, "epsilon": 0.002}


def test_ids_masks_and_recurrent_layers(keras, rng, tmp_path):
    ids, mask = keras.Input((None,), name="words"), keras.Input((None,), dtype="bool", name="keep")
    x = keras.layers.Embedding(9, 4)(ids)
    x = keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True))(x, mask=mask)
    model = randomise(keras.Model([ids, mask], [keras.layers.GRU(2, name="z")(x), x]), rng)
    model.save(str(tmp_path / "m.keras"))
    trace = recorded(tmp_path / "m.keras", tmp_path)
    words, keep = inputs_of(trace)
    assert list(trace.graph.inputs) == ["words", "keep"]
    assert words.shape == (2, 12) and set(words.flat) <= set(range(1, 9))
    assert keep[0].all() and keep[1, 0] and not keep[1, -1]
    assert_outputs(trace, *model([words, keep]))
    assert_all_linked(trace, tmp_path / "m.keras")
    assert [len(op.weights) for op in ops_of(trace, "While", "StatelessWhile")] == [3, 3, 3]
    assert "words (2, 12)" in notes_of(trace)


def test_a_stateful_layer_starts_from_zeros_and_keeps_its_state(keras, rng, tmp_path):
    x = keras.Input((3, 2), batch_size=1)
    layer = keras.layers.LSTM(2, stateful=True)
    model, data = randomise(keras.Model(x, layer(x)), rng), rng.normal(size=(1, 3, 2)).astype("float32")
    first = model(data)
    state = layer.states[0].numpy()
    trace = recorded(save_objects(tmp_path / "c", model=model), tmp_path, tf_model=model, inputs=data)
    assert_outputs(trace, first)
    assert len(trace.weights) == 3
    np.testing.assert_array_equal(layer.states[0].numpy(), state)


@pytest.mark.parametrize("saved_as", ["checkpoint", "weights"])
def test_a_fresh_model_runs_on_the_stored_weights_and_is_left_alone(keras, rng, tmp_path, saved_as):
    trained, source = randomise(subclassed(keras), rng), tmp_path / "m.weights.h5"
    if saved_as == "checkpoint":
        source = save_objects(tmp_path / "c", trainer=tf.train.Checkpoint(net=trained))
    else:
        trained.save_weights(str(source))
    fresh = subclassed(keras)
    before = fresh.get_weights()
    with pytest.raises(Tf2TorchError, match=r"weights only.*`tf_model"):
        recorded(source, tmp_path)
    with pytest.raises(Tf2TorchError, match="`input_shape"):
        recorded(source, tmp_path, tf_model=fresh)
    trace = recorded(source, tmp_path, tf_model=fresh, input_shape=(3, 4))
    assert list(trace.graph.outputs) == ["scores"]
    assert_outputs(trace, trained(inputs_of(trace)[0], training=False)["scores"])
    assert_all_linked(trace, source)
    np.testing.assert_equal(fresh.get_weights(), before)


def test_equal_tensors_go_to_their_own_layers(keras, tmp_path):
    layers = [
        keras.layers.Dense(3, name="b"),
        keras.layers.BatchNormalization(name="n"),
        keras.layers.Dense(3, name="a"),
    ]
    keras.Sequential([keras.Input((3,)), *layers]).save(str(tmp_path / "m.keras"))
    trace = recorded(tmp_path / "m.keras", tmp_path)
    used = list(dict.fromkeys(path for op in trace.ops for path in op.weights))
    names = ["b/kernel", "b/bias", "n/moving_variance", "n/gamma", "n/beta", "n/moving_mean", "a/kernel", "a/bias"]
    with tf2torch.read(tmp_path / "m.keras") as checkpoint:
        assert used == [checkpoint.find(name).path for name in names]
    assert not trace.graph.notes


def test_ema_runs_on_the_averages(rng, tmp_path):
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.5), "mse")
    for _ in range(3):
        model.train_on_batch(rng.normal(size=(4, 3)), rng.normal(size=(4, 2)))
    model.save(tmp_path / "m.keras")
    trace = recorded(tmp_path / "m.keras", tmp_path, ema=True)
    model.optimizer.finalize_variable_values(model.trainable_variables)
    assert_outputs(trace, model(inputs_of(trace)[0]))


def test_larger_images_are_tried(keras, tmp_path):
    keras.Sequential([keras.Input((None, None, 1)), keras.layers.Conv2D(1, 40)]).save(str(tmp_path / "m.keras"))
    assert inputs_of(recorded(tmp_path / "m.keras", tmp_path))[0].shape == (2, 128, 128, 1)


def test_another_model_is_refused(keras, rng, tmp_path):
    source = save_objects(tmp_path / "c", model=randomise(subclassed(keras), rng))
    with pytest.raises(Tf2TorchError, match=r"Cannot find .*conv/kernel.*load those weights"):
        recorded(source, tmp_path, tf_model=cnn(keras))
    assert not list(tmp_path.glob("*trace*"))


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_lambda_runs_only_when_allowed(keras, tmp_path, name):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Lambda(lambda x: x * 2)])
    model.save(str(tmp_path / name))
    with pytest.raises(Tf2TorchError, match=r"Lambda.*`allow_code"):
        recorded(tmp_path / name, tmp_path)
    trace = recorded(tmp_path / name, tmp_path, allow_code=True)
    assert_outputs(trace, model(inputs_of(trace)[0]))


def test_custom_layers_ask_for_the_code(keras, tmp_path):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return x * 2

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), Twice()])
    for name in ("m.keras", "m.h5"):
        model.save(str(tmp_path / name))
        with pytest.raises(Tf2TorchError, match=r"(?s)Twice.*`tf_model"):
            recorded(tmp_path / name, tmp_path)


def test_a_foreign_module_is_not_imported(tmp_path):
    import keras

    cnn(keras).save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as old, zipfile.ZipFile(tmp_path / "n.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["layers"][1]["module"] = "my_layers"
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(Tf2TorchError, match=r"module my_layers.*`allow_code"):
        recorded(tmp_path / "n.keras", tmp_path)
