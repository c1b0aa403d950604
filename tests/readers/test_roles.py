import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf2torch
from tests.support import assert_same_bits, migrated, random_tensors, randomise, save_named, save_objects


def paths_with(checkpoint, role):
    return {path for path, tensor in checkpoint.tensors.items() if tensor.role == role}


def trained(keras, optimizer, rng):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3, 2), batch_size=2),
            layers.LSTM(2, name="rnn", stateful=True),
            layers.Dropout(0.1),
            layers.Dense(2, name="fc"),
            layers.BatchNormalization(name="bn"),
        ]
    )
    randomise(model, rng).compile(optimizer, "mse", metrics=["mae"], run_eagerly=True)
    for _ in range(2):
        model.train_on_batch(rng.normal(size=(2, 3, 2)), rng.normal(size=(2, 2)))
    return model


def assert_weights_are_exactly(prefix, model):
    checkpoint = tf2torch.read(prefix)
    found = sorted(checkpoint[path].tobytes() for path in paths_with(checkpoint, "weight"))
    assert found == sorted(weight.tobytes() for weight in model.get_weights())


def test_compiled_model_keeps_every_weight_and_nothing_else(tmp_path, keras, rng):
    model = trained(keras, keras.optimizers.Adam(amsgrad=True), rng)
    assert_weights_are_exactly(save_objects(tmp_path / "m", model=model), model)
    assert_weights_are_exactly(save_objects(tmp_path / "n", a=model.optimizer, net=model), model)


@pytest.mark.parametrize("name", ["Adam", "SGD", "RMSprop"])
def test_legacy_optimizers(tmp_path, rng, name):
    model = trained(tf_keras, getattr(tf_keras.optimizers.legacy, name)(), rng)
    assert_weights_are_exactly(save_objects(tmp_path / "m", model=model, step=tf.Variable(3)), model)


def test_keras_averages_replace_their_weights(tmp_path, keras, rng):
    model = trained(keras, keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), rng)
    prefix = save_objects(tmp_path / "m", model=model)
    raw = model.get_layer("fc").get_weights()[0]
    model.optimizer.finalize_variable_values(model.trainable_variables)
    averaged = model.get_layer("fc").get_weights()[0]
    assert not np.array_equal(raw, averaged)
    mapping = 'ignore: ["**"]\nrules: [{from: fc, to: fc, layer: dense}]'
    assert_same_bits(migrated(prefix, mapping)["fc.weight"], raw.T)
    assert_same_bits(migrated(prefix, mapping, ema=True)["fc.weight"], averaged.T)


@pytest.mark.parametrize(
    "slot",
    ["{}/Adam_1", "{}/adam_m", "{}/BERTAdam", "{}/Zeta", "{}_slot_v", "training/Adagrad/{}/accumulator"],
)
def test_slots_by_name(tmp_path, rng, slot):
    weights = {"fc/kernel": (3, 2), "fc/bias": (2,)}
    tensors = random_tensors(rng, weights | {slot.format(name): shape for name, shape in weights.items()})
    checkpoint = tf2torch.read(save_named(tmp_path / "m", tensors | {"global_step": np.int64(4)}))
    assert paths_with(checkpoint, "weight") == set(weights)
    assert paths_with(checkpoint, "state") == {"global_step"}


def test_weights_that_only_look_like_state(tmp_path, rng):
    shapes = {
        "a": (2,),
        "a/b": (2,),
        "c": (2,),
        "c/u": (3,),
        "optimizer_net/kernel": (2, 2),
        "adam/kernel": (2,),
    }
    shapes |= {"count": (), "momentum": (4,), "step": (5,)}
    assert paths_with(tf2torch.read(save_named(tmp_path / "m", random_tensors(rng, shapes))), "weight") == set(shapes)


def test_only_shadows_exist(tmp_path, rng):
    tensors = random_tensors(rng, {"fc/weights/ExponentialMovingAverage": (3, 2)})
    prefix, mapping = save_named(tmp_path / "m", tensors), "rules: [{from: fc, to: fc, layer: dense}]"
    with pytest.raises(tf2torch.MappingError, match="Pass `ema"):
        migrated(prefix, mapping)
    assert_same_bits(migrated(prefix, mapping, ema=True)["fc.weight"], next(iter(tensors.values())).T)


