"""What is an input, a setting and an output, in graphs that do not say."""

import numpy as np
import pytest
import tensorflow as tf

import tf2torch
from tests.frontends.recorded import assert_outputs, inputs_of, recorded
from tf2torch import Tf2TorchError

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore")


def dense(x):
    with v1.variable_scope("", reuse=v1.AUTO_REUSE):
        return x @ v1.get_variable("kernel", (4, 4), initializer=v1.random_normal_initializer(seed=1))


def batch(name):
    return v1.placeholder(tf.float32, (None, 4), name)


def minimize(loss):
    v1.train.GradientDescentOptimizer(0.1).minimize(loss)


def autoencoder(x):
    y = tf.tanh(dense(x))
    minimize(tf.reduce_mean(tf.square(y - x)))
    return y


def residual_with_summaries(x):
    hidden = dense(x)
    v1.summary.scalar("spread", tf.sqrt(tf.reduce_mean(tf.square(hidden - tf.reduce_mean(hidden)))))
    y = hidden + batch("enlarged")
    v1.summary.histogram("scaled", y * 255)
    minimize(tf.reduce_mean(tf.square(y - batch("truth"))))
    return y


def hand_written_entropy(x):
    y, truth = tf.nn.softmax(dense(x)), batch("truth")
    tf.reduce_mean(tf.cast(tf.equal(tf.argmax(y, 1), tf.argmax(truth, 1)), tf.float32))
    minimize(-tf.reduce_sum(truth * tf.math.log(tf.clip_by_value(y, 1e-7, 1))))
    return y


def loss_without_optimizer(x):
    logits = dense(x)
    tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(batch("truth"), logits))
    v1.summary.histogram("p", y := tf.nn.softmax(logits))
    return y


def saved(folder, build):
    with tf.Graph().as_default(), v1.Session() as session:
        y = build(batch("x"))
        session.run(v1.global_variables_initializer())
        kernel = session.run(v1.trainable_variables()[0])
        return v1.train.Saver().save(session, str(folder / "model")), y.op.name, kernel


@pytest.mark.parametrize("build", [autoencoder, residual_with_summaries, hand_written_entropy, loss_without_optimizer])
def test_the_prediction_is_found(tmp_path, build):
    source, name, _ = saved(tmp_path, build)
    graph = recorded(source, tmp_path).graph
    assert list(graph.outputs) == [name] and "truth" not in graph.inputs


def test_two_towers_are_listed(tmp_path):
    def siamese(x):
        left, right = tf.tanh(dense(x), "left"), tf.tanh(dense(batch("other")), "right")
        minimize(tf.reduce_mean(tf.abs(left - right)))
        return left

    with pytest.raises(Tf2TorchError, match="It may be one of: left, right"):
        recorded(saved(tmp_path, siamese)[0], tmp_path)


def test_settings_go_by_what_the_graph_does_with_them(tmp_path):
    def build(x):
        x = v1.nn.dropout(x, keep_prob=v1.placeholder(tf.float32, name="dropout"))
        x = tf.nn.dropout(x, rate=v1.placeholder_with_default(0.5, (), "p"))
        v1.disable_control_flow_v2()
        try:
            x = tf.cond(v1.placeholder(tf.bool, (), "mode"), lambda: x + 0, lambda: tf.nn.dropout(x, 0.5))
        finally:
            v1.enable_control_flow_v2()
        return dense(x) * v1.placeholder_with_default(3.0, (), "drop_scale")

    source, _, kernel = saved(tmp_path, build)
    trace = recorded(source, tmp_path)
    assert list(trace.graph.inputs) == ["x"] and not any("samples" in note for note in trace.graph.notes)
    assert_outputs(trace, inputs_of(trace)[0] @ kernel * 3)


def test_an_input_may_hold_the_settings_for_inference(tmp_path):
    def build(x):
        return dense(v1.nn.dropout(x, keep_prob=v1.placeholder(tf.float32, name="keep")))

    source, _, kernel = saved(tmp_path, build)
    x = np.ones((2, 4), "float32")
    assert_outputs(recorded(source, tmp_path, inputs={"x:0": x, "keep:0": 1.0}), x @ kernel)
    with pytest.raises(Tf2TorchError, match=r"keep is a setting, and is 1\.0"):
        recorded(source, tmp_path, inputs={"x": x, "keep": 0.5})


def test_a_graph_is_fed_behind_its_text_input(tmp_path):
    def build(_):
        numbers = tf.strings.to_number(v1.placeholder(tf.string, (None,), "text"))
        return tf.identity(dense(tf.reshape(numbers, (-1, 4), "features")), "y")

    source, _, kernel = saved(tmp_path, build)
    with pytest.raises(Tf2TorchError, match=r"input_tensors.*features"):
        recorded(source, tmp_path)
    trace = recorded(source, tmp_path, input_tensors="features")
    assert list(trace.graph.inputs) == ["features"]
    assert_outputs(trace, inputs_of(trace)[0] @ kernel)
    with pytest.raises(Tf2TorchError, match="y does not depend on x"):
        recorded(source, tmp_path, input_tensors="x")


def test_a_model_that_samples_is_not_compared(tmp_path):
    import keras
    from torch import nn

    x = keras.Input((4,))
    keras.Model(x, keras.layers.Dense(3)(keras.layers.Dropout(0.5)(x, training=True))).save(tmp_path / "m.keras")
    with pytest.raises(Tf2TorchError, match="samples at random"):
        tf2torch.infer_mapping(tmp_path / "m.keras", nn.Linear(4, 3), tmp_path / "m.yaml")
