import numpy as np
import pytest
import torch
from torch import nn

import tf2torch.nn
from tests.recipes.layer_oracle import (
    assert_close,
    hard_sigmoid_of,
    load,
    normal,
    port,
    refusal,
    refusal_of_layer,
    save_model,
)
from tests.support import random_tensors, randomise, save_named, save_objects
from tf2torch.common.errors import Tf2TorchError

X = normal(2, 5, 3)
KINDS = {"lstm": ("LSTM", nn.LSTM), "gru": ("GRU", nn.GRU), "rnn": ("SimpleRNN", nn.RNN)}
FORMS = ["checkpoint", "h5", "keras"]


def outputs(module, x=X):
    return module(torch.from_numpy(x))[0]


def assert_sequence_ported(folder, layer, module, rule, x=X):
    layer(x)
    assert_close(outputs(port(folder, layer, module, rule), x), layer(x))


@pytest.mark.parametrize(("bias", "units", "steps"), [(True, 3, 4), (False, 4, 5)])
@pytest.mark.parametrize("kind", KINDS)
def test_one_layer(tmp_path, keras, kind, bias, units, steps):
    name, module = KINDS[kind]
    layer = getattr(keras.layers, name)(units, use_bias=bias, return_sequences=True)
    rule = "gru, with: {reset_after: true}" if kind == "gru" and not bias else kind
    assert_sequence_ported(tmp_path, layer, module(3, units, bias=bias, batch_first=True), rule, normal(2, steps, 3))


def test_a_missing_bias_becomes_zeros(tmp_path, keras):
    layer = keras.layers.LSTM(4, use_bias=False, return_sequences=True)
    assert_sequence_ported(tmp_path, layer, nn.LSTM(3, 4, batch_first=True), "lstm")


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("reset_after", [False, True])
def test_gru_variants(tmp_path, keras, reset_after, hard):
    theirs, ours = ("hard_sigmoid", hard_sigmoid_of(keras)) if hard else ("sigmoid", "sigmoid")
    layer = keras.layers.GRU(4, reset_after=reset_after, recurrent_activation=theirs, return_sequences=True)
    module = tf2torch.nn.GRU(3, 4, batch_first=True, reset_after=reset_after, recurrent_activation=ours)
    rule = f"gru, with: {{reset_after: {str(reset_after).lower()}}}"
    assert_sequence_ported(tmp_path, layer, module, rule, 3 * X)  # large enough to saturate the gates


def test_hard_sigmoid_lstm_in_both_directions(tmp_path, keras):
    layer = keras.layers.Bidirectional(keras.layers.LSTM(3, recurrent_activation="hard_sigmoid", return_sequences=True))
    module = tf2torch.nn.LSTM(3, 3, batch_first=True, bidirectional=True, recurrent_activation=hard_sigmoid_of(keras))
    assert_sequence_ported(tmp_path, layer, module, "lstm", 3 * X)


@pytest.mark.parametrize(("kind", "activation"), [("LSTM", "relu"), ("LSTM", "softsign"), ("GRU", "elu")])
def test_other_activations(tmp_path, keras, kind, activation):
    layer = getattr(keras.layers, kind)(4, activation=activation, return_sequences=True)
    reset = {"reset_after": True} if kind == "GRU" else {}
    module = getattr(tf2torch.nn, kind)(3, 4, batch_first=True, activation=activation, **reset)
    assert_sequence_ported(tmp_path, layer, module, kind.lower())


def test_lstm_cells(tmp_path, keras):
    import tensorflow as tf

    x, state = normal(2, 3), [normal(2, 4), normal(4, 2).T.copy()]
    hard = tf2torch.nn.LSTMCell(3, 4, recurrent_activation=hard_sigmoid_of(keras))
    for activation, module in [("sigmoid", nn.LSTMCell(3, 4)), ("hard_sigmoid", hard)]:
        cell = keras.layers.LSTMCell(4, recurrent_activation=activation)
        cell(x, tf.unstack(state))
        port(tmp_path, cell, module, "lstm, with: {cell: true}")
        assert_close(
            torch.stack(module(torch.from_numpy(x), tuple(map(torch.from_numpy, state)))), cell(x, tf.unstack(state))[1]
        )


