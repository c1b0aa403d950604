"""Convolutions, pooling and resizing against TensorFlow. The recipes' tests cover the other modules."""

import numpy as np
import pytest
import torch

from tests.recipes.layer_oracle import assert_close, assert_ported, normal, run_channels_first
from tests.support import assert_same_bits
from tf2torch import nn

SIZES = {1: [(7,), (8,)], 2: [(7, 8), (2, 1)], 3: [(5, 6, 7)]}
WINDOWS = [(3, 2), (4, 1), (2, 3)]  # kernel and stride


@pytest.mark.parametrize(("kernel", "stride"), WINDOWS)
@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize(("suffix", "recipe"), [("", "conv"), ("Transpose", "conv_transpose")])
def test_same_convolutions(tmp_path, keras, suffix, recipe, rank, kernel, stride):
    layer = getattr(keras.layers, f"Conv{rank}D{suffix}")(3, kernel, stride, "same")
    module = getattr(nn, f"SameConv{suffix}{rank}d")(3, 3, kernel, stride)
    for size in SIZES[rank]:
        assert_ported(tmp_path, layer, module, recipe, (2, *size, 3), channels_first=True)


def test_groups(tmp_path, keras):
    layer, module = (
        keras.layers.Conv2D(4, (3, 2), (2, 1), "same", groups=2),
        nn.SameConv2d(4, 4, (3, 2), (2, 1), groups=2),
    )
    assert_ported(tmp_path, layer, module, "conv", (2, 8, 7, 4), channels_first=True)


@pytest.mark.parametrize(("stride", "dilation"), [((1, 1), (2, 3)), ((2, 3), (3, 2)), ((4, 5), (1, 2))])
def test_stride_with_dilation_and_groups(stride, dilation):
    """Keras has no such layers, so the oracle is the op. A transposed convolution is a convolution's gradient."""
    import tensorflow as tf

    settings = {"dilation": dilation, "groups": 2, "bias": False}
    conv = nn.SameConv2d(4, 4, (3, 2), stride, **settings)
    transposed = nn.SameConvTranspose2d(4, 4, (3, 2), stride, **settings)
    transposed.weight = conv.weight
    kernels = np.split(conv.weight.detach().permute(2, 3, 1, 0).numpy(), 2, -1)

    def convolve(x):
        groups = zip(tf.split(x, 2, -1), kernels, strict=True)
        return tf.concat([tf.nn.conv2d(*group, stride, "SAME", dilations=dilation) for group in groups], -1)

    x = normal(2, 7, 8, 4)
    assert_close(run_channels_first(conv, x), convolve(x))

    # The gradient of a linear map, read off from its response to every basis image.
    shape, y = (3 * stride[0], 2 * stride[1], 4), normal(1, 3, 2, 4)
    responses = convolve(np.eye(np.prod(shape), dtype="float32").reshape(-1, *shape)).numpy()
    assert_close(run_channels_first(transposed, y), (responses * y).sum((1, 2, 3)).reshape(1, *shape))


@pytest.mark.parametrize(("kernel", "stride"), [*WINDOWS, (2, None)])
@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize(("theirs", "ours"), [("Max", "Max"), ("Average", "Avg")])
def test_same_pooling(keras, theirs, ours, rank, kernel, stride):
    layer = getattr(keras.layers, f"{theirs}Pooling{rank}D")(kernel, stride, "same")
    module = getattr(nn, f"Same{ours}Pool{rank}d")(kernel, stride)
    for size in SIZES[rank]:
        x = normal(2, *size, 3) - 2  # mostly negative, so that padding with zeros would win
        assert_close(run_channels_first(module, x), layer(x))


def test_dilated_max_pooling():
    import tensorflow as tf

    x = normal(2, 7, 8, 3) - 2
    expected = tf.nn.dilation2d(x, tf.zeros((3, 2, 3)), [1, 2, 2, 1], "SAME", "NHWC", [1, 2, 3, 1])
    assert_close(run_channels_first(nn.SameMaxPool2d((3, 2), 2, dilation=(2, 3)), x), expected)


@pytest.mark.parametrize("size", [(14, 16), (3, 5), (7, 8), (1, 301)])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_resize_bilinear(size, dtype):
    import tensorflow as tf

    x = np.abs(30 * normal(2, 7, 8, 3)).astype(dtype)
    assert_close(run_channels_first(nn.ResizeBilinearV1(size), x), tf.compat.v1.image.resize_bilinear(x, size))


@pytest.mark.parametrize("block", [2, 3])
def test_depth_to_space(block):
    import tensorflow as tf

    x = normal(2, 3, 4, 2 * block**2)
    assert_same_bits(run_channels_first(nn.DepthToSpace(block), x), tf.nn.depth_to_space(x, block))


@pytest.mark.parametrize("block", [2, 3])
def test_space_to_depth(block):
    import tensorflow as tf

    x = normal(2, 6, 12, 2)
    assert_same_bits(run_channels_first(nn.SpaceToDepth(block), x), tf.nn.space_to_depth(x, block))


@pytest.mark.parametrize("module", [nn.SameConv2d(2, 2, 3, 2), nn.SameConvTranspose2d(2, 2, 2, 3), nn.SameAvgPool2d(3)])
def test_unbatched(module):
    x = torch.from_numpy(normal(2, 5, 4))
    torch.testing.assert_close(module(x), module(x[None])[0])


def test_a_leftover_padding_is_refused():
    with pytest.raises(TypeError):
        nn.SameConv2d(3, 3, 3, 2, 1)
    with pytest.raises(TypeError, match="padding"):
        nn.SameConvTranspose2d(3, 3, 3, padding=1)
    with pytest.raises(ValueError, match='"valid" or "same"'):
        nn.SeparableConv2d(3, 3, 3, padding=1)


@pytest.mark.parametrize("shape", [(2, 3, 3, 4), (2, 3, 1)])
def test_prelu_does_not_broadcast_over_other_axes(shape):
    with pytest.raises(ValueError, match="every axis after the batch"):
        nn.PReLU((3, 4))(torch.zeros(shape))
