"""A record's constructor, filled by its conversion, must compute what the Keras layer does."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import torch
from torch import nn

import tf2torch
import tf2torch.nn
from tests.recipes.layer_oracle import assert_close, normal, run_channels_first
from tests.support import migrated, randomise, save_objects
from tf2torch.recipes import Misfit
from tf2torch.recipes.registry import recipe_of_keras_class, traits_of

IMAGE, STEPS = (2, 7, 8, 4), (2, 5, 4)
LAYERS = [
    ("Dense", {"units": 3, "use_bias": False}, STEPS),
    ("Embedding", {"input_dim": 6, "output_dim": 3}, (2, 5)),
    ("Conv1D", {"filters": 6, "kernel_size": 2, "dilation_rate": 2}, STEPS),
    ("Conv2D", {"filters": 6, "kernel_size": 3, "strides": (2, 1), "padding": "same", "groups": 2}, IMAGE),
    ("DepthwiseConv2D", {"kernel_size": (2, 3), "depth_multiplier": 2, "use_bias": False}, IMAGE),
    ("SeparableConv2D", {"filters": 3, "kernel_size": 3, "depth_multiplier": 2, "strides": 2}, IMAGE),
    ("Conv2DTranspose", {"filters": 3, "kernel_size": (2, 4), "strides": 3}, IMAGE),
    ("Conv2DTranspose", {"filters": 3, "kernel_size": 3, "strides": 2, "padding": "same"}, IMAGE),
    ("BatchNormalization", {"epsilon": 0.1}, IMAGE),
    ("LayerNormalization", {"epsilon": 0.1}, STEPS),
    ("GroupNormalization", {"groups": 2}, IMAGE),
    ("RMSNormalization", {"epsilon": 0.1}, STEPS),
    ("PReLU", {"shared_axes": [1, 2]}, IMAGE),
    ("LSTM", {"units": 3, "return_sequences": True}, STEPS),
    ("GRU", {"units": 3, "return_sequences": True, "reset_after": False}, STEPS),
    ("SimpleRNN", {"units": 3, "return_sequences": True, "activation": "relu"}, STEPS),
    ("MultiHeadAttention", {"num_heads": 2, "key_dim": 2}, STEPS),
]


def assert_builds(folder, kind, settings, shape):
    layer, recipe = getattr(keras.layers, kind)(**settings), recipe_of_keras_class(kind)
    x = np.arange(10).reshape(shape) % 6 if kind == "Embedding" else normal(*shape)
    inputs = [x] * 3 if "Attention" in kind else [x]
    layer(*inputs)
    source = save_objects(folder / "m", it=randomise(layer, np.random.default_rng(0)))
    options = ", with: {reset_after: false}" if kind == "GRU" else ""
    weights = migrated(source, f"rules: [{{from: it, to: ., layer: {recipe.name}{options}}}]")

    shapes = {name: tuple(value.shape) for name, value in weights.items()}
    made = recipe.build({**layer.get_config(), "rank": len(shape)}, shapes)
    package, _, name = made.module.rpartition(".")
    module = getattr({"nn": nn, "tf2torch.nn": tf2torch.nn}[package], name)(*made.args, **made.kwargs).eval()
    module.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
    actual = run_channels_first(module, x) if "Conv" in kind or x.ndim == 4 else module(*map(torch.from_numpy, inputs))
    assert_close(actual[0] if isinstance(actual, tuple) else actual, layer(*inputs))


@pytest.mark.parametrize(("kind", "settings", "shape"), LAYERS)
def test_the_built_module_computes_the_layer(tmp_path, kind, settings, shape):
    if not hasattr(keras.layers, kind):
        pytest.skip("needs a later Keras")
    assert_builds(tmp_path, kind, settings, shape)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("Conv1D", {"filters": 2, "kernel_size": 2, "padding": "causal"}), ("LSTM", {"units": 2, "activation": "relu"})],
)
def test_no_module_is_built_that_would_compute_something_else(tmp_path, kind, settings):
    with pytest.raises(Misfit):
        assert_builds(tmp_path, kind, settings, STEPS)


def test_traits_follow_the_class_and_not_its_name():
    class Linear(nn.Module):
        pass

    assert traits_of(Linear()).axes is None
    assert traits_of(tf2torch.nn.SameConvTranspose2d(1, 1, 1)).output_axis == 1
    assert traits_of(nn.SyncBatchNorm(1)).channels_first and not traits_of(nn.LayerNorm(1)).channels_first


def test_records_need_neither_torch_nor_the_mapping():
    code = "import sys, tf2torch.recipes.registry; assert not {'torch', 'tf2torch.mapping', 'yaml'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