def test_ema_without_shadows_is_an_error(tmp_path, rng):
    with pytest.raises(tf2torch.SourceError, match="no EMA shadows"):
        migrated(save_named(tmp_path / "m", random_tensors(rng, {"w": (2,)})), "rules: []", ema=True)


def test_a_slot_known_only_by_recurring_is_named(tmp_path, rng):
    shapes = dict.fromkeys(["a", "a/Zeta", "b", "b/Zeta"], (2,))
    assert (
        "Took a/Zeta, b/Zeta for optimizer"
        in tf2torch.read(save_named(tmp_path / "m", random_tensors(rng, shapes))).notes[0]
    )


def test_a_module_with_optimizer_scalars_keeps_its_weights(tmp_path):
    net = tf.Module()
    net.position, net.layers = tf.Variable([1.0, 2.0]), [tf.Variable([3.0])]
    net.beta1_power, net.iter, net.decay, net.momentum = (tf.Variable(0.5) for _ in range(4))
    assert paths_with(tf2torch.read(save_objects(tmp_path / "m", net=net)), "weight") >= {
        "net/position",
        "net/layers/0",
    }


def test_shadows_of_tf_train_in_an_object_checkpoint(tmp_path):
    weight, ema = tf.Variable([1.0], name="w"), tf.train.ExponentialMovingAverage(0.5)
    ema.apply([weight])
    weight.assign([5.0])
    prefix = save_objects(tmp_path / "m", w=weight, shadows=[ema.average(weight)])
    assert migrated(prefix, "rules: [{from: w, to: w}]", ema=True)["w"] == 1


def test_shadows_that_were_never_updated_are_refused(tmp_path):
    prefix = save_named(tmp_path / "m", {"w": np.float32([1]), "w/ExponentialMovingAverage": np.float32([0])})
    with pytest.raises(tf2torch.SourceError, match="never took a step"):
        migrated(prefix, "rules: [{from: w, to: w}]", ema=True)


@pytest.mark.parametrize("container", ["h5", "checkpoint", "export"])
@pytest.mark.parametrize("with_kernel", [True, False])
def test_a_layers_step_sizes_are_weights(tmp_path, keras, rng, container, with_kernel):
    class Solver(keras.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(name="kernel", shape=(3,)) if with_kernel else 1.0
            self.step = self.add_weight(name="step", shape=(), initializer="ones")
            self.lr = self.add_weight(name="lr", shape=(1,))

        def call(self, x):
            return x - self.step * self.lr * x * self.kernel

    start = keras.Input((3,))
    model = keras.Model(start, Solver()(start))
    source = tmp_path / "m.h5" if container == "h5" else tmp_path / "m"
    if container == "checkpoint":
        save_objects(source, model=model, step=tf.Variable(7.0))
    else:
        (model.save if container == "h5" else model.export)(str(source))
    assert_weights_are_exactly(source, model)


def test_a_scalars_name_yields_to_its_slots_its_value_and_its_layer(tmp_path, rng):
    tensors = random_tensors(rng, dict.fromkeys(["lr", "lr/Adam", "lr/Adam_1", "quantiser/step", "ista/lr"], ()))
    tensors |= random_tensors(rng, {"ista/kernel": (2, 2)}) | {"global_step": np.float32(3)}
    checkpoint = tf2torch.read(save_named(tmp_path / "m", tensors))
    assert paths_with(checkpoint, "weight") == {"lr", "quantiser/step", "ista/lr", "ista/kernel"}


def test_a_role_that_only_a_name_shows_gets_a_note(tmp_path, rng):
    tensors = random_tensors(rng, {"model/fc/kernel": (2, 2), "model/table": (2,), "model/lr": ()})
    checkpoint = tf2torch.read(save_named(tmp_path / "m", tensors))
    assert paths_with(checkpoint, "optimizer") == {"model/lr"}
    assert "Took model/lr for training state" in checkpoint.notes[0]


def test_the_averages_of_an_h5_file_get_no_note(tmp_path, keras, rng):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")])
    model.compile(keras.optimizers.Adam(use_ema=True), "mse", run_eagerly=True)
    model.train_on_batch(rng.normal(size=(2, 3)), rng.normal(size=(2, 2)))
    model.save(tmp_path / "m.h5")
    with tf2torch.read(tmp_path / "m.h5") as checkpoint:
        assert {checkpoint.tensors[path].owner for path in paths_with(checkpoint, "ema")} == {"fc/kernel", "fc/bias"}
        assert not checkpoint.notes
