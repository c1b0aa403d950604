"""Originals made with Keras. Each function saves one, and returns its path."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.shipped.applications import save
from tests.verification.originals import _randomised
from tf2torch.api.demo.tf_centernet import random_centernet


def forget_layer_numbers():
    keras.backend.clear_session()
    tf_keras.backend.clear_session()


def _calibrated(model, rng):
    _randomised(model, rng)
    norms = [layer for layer in model._flatten_layers() if type(layer).__name__ == "BatchNormalization"]
    for norm in norms:
        norm.momentum = 0.0  # one pass then sets the statistics
    if norms:
        batch = [rng.normal(size=(16, *given.shape[1:])).astype("float32") for given in model.inputs]
        model(batch if len(batch) > 1 else batch[0], training=True)
    for norm in norms:
        norm.momentum = 0.9
    return model


def centernet(folder, rng):
    return save(random_centernet(3, 5, rng), folder, "checkpoint")


def unet(folder, rng):
    layers = tf_keras.layers

    def double(x, width, name):
        for n in (1, 2):
            x = layers.Conv2D(width, 3, padding="same", activation="relu", name=f"{name}_conv{n}")(x)
        return x

    x = image = tf_keras.Input((16, 16, 3), batch_size=2)
    skips = []
    for level, width in enumerate((4, 8, 8)):
        skips.append(double(x, width, f"down{level}"))
        x = layers.MaxPool2D()(skips[-1])
    x = double(x, 8, "bottom")
    for level, width in enumerate((8, 8, 4)):
        x = layers.Conv2DTranspose(width, 2, 2, name=f"up{level}_grow")(x)
        x = double(layers.Concatenate()([skips.pop(), x]), width, f"up{level}")
    model = _calibrated(tf_keras.Model(image, layers.Conv2D(2, 1, name="mask")(x), name="unet"), rng)
    function = tf.function(lambda image: model(image)).get_concrete_function(tf.TensorSpec(image.shape))
    graph = convert_variables_to_constants_v2(function).graph.as_graph_def()
    (folder / "frozen.pb").write_bytes(graph.SerializeToString())
    return folder / "frozen.pb"


def birnn(folder, rng):
    layers, ids = keras.layers, keras.Input((7,), dtype="int32", batch_size=2)
    x = layers.Embedding(30, 8, name="embed")(ids)
    for n in range(2):
        x = layers.Bidirectional(layers.LSTM(4, return_sequences=True), name=f"bilstm{n}")(x)
    for n in range(2):
        x = layers.Bidirectional(layers.GRU(4, return_sequences=n == 0), name=f"bigru{n}")(x)
    return save(_calibrated(keras.Model(ids, layers.Dense(3, name="head")(x)), rng), folder, "keras")


class _Positions(tf_keras.layers.Layer):
    def build(self, shape):
        self.table = self.add_weight("table", shape[1:])

    def call(self, x):
        return x + self.table


def transformer(folder, rng):
    layers, patches = tf_keras.layers, tf_keras.Input((6, 5), batch_size=2)
    x = _Positions(name="positions")(layers.Dense(8, name="patch")(patches))
    for n in range(3):
        y = layers.LayerNormalization(name=f"block{n}_norm1")(x)
        x += layers.MultiHeadAttention(2, 4, name=f"block{n}_attention")(y, y)
        y = layers.Dense(16, "gelu", name=f"block{n}_expand")(layers.LayerNormalization(name=f"block{n}_norm2")(x))
        x += layers.Dense(8, name=f"block{n}_project")(y)
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization(name="norm")(x))
    _calibrated(tf_keras.Model(patches, layers.Dense(3, name="head")(x)), rng).save(folder / "saved_model")
    return folder / "saved_model"


def cross_attention(folder, rng):
    """Heads whose total size is not the width, which nn.MultiheadAttention cannot hold."""
    layers = keras.layers
    inputs = [keras.Input((steps, 8), batch_size=2, name=name) for name, steps in (("target", 5), ("memory", 7))]
    x, memory = inputs
    for n in range(2):
        x = layers.LayerNormalization(name=f"norm_a{n}")(x + layers.MultiHeadAttention(2, 4, name=f"own{n}")(x, x))
        y = layers.MultiHeadAttention(2, 3, name=f"cross{n}")(x, memory)
        x = layers.LayerNormalization(name=f"norm_b{n}")(x + y)
    return save(_calibrated(keras.Model(inputs, layers.Dense(3, name="head")(x)), rng), folder, "keras")


def gpt(folder, rng, fused):
    layers, ops, ids = keras.layers, keras.ops, keras.Input((6,), dtype="int32", batch_size=2)
    places = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    x = layers.Embedding(30, 8, name="wte")(ids) + layers.Embedding(10, 8, name="wpe")(places)
    future = np.triu(np.full((6, 6), -1e9, "float32"), 1)
    for n in range(3):
        y = layers.LayerNormalization(name=f"h{n}_ln1")(x)
        if fused:
            q, k, v = ops.split(layers.Dense(24, name=f"h{n}_qkv")(y), 3, -1)
        else:  # made in another order than the port's fused layer has
            v, q, k = (layers.Dense(8, name=f"h{n}_{part}")(y) for part in "vqk")
        q, k, v = (ops.reshape(part, (-1, 6, 2, 4)) for part in (q, k, v))
        weights = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k) / 2 + future)
        x += layers.Dense(8, name=f"h{n}_out")(ops.reshape(ops.einsum("bhqk,bkhd->bqhd", weights, v), (-1, 6, 8)))
        y = layers.Dense(24, "gelu", name=f"h{n}_fc")(layers.LayerNormalization(name=f"h{n}_ln2")(x))
        x += layers.Dense(8, name=f"h{n}_proj")(y)
    logits = layers.Dense(30, use_bias=False, name="lm_head")(layers.LayerNormalization(name="ln_f")(x))
    return save(_calibrated(keras.Model(ids, logits), rng), folder, "saved_model")


def inception(folder, rng):
    layers = keras.layers

    def unit(x, size):
        return layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, size, padding="same", use_bias=False)(x)))

    image = keras.Input((8, 8, 3), batch_size=2)
    x = layers.Conv2D(16, 3, padding="same", activation="relu")(image)
    for _ in range(2):
        pooled = unit(layers.MaxPool2D(3, 1, "same")(x), 1)
        right, left, point = unit(unit(x, 1), 3), unit(unit(x, 1), 3), unit(x, 1)
        x = layers.MaxPool2D()(layers.Concatenate()([point, left, right, pooled]))
    x = layers.Dense(10, "relu")(layers.Dense(10, "relu")(layers.Flatten()(x)))
    return save(_calibrated(keras.Model(image, layers.Dense(5)(x)), rng), folder, "h5")


def siamese(folder, rng):
    layers = tf_keras.layers
    shared = [
        layers.Conv2D(4, 3, activation="relu", name="conv1"),
        layers.Conv2D(4, 3, activation="relu", name="conv2"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(6, name="embed"),
    ]
    images, codes = [], []
    for side in ("query", "candidate"):
        images.append(x := tf_keras.Input((8, 8, 3), batch_size=2, name=side))
        for layer in shared:
            x = layer(x)
        codes.append(layers.Dense(6, "tanh", name=f"{side}_head")(x))
    score = layers.Dense(2, name="score")(layers.Subtract()(codes))
    return save(_calibrated(tf_keras.Model(images, score), rng), folder, "keras")


def biased_convs(folder, rng):
    layers = keras.layers
    x = image = keras.Input((12, 12, 3), batch_size=2)
    for n in range(4):
        x = layers.ReLU()(layers.BatchNormalization(name=f"bn{n}")(layers.Conv2D(6, 3, name=f"conv{n}")(x)))
    x = layers.Dense(4, name="head")(layers.GlobalAveragePooling2D()(x))
    return save(_calibrated(keras.Model(image, x), rng), folder, "keras")


def twins(folder, rng):
    layers, features = tf_keras.layers, tf_keras.Input((5,), batch_size=2)
    x = layers.Dense(6, "tanh", name="stem")(features)
    sides = [layers.Dense(6, name=f"{side}2")(layers.Dense(6, "tanh", name=f"{side}1")(x)) for side in "ab"]
    x = layers.Dense(3, name="head")(layers.Add()(sides))
    return save(_calibrated(tf_keras.Model(features, x), rng), folder, "h5")
