"""TensorFlow's ops, from a SavedModel. Each case sees an image that torch holds with its channels first."""

import numpy as np
import pytest
import tensorflow as tf

from tests.codegen.support import assert_close, assert_tidy, ported

v1, nn = tf.compat.v1, tf.nn
UNARY = "abs acos asinh atan ceil cos erf erfc exp expm1 floor negative round sigmoid sign sin sinh square tan tanh"
BINARY = "add subtract multiply maximum minimum atan2 less greater_equal not_equal divide_no_nan"


def ids(x):
    return tf.cast(tf.abs(x) * 5, tf.int32) % 4


def looped(x):
    def step(at, state, items):
        state = tf.tanh(state + x[:, at])
        return at + 1, state, items.write(at, state)

    items = tf.TensorArray(tf.float32, tf.shape(x)[1])
    return tf.while_loop(lambda at, *_: at < tf.shape(x)[1], step, (0, tf.zeros_like(x[:, 0]), items))[2].stack()


CASES = {
    **{name: lambda x, name=name: getattr(tf.math, name)(tf.tanh(x) * 0.99) for name in UNARY.split()},
    **{
        name: lambda x, name=name: getattr(tf.math, name)(x, tf.round(x[:, :1, :, ::-1] * 2)) for name in BINARY.split()
    },
    **{
        f"{name}_{at}": lambda x, name=name, axes=axes, kept=kept: getattr(tf, f"reduce_{name}")(x, axes, kept)
        for name in ("sum", "mean", "max", "min", "prod", "logsumexp")
        for at, (axes, kept) in enumerate([(-1, False), ([1, 3], True), (None, False), (1, False)])
    },
    "distance": lambda x: tf.math.squared_difference(x, x[:1]),
    "numbers": lambda x: tf.maximum(0.1, 2 - x / 3) ** 2 + tf.clip_by_value(x, -0.2, 0.3),
    "tables": lambda x: x * [1.0, 2, 3, 4] + tf.constant(np.arange(8, dtype="float32").reshape(8, 1)),
    "integers": lambda x: (ids(x) - 2) // 3 + (ids(x) - 2) % 3 + tf.truncatediv(ids(x) - 3, 2),
    "bytes": lambda x: tf.cast(tf.cast(ids(x), tf.uint8) * 100, tf.float32),
    "where": lambda x: tf.where(x > 0, x, 2.0) + v1.where(x[:, 0, 0, 0] > 0, x, -x),
    "any": lambda x: tf.reduce_any(x > 1, 2) & ~tf.reduce_all(x > -1, 2),
    "argmax": lambda x: tf.argmax(x, -1) + tf.argmin(x, 3),
    "argmax_rows": lambda x: tf.argmax(x, 1, tf.int32),
    "softmax": lambda x: nn.softmax(x, 1) + nn.log_softmax(x),
    "cumsum": lambda x: tf.cumsum(x, 2, True, True) + tf.math.cumprod(x, -1) + tf.cumsum(x, 1, True),
    "top_k": lambda x: tf.math.top_k(tf.round(x), 2).indices,
    "one_hot": lambda x: tf.one_hot(ids(x) - 1, 2, 3.0, -1.0, axis=1),
    "rows": lambda x: tf.reshape(x, [tf.shape(x)[0], -1, 4]),
    "anchors": lambda x: tf.reshape(x, [-1, 96, 2]),
    "groups": lambda x: tf.reshape(tf.transpose(tf.reshape(x, [-1, 6, 8, 2, 2]), [0, 1, 2, 4, 3]), [-1, 6, 8, 4]),
    "everything": lambda x: tf.reshape(x, [-1]),
    "batch_and_rows": lambda x: tf.reshape(x, [-1, 8, 4]),
    "ones": lambda x: tf.squeeze(tf.reshape(x, [-1, 1, 48, 1, 4]), 3),
    "expand": lambda x: tf.expand_dims(x, 1) + tf.expand_dims(x, -1)[..., 0][:, None],
    "stack": lambda x: tf.stack([x, -x], -1)[:, 1],
    "unstack": lambda x: tf.concat(tf.unstack(x, axis=2)[::-3], -1),
    "split": lambda x: tf.split(x, 2, -1)[1] * tf.split(x, [1, -1, 1], 3)[1],
    "slices": lambda x: x[:, -2:0:-2, 1::3, ::-1],
    "index": lambda x: x[..., None, 2][:, -1],
    "slice": lambda x: tf.slice(x, [0, 1, 2, 0], [-1, 2, tf.shape(x)[0], 3]),
    "gather": lambda x: tf.gather(x, [3, 0, 0], axis=-1) + tf.gather(x, 1, axis=3)[..., None],
    "gather_table": lambda x: tf.gather(x, [[0, 1], [5, 2]], axis=1),
    "gather_batch": lambda x: tf.gather(x, ids(x)[:, 0, :3, 0], axis=2, batch_dims=1),
    "gather_nd": lambda x: tf.gather_nd(x, tf.where(x[..., 0] > 0)),
    "scatter": lambda x: tf.scatter_nd([[1], [1], [3]], x[0, :3], [5, 8, 4]),
    "reverse": lambda x: tf.reverse(x, [1, -1]) + tf.roll(x, [1, -2], [2, 3]),
    "reverse_sequence": lambda x: tf.reverse_sequence(x, ids(x)[:, 0, 0, 0] + 2, 2),
    "tile": lambda x: tf.tile(x, [1, 2, 1, 3]),
    "repeat": lambda x: tf.repeat(x, 2, 2),
    **{
        f"pad_{mode}": lambda x, mode=mode: tf.pad(x, [[0, 0], [1, 2], [3, 0], [0, mode != "REFLECT"]], mode, 0.5)
        for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")
    },
    "band": lambda x: tf.linalg.band_part(x, 1, 0),
    "new": lambda x: tf.fill(tf.shape(x), 2.0) + tf.ones_like(x) * tf.cast(tf.range(tf.shape(x)[0]), "float32")[1],
    "scale": lambda x: x / tf.sqrt(tf.cast(tf.size(x), tf.float32)),
    "matmul": lambda x: tf.matmul(x, x, transpose_b=True) @ tf.einsum("nhwc,nhvc->nhwv", x, tf.tanh(x)),
    "kernel": lambda x: nn.conv2d(x, tf.reshape(x[0, :2, :6], [2, 3, 4, 2]), 2, "SAME"),
    "depthwise": lambda x: nn.depthwise_conv2d(x, tf.reshape(x[0, :2, :6], [2, 3, 4, 2]), [1] * 4, "VALID"),
    "transposed": lambda x: nn.conv2d_transpose(
        x, tf.reshape(x[0, :3, :6], [3, 3, 2, 4]), [tf.shape(x)[0], 11, 16, 2], 2
    ),
    "dilated": lambda x: tf.batch_to_space(
        tf.space_to_batch(x, [2, 3], [[0, 0], [1, 0]]) * 2, [2, 3], [[1, 0], [0, 1]]
    ),
    **{
        f"{name}_{size}_{step}": lambda x, name=name, size=size, step=step: getattr(nn, name)(x, size, step, "SAME")
        for name in ("max_pool2d", "avg_pool2d")
        for size, step in [(3, 2), (2, 1), (4, 4), (5, 3), (7, 7)]
    },
    "lrn": lambda x: nn.lrn(x, 1, 2.0, 0.3, 0.75),
    **{
        f"{method}_{size[0]}_{antialias}": lambda x, given=(size, method, False, antialias): tf.image.resize(x, *given)
        for method in ("bilinear", "nearest")
        for size, antialias in [((9, 13), False), ((4, 3), False)]
    },
    "bicubic": lambda x: tf.image.resize(x, (9, 5), "bicubic"),
    **{
        f"old_{method}_{corners}": lambda x, given=((9, 13), method, corners): v1.image.resize(x, *given)
        for method in ("bilinear", "nearest")
        for corners in (False, True)
    },
    "shuffle": lambda x: nn.space_to_depth(nn.depth_to_space(x, 2), 4),
    "patches": lambda x: tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 2, 1, 1], "SAME"),
    "stft": lambda x: tf.abs(tf.signal.stft(tf.reshape(x, [-1, 192]), 30, 8)),
    "inverse_fft": lambda x: tf.signal.irfft(tf.signal.rfft(x) * (1 + 2j)),
    "fake_quant": lambda x: tf.quantization.fake_quant_with_min_max_args(x, -1.0, 2.0, 4),
    "boxes": lambda x: tf.image.non_max_suppression(tf.reshape(x, [-1, 4]), tf.reshape(x[..., 0], [-1]), 9, 0.1, 0.0),
    "segments": lambda x: tf.math.unsorted_segment_sum(x, ids(x)[:, :, 0, 0] - 1, 3),
    "branch": lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: x + 1, lambda: x * x),
    "loop": looped,
    "until": lambda x: tf.while_loop(lambda y: tf.reduce_sum(y * y) > 1, lambda y: (y / 2,), (x,))[0],
}


