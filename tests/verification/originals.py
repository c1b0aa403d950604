"""The TensorFlow models in which faults are planted. Each is small, and holds many kinds of layer."""

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers
from tf_keras.src.layers.rnn.legacy_cells import BasicLSTMCell


def _randomised(model, rng):
    for variable in model.weights:
        if "variance" in variable.name or "gamma" in variable.name:
            variable.assign(rng.uniform(0.5, 1.5, variable.shape))
        elif "kernel" in variable.name:
            variable.assign(rng.normal(0, 1.3 / np.sqrt(np.prod(variable.shape[:-1])), variable.shape))
        else:
            variable.assign(rng.normal(0, 1 if "embeddings" in variable.name else 0.3, variable.shape))
    return model


def _save(model, folder, rng):
    _randomised(model, rng).save(folder / "model.h5")
    return folder / "model.h5"


def cnn(folder, rng):
    image = keras.Input((16, 16, 3), batch_size=2)
    x = layers.Conv2D(8, 3, 2, "same", name="conv1")(layers.Rescaling(0.5, -0.25)(image))
    x = layers.LeakyReLU()(layers.BatchNormalization(name="bn1")(x))
    skip = layers.MaxPool2D(3, 2, "same")(x)
    x = layers.Conv2D(8, 3, padding="same", use_bias=False, name="conv2")(skip)
    x = layers.ReLU()(layers.BatchNormalization(name="bn2")(x))
    x = layers.ReLU()(layers.Conv2D(8, 3, padding="same", use_bias=False, name="conv3")(x) + skip)
    x = layers.Conv2D(8, 1, name="mix")(tf.nn.local_response_normalization(x, 2, 1.0, 0.1, 0.75))
    x = layers.AvgPool2D(3, 1, "same")(x)
    x = layers.Conv2DTranspose(6, 3, 2, "same", activation="hard_sigmoid", name="up")(x)
    x = layers.Conv2D(12, 1, name="widen")(layers.Resizing(5, 5, "nearest")(x))
    x = layers.Conv2D(4, 3, name="conv4")(tf.nn.depth_to_space(x, 2))
    x = layers.Conv2D(3, 1, name="conv5")(layers.Resizing(3, 3, "bilinear")(x))
    x = layers.Dense(10, "relu", name="fc1")(layers.Flatten()(x))
    x = layers.Dense(10, name="fc2")(layers.Dropout(0.5)(x))
    return _save(keras.Model(image, layers.Dense(5, "softmax", name="head")(tf.tanh(x))), folder, rng)


def rnn(folder, rng):
    ids = keras.Input((7,), dtype="int32", batch_size=2)
    x = layers.Bidirectional(layers.LSTM(5, return_sequences=True), name="first")(
        layers.Embedding(30, 6, name="embed")(ids)
    )
    x = layers.GRU(6, return_sequences=True, name="gru")(x)
    x = layers.GRU(6, return_sequences=True, reset_after=False, name="old_gru")(x)
    x = layers.LSTM(6, return_sequences=True, recurrent_activation="hard_sigmoid", name="hard")(x)
    x = layers.Bidirectional(layers.GRU(4), name="last")(x)
    return _save(keras.Model(ids, layers.Dense(3, name="head")(x)), folder, rng)


def transformer(folder, rng):
    ids, mask = (keras.Input((6,), dtype="int32", batch_size=2, name=name) for name in ("input_ids", "attention_mask"))
    positions = tf.cumsum(tf.ones_like(ids), axis=1, exclusive=True)
    x = layers.Embedding(30, 8, name="tokens")(ids) + layers.Embedding(6, 8, name="positions")(positions)
    for n in range(2):
        y = layers.LayerNormalization(name=f"norm_a{n}")(x)
        x += layers.MultiHeadAttention(2, 4, name=f"attention{n}")(y, y, attention_mask=tf.cast(mask, bool)[:, None])
        y = layers.Dense(16, "gelu", name=f"expand{n}")(layers.LayerNormalization(name=f"norm_b{n}")(x))
        x += layers.Dense(8, name=f"project{n}")(y)
    pooled = layers.Dense(8, "tanh", name="pooler")(x[:, 0])
    return _save(keras.Model([ids, mask], {"hidden": x, "pooled": pooled}), folder, rng)


def audio(folder, rng):
    wave, age = keras.Input((160,), batch_size=2, name="wave"), keras.Input((12,), batch_size=2, name="age")
    x = tf.abs(tf.signal.stft(tf.clip_by_value(wave, -0.5, 0.75), 12, 8, 16))
    x = layers.LeakyReLU(0.25)(layers.Conv1D(6, 3, dilation_rate=2, name="conv1")(x))
    x = layers.Conv1D(8, 4, 2, "same", name="conv2")(x)
    x = layers.MaxPool1D(2)(layers.GroupNormalization(2, name="groups")(x))
    x = layers.LayerNormalization(center=False, name="norm")(layers.Dense(8, name="mix")(x))
    scores = tf.matmul(layers.Dense(8, name="query")(x), x, transpose_b=True) * 0.25
    x = layers.Dense(3, name="head")(tf.matmul(tf.nn.softmax(scores + np.triu(np.full((4, 4), -1e9, "f"), 1)), x))
    ages = layers.Embedding(4, 2, name="ages")(layers.Discretization([-0.5, 0.25, 0.5])(age))
    ages = layers.Dense(2, name="score")(layers.GlobalMaxPool1D()(ages) * 1.5)
    return _save(keras.Model([wave, age], {"sound": x, "person": ages}), folder, rng)


def masked(folder, rng):
    ids = keras.Input((7,), dtype="int32", batch_size=3)
    x = layers.Embedding(30, 4, mask_zero=True, name="embed")(ids)
    mean = layers.Dense(2, name="bag")(layers.GlobalAveragePooling1D()(x))
    last = layers.Dense(2, name="head")(layers.LSTM(5, activation="relu", name="lstm")(x))
    return _save(keras.Model(ids, {"mean": mean, "last": last}), folder, rng)


def stateful(folder, rng):
    steps = keras.Input((3, 2), batch_size=2)
    x = layers.GRU(4, stateful=True, return_sequences=True, name="gru")(steps)
    return _save(keras.Model(steps, layers.Dense(1, name="head")(x)), folder, rng)


def tf1_lstm(folder, rng):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        states, _ = v1.nn.dynamic_rnn(
            BasicLSTMCell(4, name="cell"), v1.placeholder("float32", (2, 5, 3)), dtype="float32"
        )
        tf.matmul(states[:, -1], v1.get_variable("head", (4, 2)))
        saver, graph = v1.train.Saver(), v1.get_default_graph()
        for variable in graph.get_collection("variables"):
            variable.load(rng.normal(0, 0.5, variable.shape), session)
        return saver.save(session, str(folder / "model"))
