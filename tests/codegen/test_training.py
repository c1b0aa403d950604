"""A port trains as the Keras model does."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from safetensors.torch import load_file

import tf2torch
from tests.codegen.support import assert_close, ported
from tests.support import randomise


def cnn(keras, rng):
    layers, image = keras.layers, keras.Input((9, 9, 3))
    x = layers.Conv2D(4, 3, 2, "same", name="frozen", trainable=False)(image)
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.8, scale=False)(layers.Conv2D(4, 3, use_bias=False)(x)))
    x = layers.BatchNormalization(name="frozen_norm", trainable=False)(x)
    twice = layers.SeparableConv2D(4, 3, padding="same")
    x = layers.Flatten()(twice(twice(x)))
    return keras.Model(image, layers.Dense(3)(x)), rng.normal(size=(6, 9, 9, 3)).astype("float32")


def rnn(keras, rng):
    layers, ids = keras.layers, keras.Input((6,), dtype="int32")
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(layers.Embedding(5, 4, mask_zero=True)(ids))
    return keras.Model(ids, layers.Dense(3)(layers.GRU(4)(x))), rng.integers(0, 5, (6, 6)).astype("int32")


def transformer(keras, rng):
    layers, steps = keras.layers, keras.Input((5, 8))
    x = steps
    for causal in (False, True):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=causal))
        x = layers.LayerNormalization()(x + layers.Dense(8)(layers.Dense(12, "gelu")(x)))
    model = keras.Model(steps, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
    return model, rng.normal(size=(6, 5, 8)).astype("float32")


def as_torch(given):
    x = torch.from_numpy(given)
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x


def keras_step(model, optimizer, given, target):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(given, training=True) - target) ** 2)
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(map(tf.convert_to_tensor, tape.gradient(loss, variables)), variables, strict=True))


def torch_step(net, optimizer, given, target):
    optimizer.zero_grad()
    (net(as_torch(given)) - torch.from_numpy(target)).square().mean().backward()
    optimizer.step()


def weights_of(model, port, folder):
    """The port's mapping serves a later checkpoint too."""
    model.save(folder / "later.keras")
    tf2torch.migrate(folder / "later.keras", port.folder / "mapping.yaml", folder / "later.safetensors", force=True)
    return load_file(folder / "later.safetensors")


@pytest.mark.parametrize("build", [cnn, rnn, transformer])
def test_three_steps_of_sgd_agree(keras, build, rng, tmp_path):
    (model, given), target = build(keras, rng), rng.normal(size=(6, 3)).astype("float32")
    randomise(model, rng).save(tmp_path / "m.keras")
    port = ported(tmp_path / "m.keras")
    net, before = port.load().train(), load_file(port.folder / "model.safetensors")
    theirs, ours = keras.optimizers.SGD(0.05), torch.optim.SGD(net.parameters(), 0.05)
    for _ in range(3):
        keras_step(model, theirs, given, target)
        torch_step(net, ours, given, target)
    after = weights_of(model, port, tmp_path)
    largest = max((after[key] - before[key]).norm() for key in after if after[key].is_floating_point())
    for key, value in net.state_dict().items():
        if value.is_floating_point():
            update = (after[key] - before[key]).norm()
            # Torch's running variance is the unbiased one. A key's bias has no gradient but for rounding.
            allowed = 0.1 * update if "running_var" in key else 1e-3 * update + 1e-6 * largest
            assert (value - after[key]).norm() <= allowed, key
            assert "frozen" not in key or value.equal(before[key])


def test_training_resumes_with_the_optimizer(keras, rng, tmp_path):
    (model, given), target = rnn(keras, rng), rng.normal(size=(6, 3)).astype("float32")
    randomise(model, rng).compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    model.fit(given, target, epochs=2, verbose=0)
    model.save(tmp_path / "m.keras")
    port = ported(tmp_path / "m.keras")
    net = port.load().train()
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
    tf2torch.load_optimizer(optimizer, net, tmp_path / "m.keras", port.folder / "mapping.yaml")
    model.train_on_batch(given, target)
    torch_step(net, optimizer, given, target)
    assert_close(net(as_torch(given)).detach(), model(given))


@pytest.mark.parametrize("build", [cnn, rnn, transformer])
def test_a_port_can_be_exported(build, rng, tmp_path):
    import keras

    model, given = build(keras, rng)
    randomise(model, rng).save(tmp_path / "m.keras")
    program = torch.export.export(ported(tmp_path / "m.keras").load(), (as_torch(given),))
    assert_close(program.module()(as_torch(given[::-1].copy())).detach(), model(given[::-1]))


def test_dropout_keeps_its_rate_and_what_is_left_out_is_said(keras, rng, tmp_path):
    layers = keras.layers
    dense = layers.Dense(2, kernel_regularizer="l2", name="penalised")
    model = keras.Sequential(
        [keras.Input((4, 4, 2)), layers.SpatialDropout2D(0.25), layers.Flatten(), layers.Dropout(0.4), dense]
    )
    model.save(tmp_path / "m.keras")
    port = ported(tmp_path / "m.keras")
    net, image = port.load(), torch.ones(1, 2, 4, 4)
    assert [(type(m).__name__, m.p) for m in net.children() if hasattr(m, "p")] == [
        ("Dropout2d", 0.25),
        ("Dropout", 0.4),
    ]
    assert len({float(net.train()(image).detach().sum()) for _ in range(5)}) > 1
    assert "Regularisers and constraints are not carried: penalised." in port.notes
    assert "permute" not in port.text


def test_a_subclassed_saved_model_keeps_its_dropout(rng, tmp_path):
    import tf_keras

    class Net(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.drop, self.out = (
                tf_keras.layers.Dense(4),
                tf_keras.layers.Dropout(0.3),
                tf_keras.layers.Dense(2),
            )

        def call(self, x):
            return self.out(self.drop(tf.sin(self.hidden(x))))

    model, given = Net(), rng.normal(size=(2, 3)).astype("float32")
    model(given)
    randomise(model, rng).save(tmp_path / "saved")
    port = ported(tmp_path / "saved")
    assert "nn.Dropout(0.3)" in port.text
    assert_close(*port.predict(np.asarray(given)).values(), model(given))
