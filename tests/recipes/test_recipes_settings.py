"""Recipes read a layer's stored config, and what they advise gives a right model."""

import pytest
import torch
from torch import nn

import tf2torch
import tf2torch.nn
from tests.recipes.layer_oracle import assert_close, assert_ported, load, normal, refusal_of_layer, save_model
from tests.support import write_mapping

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def notes(source, recipe, module):
    mapping = write_mapping(source.parent, f"rules: [{{from: it, to: ., layer: {recipe}}}]")
    return " ".join(tf2torch.load_into(module, source, mapping).notes)


@pytest.mark.parametrize("form", ["h5", "keras"])
def test_rms_scaling_is_noted_with_its_formula(tmp_path, form):
    import keras

    x, module = normal(4, 5) + 1, nn.RMSNorm(5)
    model, source = save_model(tmp_path, keras, [keras.layers.LayerNormalization(rms_scaling=True, name="it")], x, form)
    assert "weight * x / sqrt(x.var(-1, correction=0, keepdim=True) + eps)" in notes(source, "layer_norm", module)
    given = torch.from_numpy(x)
    assert_close(module.weight * given / torch.sqrt(given.var(-1, correction=0, keepdim=True) + 1e-3), model(x))


@pytest.mark.parametrize(
    ("kind", "options", "recipe", "module", "note"),
    [
        ("LSTM", {"units": 2}, "lstm", nn.LSTM(3, 2), ""),
        ("LSTM", {"units": 2, "activation": "relu"}, "lstm", nn.LSTM(3, 2), "it: its activation is relu"),
        ("GRU", {"units": 2, "recurrent_activation": "hard_sigmoid"}, "gru", nn.GRU(3, 2), "needs tf2torch.nn.GRU"),
        ("SimpleRNN", {"units": 2, "activation": "relu"}, "rnn", nn.RNN(3, 2), 'nonlinearity="relu"'),
        ("Conv1DTranspose", {"filters": 3, "kernel_size": 2}, "conv", nn.Conv1d(3, 3, 2), "`layer: conv_transpose`"),
        ("LayerNormalization", {}, "layer_norm", nn.LayerNorm(3), ""),
        ("LayerNormalization", {"axis": [1, 3]}, "layer_norm", nn.LayerNorm((4, 3)), "works on the axes [1, 3]"),
        ("RMSNormalization", {}, "layer_norm", nn.LayerNorm(3), "needs nn.RMSNorm"),
    ],
)
def test_what_a_stock_module_would_compute_otherwise_is_noted(tmp_path, kind, options, recipe, module, note):
    import keras

    x = normal(2, 4, 2, 3) if "axis" in options else normal(2, 4, 3)
    _, source = save_model(tmp_path, keras, [getattr(keras.layers, kind)(**options, name="it")], x, "keras")
    said = notes(source, recipe, module)
    assert note in said if note else "nn." not in said


def test_the_config_shows_reset_after_where_no_bias_does(tmp_path, keras):
    x, layer = normal(2, 4, 3), keras.layers.GRU(2, use_bias=False, return_sequences=True, name="it")
    model, source = save_model(tmp_path, keras, [layer], x, "h5")
    module = load(nn.GRU(3, 2, batch_first=True), source, "{from: it, to: ., layer: gru}")
    assert_close(module(torch.from_numpy(x))[0], model(x))
    with pytest.raises(tf2torch.Tf2TorchError, match="show reset_after=True"):
        load(module, source, "{from: it, to: ., layer: gru, with: {reset_after: false}}")


def test_prelu_with_the_channels_first(tmp_path, keras):
    shape = (2, 3, 3, 3)  # so that any order of the axes would load
    assert_ported(tmp_path, keras.layers.PReLU(shared_axes=[2, 3]), nn.PReLU(3), "prelu", shape)
    layer, options = keras.layers.PReLU(shared_axes=[2]), "with: {shared: false, channels_first: true}"
    assert f"tf2torch.nn.PReLU((3, 1, 3)), and add `{options}`" in refusal_of_layer(tmp_path, layer, "prelu", shape)
    assert_ported(tmp_path, layer, tf2torch.nn.PReLU((3, 1, 3)), f"prelu, {options}", shape)


@pytest.mark.parametrize(("shared_axes", "module"), [([2, 3], nn.PReLU(3)), (None, tf2torch.nn.PReLU((3, 4, 4)))])
def test_a_prelu_with_the_channels_first_is_inferred(tmp_path, shared_axes, module):
    import keras

    _, source = save_model(tmp_path, keras, [keras.layers.PReLU(shared_axes=shared_axes)], normal(2, 3, 4, 4), "keras")
    result = tf2torch.infer_mapping(source, nn.Sequential(module))
    assert result and result.report, str(result)
