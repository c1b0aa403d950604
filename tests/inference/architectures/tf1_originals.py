"""Originals made as TF1 graphs. Each function saves a checkpoint with its .meta, and returns the prefix."""

from contextlib import contextmanager

import tensorflow as tf

v1 = tf.compat.v1


@contextmanager
def _tf1_checkpoint(prefix):
    with tf.Graph().as_default(), v1.Session() as session:
        yield
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(prefix))


def _variable(name, values):
    return v1.get_variable(name, initializer=values.astype("float32"))


def bert(folder, rng, depth=12, width=8, heads=2, length=6):
    """With the names of Google's TF1 code, and its way of flattening batch and time."""

    def dense(x, size, name):
        kernel = _variable(f"{name}/kernel", rng.normal(0, x.shape[-1] ** -0.5, (x.shape[-1], size)))
        return tf.nn.bias_add(tf.matmul(x, kernel), _variable(f"{name}/bias", rng.normal(0, 0.1, size)))

    def norm(x, scope):
        gamma = _variable(f"{scope}/LayerNorm/gamma", rng.uniform(0.5, 1.5, width))
        beta = _variable(f"{scope}/LayerNorm/beta", rng.normal(0, 0.1, width))
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), beta, gamma, 1e-12)

    def table(name, rows):
        return _variable(f"embeddings/{name}_embeddings", rng.normal(size=(rows, width)))

    def layer(x, blocked):
        q, k, v = (
            tf.transpose(tf.reshape(dense(x, width, f"attention/self/{part}"), (2, length, heads, -1)), (0, 2, 1, 3))
            for part in ("query", "key", "value")
        )
        weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * (width / heads) ** -0.5 + blocked)
        context = tf.reshape(tf.transpose(tf.matmul(weights, v), (0, 2, 1, 3)), (-1, width))
        x = norm(x + dense(context, width, "attention/output/dense"), "attention/output")
        inner = tf.nn.gelu(dense(x, 2 * width, "intermediate/dense"), approximate=True)
        return norm(x + dense(inner, width, "output/dense"), "output")

    with _tf1_checkpoint(folder / "model.ckpt"):
        ids, mask, kinds = (v1.placeholder("int32", (2, length), n) for n in ("input_ids", "input_mask", "segment_ids"))
        with v1.variable_scope("bert"):
            x = tf.gather(table("word", 30), ids) + tf.gather(table("token_type", 2), kinds)
            x = tf.reshape(norm(x + table("position", 16)[:length], "embeddings"), (-1, width))
            blocked = (1 - tf.cast(mask, "float32"))[:, None, None] * -10000
            for n in range(depth):
                with v1.variable_scope(f"encoder/layer_{n}"):
                    x = layer(x, blocked)
            sequence = tf.reshape(x, (2, length, width))
            pooled = tf.tanh(dense(sequence[:, 0], width, "pooler/dense"))
        tf.identity(sequence, "sequence_output")
        tf.identity(pooled, "pooled_output")
    return folder / "model.ckpt"


def residual(folder, rng, blocks):
    """A stem, and four layers in each block. In TF1, since Keras recurses once for each layer."""

    def conv(x, name):
        kernel = rng.normal(0, (9 * x.shape[-1]) ** -0.5, (3, 3, x.shape[-1], 4))
        return tf.nn.conv2d(x, _variable(f"{name}/kernel", kernel), 1, "SAME")

    def norm(x, name, scale):
        ranges = {"gamma": (scale / 2, scale), "beta": (-0.05, 0.05), "moving_mean": (-0.3, 0.3)}
        ranges["moving_variance"] = (0.5, 1.5)
        tensors = [_variable(f"{name}/{part}", rng.uniform(*limits, 4)) for part, limits in ranges.items()]
        return v1.nn.fused_batch_norm(x, *tensors, epsilon=1e-3, is_training=False)[0]

    with _tf1_checkpoint(folder / "model.ckpt"):
        x = conv(v1.placeholder("float32", (2, 6, 6, 3), "image"), "stem")
        for n in range(blocks):
            y = tf.nn.relu(norm(conv(x, f"block{n}/conv1"), f"block{n}/bn1", 1))
            x += norm(conv(y, f"block{n}/conv2"), f"block{n}/bn2", 0.2)
        tf.identity(x, "features")
    return folder / "model.ckpt"