def test_reset_before_cell(tmp_path, keras):
    import tensorflow as tf

    x, state = normal(2, 3), normal(2, 4)
    cell = keras.layers.GRUCell(4, reset_after=False, recurrent_activation="hard_sigmoid")
    cell(x, [tf.constant(state)])
    module = tf2torch.nn.GRUCell(3, 4, reset_after=False, recurrent_activation=hard_sigmoid_of(keras))
    port(tmp_path, cell, module, "gru, with: {cell: true, reset_after: false}")
    assert_close(module(torch.from_numpy(x), torch.from_numpy(state)), cell(x, [tf.constant(state)])[0])


@pytest.mark.parametrize(("kind", "form"), [*(("lstm", form) for form in FORMS), ("gru", "keras"), ("rnn", "h5")])
def test_stacked_bidirectional_layers(tmp_path, keras, kind, form):
    name, module = KINDS[kind]
    layers = [
        keras.layers.Bidirectional(getattr(keras.layers, name)(4, return_sequences=not i), name=f"level{i + 1}")
        for i in range(2)
    ]
    model, source = save_model(tmp_path, keras, layers, X, form)
    rule = f'{{from: "level{{i:int}}", to: ., layer: {kind}, with: {{index: "{{i-1}}"}}}}'
    final = load(module(3, 4, 2, batch_first=True, bidirectional=True), source, rule)(torch.from_numpy(X))[1]
    hidden = final[0] if kind == "lstm" else final
    assert_close(torch.cat([hidden[-2], hidden[-1]], -1), model(X))


@pytest.mark.parametrize("form", FORMS)
def test_stacked_cells(tmp_path, keras, form):
    # Names that sort against the stack's order, and equal shapes, so that a swap would load.
    cells = [keras.layers.LSTMCell(3, name=name) for name in ("lstm_cell_2", "lstm_cell_1", "lstm_cell")]
    model, source = save_model(tmp_path, keras, [keras.layers.RNN(cells, return_sequences=True, name="it")], X, form)
    rules = "{from: it, to: ., layer: lstm}"
    if form == "h5":
        assert "give each an `index`" in refusal(source, "lstm")
        rules = '{from: "it/*/lstm_cell{i:suffix}", to: ., layer: lstm, with: {index: "{2-i}"}}'
    elif form == "checkpoint" and keras.__name__ == "keras":
        import tensorflow as tf

        # Keras 3 leaves stacked cells out of a checkpoint, which must not pass for a migration.
        assert not [name for name, shape in tf.train.list_variables(str(source)) if shape]
        assert "matches nothing" in refusal(source, "lstm")
        return
    module = load(nn.LSTM(3, 3, 3, batch_first=True), source, rules)
    assert_close(outputs(module), model(X))


@pytest.mark.parametrize("form", FORMS)
def test_a_backward_layer_of_its_own(tmp_path, keras, form):
    forward = keras.layers.GRU(4, return_sequences=True, name="ahead")
    backward = keras.layers.GRU(4, return_sequences=True, go_backwards=True, name="behind")
    layer = keras.layers.Bidirectional(forward, backward_layer=backward, name="it")
    model, source = save_model(tmp_path, keras, [layer], X, form)
    rules = "{from: it, to: ., layer: gru}"
    if form == "h5" and keras.__name__ == "keras":
        assert "the backward one with `with: {reverse: true}`" in refusal(source, "gru")
        rules = (
            "{from: it/forward_ahead, to: ., layer: gru}, {from: it/behind, to: ., layer: gru, with: {reverse: true}}"
        )
    module = load(nn.GRU(3, 4, batch_first=True, bidirectional=True), source, rules)
    assert_close(outputs(module), model(X))


def test_reverse(tmp_path, keras, rng):
    ahead, behind = (keras.layers.GRU(4, return_sequences=True, go_backwards=back) for back in (False, True))
    for layer in (ahead, behind):
        layer(X)
        randomise(layer, rng)
    rules = "{from: ahead, to: ., layer: gru}, {from: behind, to: ., layer: gru, with: {reverse: true}}"
    source = save_objects(tmp_path / "m", ahead=ahead, behind=behind)
    module = load(nn.GRU(3, 4, batch_first=True, bidirectional=True), source, rules)
    assert_close(outputs(module), np.concatenate([ahead(X), behind(X)[:, ::-1]], -1))


