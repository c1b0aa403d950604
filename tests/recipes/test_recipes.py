import numpy as np
import pytest
import torch
from torch import nn

import tf2torch.nn
from tests.recipes.layer_oracle import (
    assert_close,
    assert_ported,
    load,
    normal,
    port,
    refusal,
    refusal_of_layer,
    run_channels_first,
    save_model,
)
from tests.support import assert_same_bits, migrated, random_tensors, save_named, write_mapping
from tf2torch.common.errors import Tf2TorchError


@pytest.mark.parametrize("bias", [True, False])
def test_dense(tmp_path, keras, bias):
    assert_ported(tmp_path, keras.layers.Dense(4, use_bias=bias), nn.Linear(4, 4, bias), "dense", (3, 4))


@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv(tmp_path, keras, rank, size):
    layer, module = (
        getattr(keras.layers, f"Conv{rank}D")(3, 3, strides=2),
        getattr(nn, f"Conv{rank}d")(3, 3, 3, 2),
    )
    assert_ported(tmp_path, layer, module, "conv", (2, *[size] * rank, 3), channels_first=True)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("scale", [True, False])
def test_batch_norm(tmp_path, keras, scale, center):
    layer, module = keras.layers.BatchNormalization(scale=scale, center=center), nn.BatchNorm2d(3, eps=1e-3)
    nn.init.normal_(module.weight), nn.init.normal_(module.bias)
    assert_ported(tmp_path, layer, module, "batch_norm", (2, 5, 4, 3), channels_first=True)


def test_batch_norm_into_a_module_without_affine_parameters(tmp_path, keras):
    layer = keras.layers.BatchNormalization(scale=False, center=False)
    assert_ported(tmp_path, layer, nn.BatchNorm1d(3, eps=1e-3, affine=False), "batch_norm", (5, 3))


@pytest.mark.parametrize(("scale", "center"), [(True, True), (True, False), (False, True)])
def test_layer_norm(tmp_path, keras, scale, center):
    layer = keras.layers.LayerNormalization(scale=scale, center=center)
    assert_ported(tmp_path, layer, nn.LayerNorm(5, eps=1e-3), "layer_norm", (2, 3, 5))


def test_embedding(tmp_path, keras):
    layer, ids = keras.layers.Embedding(4, 4), np.array([[3, 0, 1]])
    layer(ids)
    module = port(tmp_path, layer, nn.Embedding(4, 4), "embedding")
    assert_same_bits(module(torch.from_numpy(ids)).detach(), layer(ids))


def test_tf1_spellings(tmp_path, rng):
    t = random_tensors(rng, {"conv/weights": (3, 3, 2, 4), "conv/biases": (4,), "table": (5, 2)})
    mapping = "rules: [{from: conv, to: c, layer: conv}, {from: table, to: e, layer: embedding}]"
    result = migrated(save_named(tmp_path / "m", t), mapping)
    assert_same_bits(result["c.bias"], t["conv/biases"])
    assert_same_bits(result["c.weight"], t["conv/weights"].transpose(3, 2, 0, 1))
    assert_same_bits(result["e.weight"], t["table"])


@pytest.mark.parametrize(
    ("shape", "flatten"), [((3, 4, 2), "[3, 4, 2]"), ((4, 4, 4), "4"), ((5, 3), "3"), ((2, 3, 2, 3), "3")]
)
def test_dense_after_flatten(tmp_path, keras, shape, flatten):
    x, layer = normal(2, *shape), keras.layers.Dense(3)
    flat = keras.layers.Flatten()(x)
    layer(flat)
    module = port(tmp_path, layer, nn.Linear(x[0].size, 3), f"dense, with: {{flatten: {flatten}}}")
    assert_close(module(torch.from_numpy(x).movedim(-1, 1).flatten(1)), layer(flat))


def test_a_channels_first_flatten_needs_the_same_reordering(tmp_path, keras):
    x, layer = normal(2, 2, 3, 4), keras.layers.Dense(3)
    flat = keras.layers.Flatten(data_format="channels_first")(x)
    layer(flat)
    module = port(tmp_path, layer, nn.Linear(24, 3), "dense, with: {flatten: [3, 4, 2]}")
    assert_close(module(torch.from_numpy(x).flatten(1)), layer(flat))


@pytest.mark.parametrize("size", [7, 8])
def test_causal_dilated_conv(tmp_path, keras, size):
    layer = keras.layers.Conv1D(4, 3, padding="causal", dilation_rate=2)
    module = nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(4, 4, 3, dilation=2))
    rule = "conv, rename: {weight: 1.weight, bias: 1.bias}"
    assert_ported(tmp_path, layer, module, rule, (2, size, 4), channels_first=True)


@pytest.mark.parametrize(("size", "multiplier"), [(7, 1), (8, 3)])
@pytest.mark.parametrize("rank", [1, 2])
def test_depthwise_conv(tmp_path, keras, rank, size, multiplier):
    layer = getattr(keras.layers, f"DepthwiseConv{rank}D")(3, 2, "same", depth_multiplier=multiplier)
    module = getattr(tf2torch.nn, f"SameConv{rank}d")(3, 3 * multiplier, 3, 2, groups=3)
    assert_ported(tmp_path, layer, module, "depthwise_conv", (2, *[size] * rank, 3), channels_first=True)


