"""The weights of a frozen Keras model are its variables, under their layers' names."""

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf2torch
from tests.support import assert_same_bits, randomise


def test_a_separable_convolution_and_the_constants_of_activations(keras, tmp_path, rng):
    layers = keras.layers
    first = layers.SeparableConv2D(4, 3, activation="gelu", name="separable_conv2d")
    stack = [keras.Input((8, 8, 3)), layers.Rescaling(0.5), first, layers.Activation("swish")]
    model = randomise(keras.Sequential(stack, name="net"), rng)
    traced = tf.function(lambda x: model(x), autograph=False).get_concrete_function(tf.TensorSpec((None, 8, 8, 3)))
    frozen = convert_variables_to_constants_v2(traced).graph.as_graph_def()
    (tmp_path / "model.pb").write_bytes(frozen.SerializeToString())
    with tf2torch.read(tmp_path / "model.pb") as checkpoint:
        names = {tensor.name for tensor in checkpoint.tensors.values() if tensor.role == "weight"}
        assert names == {f"net/separable_conv2d/{part}" for part in ("depthwise_kernel", "pointwise_kernel", "bias")}
        for name in ("net/separable_conv2d/pointwise_kernel", "net/pointwise_kernel"):  # the release gave the second
            assert_same_bits(checkpoint.find(name).read(), first.pointwise_kernel.numpy())
