"""Functions that were used as layers, in both generations of Keras."""

import numpy as np
import tensorflow as tf

from tests.codegen.support import assert_tidy, check_keras
from tests.support import randomise


def keras3_cases(ops, x):
    ids, rows = ops.cast(ops.abs(x) * 2, "int32"), x[:, 0]
    unary = "abs negative exp sign floor round relu6 silu selu elu gelu celu leaky_relu softplus hard_sigmoid hard_silu"
    yield from (getattr(ops, name)(x) for name in [*unary.split(), "arctan", "log_sigmoid", "softmax", "tril", "sort"])
    yield from (
        getattr(ops, name)(x, axis=(1, -1)) for name in ("sum", "mean", "max", "prod", "std", "var", "logsumexp")
    )
    yield from (
        x + 1,
        2 - x,
        x * np.arange(4, dtype="float32"),
        x / 2,
        ids / 2,
        ids // 2,
        x**2,
        x > 0.1,
        ops.maximum(x, 0),
    )
    yield from (ops.where(x > 0, x, 1.5), ops.clip(x, -0.1, 0.2), ops.any(x, -1), ops.argmax(x, 2), ops.flip(x, 1))
    yield from (
        ops.reshape(x, (-1, 24, 2)),
        ops.transpose(x, (0, 3, 1, 2)),
        ops.expand_dims(x, 2),
        ops.squeeze(x[:, :1], 1),
    )
    yield from (
        ops.concatenate([x, -x], 2),
        ops.stack([x, x], 1),
        *ops.unstack(x, axis=-1)[:2],
        *ops.split(x, [1, 3], 3),
    )
    yield from (
        ops.tile(x, (1, 2, 1, 1)),
        ops.repeat(x, 2, -1),
        ops.roll(x, 1, 2),
        ops.cumsum(x, 1),
        x[:, ::-1, 1, None],
    )
    yield from (ops.take(x, [2, 0], -1), ops.one_hot(ids, 3), ops.pad(x, ((0, 0), (1, 0), (0, 2), (0, 0)), "reflect"))
    yield from (ops.einsum("nhwc,nwc->nh", x, rows), ops.matmul(rows, ops.swapaxes(rows, 1, 2)), ops.normalize(x))
    yield from (ops.norm(x, axis=-1), ops.image.resize(x, (5, 7)), ops.zeros_like(x, "int32"), ops.moveaxis(x, 1, -1))


def keras2_cases(x):
    ids, rows = tf.cast(tf.abs(x) * 2, "int32"), x[:, 0]
    yield from (
        tf.nn.gelu(x),
        tf.nn.leaky_relu(x),
        tf.nn.softmax(x, 1),
        tf.math.erf(x),
        tf.identity(x),
        -x,
        1 - x,
        x / 2,
    )
    yield from (
        tf.reduce_mean(x, [1, 2], True),
        tf.math.reduce_std(x, -1),
        tf.argmax(x, -1),
        tf.one_hot(ids, 3),
        x > 0,
    )
    yield from (
        tf.reshape(x, [tf.shape(x)[0], -1, 2]),
        tf.transpose(x, [0, 2, 1, 3]),
        tf.expand_dims(x, -1),
        x[:, :, :, 1:3],
    )
    yield from (
        *tf.split(x, [1, 3], -1),
        tf.concat([x, x], 1),
        tf.stack([x, x]),
        tf.tile(x, [1, 1, 2, 1]),
        tf.reverse(x, [2]),
    )
    yield from (
        tf.pad(x, [[0, 0], [1, 1], [0, 2], [0, 0]]),
        tf.matmul(rows, rows, transpose_b=True),
        tf.gather(x, [1], axis=2),
    )
    yield from (
        tf.math.l2_normalize(x, -1),
        tf.norm(x, axis=1),
        tf.cumsum(x, 1, reverse=True),
        tf.nn.depth_to_space(x, 2),
    )
    yield from (
        tf.image.resize(x, (6, 8), "nearest"),
        tf.math.top_k(x, 2).values,
        tf.clip_by_value(x, 0, 1),
        tf.add_n([x, x]),
    )
    yield from (tf.math.squared_difference(x, 1.0), tf.slice(x, [0, 1, 0, 0], [-1, 2, 2, -1]), tf.where(x > 0, x, -1.0))


def test_functions_give_what_keras_does(keras, rng, tmp_path):
    image = keras.Input((3, 4, 2))
    x = keras.layers.Conv2D(4, 1)(image)
    outputs = keras3_cases(keras.ops, x) if keras.__name__ == "keras" else keras2_cases(x)
    model = randomise(keras.Model(image, list(outputs)), rng)
    assert_tidy(check_keras(model, tmp_path, rng.normal(size=(2, 3, 4, 2)).astype("float32")).folder)