class Cases(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(np.random.default_rng(0).normal(size=(1, 1, 3, 4)).astype("float32"))

    @tf.function(input_signature=[tf.TensorSpec((None, 6, 8, 3), name="image")])
    def __call__(self, image):
        x = nn.conv2d(image, self.kernel, 1, "SAME")
        return {name: case(x) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("ops") / "model", Cases()
    tf.saved_model.save(model, path, model.__call__)
    port, image = ported(path), np.random.default_rng(1).normal(size=(3, 6, 8, 3)).astype("float32")
    assert_tidy(port.folder)
    return [(port.predict(x), model(x)) for x in (image, -image[:2])]


@pytest.mark.parametrize("name", CASES)
def test_op(outputs, name):
    for ours, theirs in outputs:
        assert_close(ours[name], theirs[name], 2e-5)


def test_tf1_loops_and_branches(tmp_path):
    image = np.random.default_rng(1).normal(size=(3, 6, 8, 4)).astype("float32")
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, v1.Session() as session:
            x = v1.placeholder("float32", (None, None, 8, 4), "x") * tf.constant([1.0, 2, 3, 4])
            made = {name: tf.identity(CASES[name](x), f"{name}_out") for name in ("branch", "loop", "until")}
            expected = [session.run(made, {"x:0": given}) for given in (image, -image)]
    finally:
        v1.enable_control_flow_v2()
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    port = ported(tmp_path / "graph.pb", outputs=[f"{name}_out" for name in made])
    for given, theirs in zip((image, -image), expected, strict=True):
        for ours, wanted in zip(port.predict({"x:0": given}).values(), theirs.values(), strict=True):
            assert_close(ours, wanted)