@pytest.mark.parametrize(
    ("form", "padding", "stride", "dilation", "bias"),
    [("checkpoint", "valid", 1, 1, False), ("h5", "same", 2, 1, True), ("keras", "same", 1, 2, True)],
)
def test_conv_lstm(tmp_path, keras, form, padding, stride, dilation, bias):
    x = normal(2, 3, 7, 6, 3)
    layer = keras.layers.ConvLSTM2D(
        3, (3, 2), stride, padding, dilation_rate=dilation, use_bias=bias, return_sequences=True, name="it"
    )
    model, source = save_model(tmp_path, keras, [layer], x, form)
    default = "keras2_hard_sigmoid" if keras.__name__ == "tf_keras" else "sigmoid"
    module = tf2torch.nn.ConvLSTM2d(
        3, 3, (3, 2), stride, padding=padding, dilation=dilation, bias=bias, recurrent_activation=default
    )
    load(module, source, "{from: it, to: ., layer: conv_lstm}")
    assert_close(module(torch.from_numpy(x).movedim(-1, 2))[0].movedim(2, -1), model(x))


@pytest.mark.parametrize(
    ("name", "settings", "rule", "message"),
    [
        ("GRU", {"reset_after": False}, "gru", "Use tf2torch.nn.GRU or tf2torch.nn.GRUCell with reset_after=False"),
        ("GRU", {"reset_after": False}, "gru, with: {reset_after: true}", "add `with: {reset_after: false}`"),
        ("GRU", {}, "gru, with: {reset_after: false}", "two rows of bias show reset_after=True"),
        ("GRU", {"use_bias": False}, "gru", "does not show the GRU's `reset_after`"),
        ("GRU", {}, "lstm", "does not hold 4 gates"),
        ("LSTM", {}, "gru", "does not hold 3 gates"),
        ("LSTM", {}, "rnn", "its recurrent_kernel has shape (2, 8)"),
        ("LSTM", {}, "lstm, with: {forget_bias: 1}", "Remove `forget_bias`"),
        ("LSTM", {}, "lstm, with: {index: first}", "`index` must be a whole number"),
        ("LSTM", {}, "lstm, with: {cell: true, reverse: true}", "a cell's names have no place for"),
    ],
)
def test_refusals(tmp_path, keras, name, settings, rule, message):
    assert message in refusal_of_layer(tmp_path, getattr(keras.layers, name)(2, **settings), rule, X.shape)


@pytest.mark.parametrize("option", ["cell", "reverse"])
def test_two_directions_are_not_one(tmp_path, keras, option):
    layer = keras.layers.Bidirectional(keras.layers.SimpleRNN(2))
    assert "it holds 2 cells" in refusal_of_layer(tmp_path, layer, f"rnn, with: {{{option}: true}}", X.shape)


@pytest.mark.parametrize(("module", "cell"), [(nn.GRU, "false"), (nn.GRUCell, "true")])
def test_torchs_gru_is_refused_reset_before_weights(tmp_path, keras, module, cell):
    layer = keras.layers.GRU(4, reset_after=False)
    layer(X)
    with pytest.raises(Tf2TorchError, match="cannot do with any"):
        port(tmp_path, layer, module(3, 4), f"gru, with: {{reset_after: false, cell: {cell}}}")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"kernel": (5, 7), "bias": (7,)}, "does not hold 4 gates"),
        ({"kernel": (2, 8), "bias": (8,)}, "too few rows"),
        ({"kernel": (5, 8), "bias": (8,), "projection/kernel": (3, 1)}, "does not take 2 units"),
        ({"a_cell/kernel": (5, 8), "b_cell/kernel": (4, 8)}, "do not show their order"),
    ],
)
def test_tensors_that_are_no_plain_lstm(tmp_path, rng, shapes, message):
    tensors = random_tensors(rng, {f"it/{name}": shape for name, shape in shapes.items()})
    assert message in refusal(save_named(tmp_path / "m", tensors), "lstm")