@pytest.mark.parametrize(
    ("padding", "stride", "dilation", "bias"), [("valid", 1, 1, False), ("same", 2, 1, True), ("same", 1, 2, True)]
)
def test_separable_conv(tmp_path, keras, padding, stride, dilation, bias):
    shared = {"padding": padding, "depth_multiplier": 2}
    layer = keras.layers.SeparableConv2D(6, 3, stride, dilation_rate=dilation, use_bias=bias, **shared)
    module = tf2torch.nn.SeparableConv2d(3, 6, 3, stride, dilation=dilation, bias=bias, **shared)
    assert_ported(tmp_path, layer, module, "separable_conv", (2, 7, 8, 3), channels_first=True)


def test_separable_conv_into_a_sequential(tmp_path, keras):
    module = nn.Sequential(nn.Conv1d(3, 6, 3, groups=3, bias=False), nn.Conv1d(6, 4, 1))
    rule = "separable_conv, rename: {depthwise: 0, pointwise: 1}"
    layer = keras.layers.SeparableConv1D(4, 3, depth_multiplier=2)
    assert_ported(tmp_path, layer, module, rule, (2, 7, 3), channels_first=True)


@pytest.mark.parametrize(("kernel", "stride", "filters"), [(3, 2, 3), (2, 3, 4)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_transpose(tmp_path, keras, rank, kernel, stride, filters):
    layer = getattr(keras.layers, f"Conv{rank}DTranspose")(filters, kernel, stride)
    module = getattr(nn, f"ConvTranspose{rank}d")(3, filters, kernel, stride, output_padding=max(stride - kernel, 0))
    assert_ported(tmp_path, layer, module, "conv_transpose", (2, *(3, 4, 5)[:rank], 3), channels_first=True)


@pytest.mark.parametrize(("scale", "center"), [(True, True), (True, False), (False, True)])
def test_group_norm(tmp_path, keras, scale, center):
    layer = keras.layers.GroupNormalization(2, scale=scale, center=center)
    assert_ported(tmp_path, layer, nn.GroupNorm(2, 6, eps=1e-3), "group_norm", (2, 5, 4, 6), channels_first=True)


def test_instance_norm(tmp_path, keras):
    layer, module = keras.layers.GroupNormalization(-1), nn.InstanceNorm2d(3, eps=1e-3, affine=True)
    assert_ported(tmp_path, layer, module, "group_norm", (2, 5, 4, 3), channels_first=True)


@pytest.mark.parametrize(("shared_axes", "slopes"), [([1, 2], 3), ([1, 2, 3], 1)])
def test_prelu(tmp_path, keras, shared_axes, slopes):
    layer = keras.layers.PReLU(shared_axes=shared_axes)
    assert_ported(tmp_path, layer, nn.PReLU(slopes), "prelu", (2, 5, 4, 3), channels_first=True)


@pytest.mark.parametrize(("shared_axes", "slopes"), [(None, (3, 4, 4)), ([1], (3, 1, 4))])
def test_unshared_prelu(tmp_path, keras, shared_axes, slopes):
    layer, shape = keras.layers.PReLU(shared_axes=shared_axes), (2, 4, 4, 3)
    assert f"Use tf2torch.nn.PReLU({slopes})" in refusal_of_layer(tmp_path, layer, "prelu", shape)
    assert_ported(tmp_path, layer, tf2torch.nn.PReLU(slopes), "prelu, with: {shared: false}", shape, True)


@pytest.mark.parametrize("form", ["checkpoint", "h5", "keras"])
def test_a_model_of_many_kinds(tmp_path, keras, form):
    x, layers = normal(2, 7, 6, 3), keras.layers
    kinds = {
        "conv": (layers.Conv2D(4, 3, padding="same", name="a"), tf2torch.nn.SameConv2d(3, 4, 3)),
        "depthwise_conv": (layers.DepthwiseConv2D(2, name="b"), nn.Conv2d(4, 4, 2, groups=4)),
        "separable_conv": (layers.SeparableConv2D(4, 3, name="c"), tf2torch.nn.SeparableConv2d(4, 4, 3)),
        "conv_transpose": (layers.Conv2DTranspose(4, 2, name="d"), nn.ConvTranspose2d(4, 4, 2)),
        "batch_norm": (layers.BatchNormalization(scale=False, name="e"), nn.BatchNorm2d(4, 1e-3)),
        "group_norm": (layers.GroupNormalization(2, center=False, name="f"), nn.GroupNorm(2, 4, 1e-3)),
        "prelu": (layers.PReLU(shared_axes=[1, 2], name="g"), nn.PReLU(4)),
    }
    theirs, ours = zip(*kinds.values(), strict=True)
    model, source = save_model(tmp_path, keras, theirs, x, form)
    rules = ", ".join(f"{{from: {theirs[i].name}, to: {i}, layer: {kind}}}" for i, kind in enumerate(kinds))
    assert_close(run_channels_first(load(nn.Sequential(*ours), source, rules), x), model(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_convolutions_from_tflite(tmp_path):
    import tensorflow as tf

    # As many outputs as inputs, so that swapped axes would load.
    x, up, each = normal(1, 4, 5, 3), normal(3, 2, 3, 3), normal(2, 2, 3, 2)

    @tf.function(input_signature=[tf.TensorSpec(x.shape)], autograph=False)
    def network(x):
        x = tf.nn.conv2d_transpose(x, up, (1, 8, 10, 3), 2, name="up")
        return tf.nn.depthwise_conv2d(x, each, [1] * 4, "VALID", name="each")

    source = tmp_path / "m.tflite"
    source.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([network.get_concrete_function()]).convert())
    with tf2torch.read(source) as checkpoint:
        paths = {tensor.shape: path for path, tensor in checkpoint.tensors.items()}
    module = nn.Sequential(
        tf2torch.nn.SameConvTranspose2d(3, 3, (3, 2), 2, bias=False), nn.Conv2d(3, 6, 2, groups=3, bias=False)
    )
    rules = (
        f'{{from: "{paths[3, 3, 2, 3]}", to: 0, layer: conv_transpose}}, '
        f'{{from: "{paths[1, 2, 2, 6]}", to: 1, layer: depthwise_conv}}'
    )
    tf2torch.load_into(module, source, write_mapping(tmp_path, f'rules: [{rules}]\nignore: ["**"]'))
    assert_close(run_channels_first(module, x), network(x))


def test_fold_bias(tmp_path, keras):
    x = normal(2, 7, 6, 3)
    layers = [keras.layers.Conv2D(4, 3, name="conv1"), keras.layers.BatchNormalization(name="norm1")]
    model, source = save_model(tmp_path, keras, layers, x)
    fold = '{from: "norm{i}", to: 1, layer: batch_norm, with: {fold_bias: "conv{i}"}}'

    def pair(bias):
        return nn.Sequential(nn.Conv2d(3, 4, 3, bias=bias), nn.BatchNorm2d(4, 1e-3))

    module = load(pair(False), source, f"{{from: conv1, to: 0, layer: conv, omit: bias}}, {fold}")
    assert_close(run_channels_first(module, x), model(x))
    with pytest.raises(Tf2TorchError, match=r"also folded in by(.|\n)*Add `omit: bias`"):
        load(pair(True), source, f"{{from: conv1, to: 0, layer: conv}}, {fold}")
    with pytest.raises(Tf2TorchError, match=r"not mapped(.|\n)*bias"):
        load(
            pair(False),
            source,
            "{from: conv1, to: 0, layer: conv, omit: bias}, {from: norm1, to: 1, layer: batch_norm}",
        )


STATISTICS = {"it/moving_mean": (4,), "it/moving_variance": (4,)}
SEPARABLE = {"it/depthwise_kernel": (3, 3, 2, 2), "it/pointwise_kernel": (1, 1, 4, 5), "it/bias": (5,)}


@pytest.mark.parametrize(
    ("shapes", "rule", "message"),
    [
        ({"it/kernel": (12, 2)}, "dense, with: {flatten: 5}", "does not give the 12 inputs"),
        ({"it/kernel": (12, 2)}, "dense, with: {flatten: [2, 2, 2]}", "does not give the 12 inputs"),
        ({"it/kernel": (12, 2)}, "conv", "where 3 or 4 or 5 axes are expected"),
        ({"it/kernel": (12, 2)}, "attention", "it has no query"),
        ({"it/kernel": (12, 2)}, "dense, rename: {wieght: w}", "writes no `wieght` to rename"),
        ({"it/kernel": (2, 2), "it/bias": (2,)}, "dense, rename: {weight: bias}", "out.bias"),
        ({"it/kernel": (3, 3, 2, 4), "it/bias": (4,)}, "conv_transpose", "where (2,) is expected"),
        ({**SEPARABLE, "it/pointwise_kernel": (1, 1, 2, 5)}, "separable_conv", "(1, 1, 4, 5) is expected"),
        (SEPARABLE, "separable_conv, rename: {bias: b}", "writes no `bias` to rename"),
        ({**STATISTICS, "it/gamma": (4,)}, "group_norm", "it has moving statistics"),
        ({"it/moving_mean": (2, 2)}, "batch_norm", "torch normalises over one axis"),
        ({**STATISTICS, "c/kernel": (2, 4)}, "batch_norm, with: {fold_bias: c}", "the layer in `fold_bias`"),
        ({**STATISTICS, "c/bias": (3,)}, "batch_norm, with: {fold_bias: c}", "has 3 channels, but this one 4"),
        (STATISTICS, "batch_norm, with: {fold_bias: absent}", "absent"),
    ],
)
def test_refusals(tmp_path, rng, shapes, rule, message):
    assert message in refusal(save_named(tmp_path / "m", random_tensors(rng, shapes)), rule)


def test_quantised_kernels_are_refused(tmp_path):
    assert "is quantised" in refusal(save_named(tmp_path / "m", {"it/kernel": np.ones((2, 2), "int8")}), "dense")
