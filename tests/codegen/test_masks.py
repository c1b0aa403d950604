"""Masks travel with tensors in Keras, and each layer has its own idea of them."""

import zipfile

import numpy as np
import pytest

import tf2torch
from tests.codegen.support import assert_close, assert_tidy, check_keras, imported, ported
from tests.support import randomise


def masked_branches(keras, x, y, state):
    layers = keras.layers
    for kind in (layers.SimpleRNN, layers.GRU, layers.LSTM):
        yield from kind(3, return_sequences=True, return_state=True)(x)
        yield kind(3, go_backwards=True)(x)
        yield kind(3, return_sequences=True, zero_output_for_mask=True)(x)
        yield from layers.Bidirectional(kind(3, return_state=True))(x)
        yield layers.Bidirectional(kind(3, return_sequences=True), "ave")(x)
    yield from layers.GRU(4, return_state=True)(x, initial_state=[state])
    yield layers.Bidirectional(layers.GRU(4))(x, initial_state=[state, state])
    yield layers.RNN([layers.LSTMCell(3), layers.GRUCell(2)], return_sequences=True)(x)
    for merge in (layers.Add(), layers.Multiply(), layers.Maximum(), layers.Concatenate(), layers.Concatenate(1)):
        joined = merge([x, y])
        yield from (joined, layers.GRU(2)(joined))
    for kept in (
        layers.Dense(3),
        layers.LayerNormalization(),
        layers.Dropout(0.1),
        layers.TimeDistributed(layers.Dense(2)),
    ):
        yield layers.GRU(2)(kept(x))
    yield layers.GRU(2)(layers.Conv1D(2, 1)(x))
    yield layers.GlobalMaxPooling1D()(x)
    # Keras 3 takes the masks off the inputs of this layer, so it gets tensors of its own.
    query, value = layers.Dense(4)(x), layers.Dense(4)(y)
    yield layers.GRU(2)(layers.Add()([query, layers.MultiHeadAttention(2, 2)(query, value)]))
    query = layers.Dense(4)(x)
    yield from layers.MultiHeadAttention(2, 3)(query, query, use_causal_mask=True, return_attention_scores=True)
    yield layers.Attention(use_scale=True)([x, y], use_causal_mask=True)
    yield layers.AdditiveAttention()([x, y])


@pytest.mark.filterwarnings("ignore:.*mask")
def test_masked_layers_give_what_keras_does(keras, rng, tmp_path):
    ids, steps, state = keras.Input((None,), dtype="int32"), keras.Input((None, 4)), keras.Input((4,))
    x, y = keras.layers.Embedding(5, 4, mask_zero=True)(ids), keras.layers.Masking(-1.0)(steps)
    outputs = [*masked_branches(keras, x, y, state), keras.layers.GlobalAveragePooling1D()(y)]
    model = randomise(keras.Model([ids, steps, state], outputs), rng)
    tokens = [[1, 2, 3, 0, 0], [0, 0, 4, 1, 2], [3, 0, 1, 0, 2], [0, 0, 0, 0, 0], [1, 1, 2, 3, 4]]
    values = rng.normal(size=(5, 5, 4)).astype("float32")
    values[rng.random((5, 5)) < 0.3] = -1
    given = rng.permutation(tokens).astype("int32"), values, rng.normal(size=(5, 4)).astype("float32")
    assert_tidy(check_keras(model, tmp_path, *given).folder)


def test_state_lasts_until_it_is_reset(keras, rng, tmp_path):
    steps = keras.Input((3, 2), batch_size=2)
    x = keras.layers.LSTM(3, stateful=True, return_sequences=True)(steps)
    model = randomise(keras.Model(steps, keras.layers.GRU(2, stateful=True)(x)), rng)
    model.save(tmp_path / "m.keras")
    port, calls = ported(tmp_path / "m.keras"), rng.normal(size=(3, 2, 3, 2)).astype("float32")
    expected = [model(x) for x in calls]
    for x, theirs in zip(calls, expected, strict=True):
        assert_close(*port.predict(x).values(), theirs)
    port.predict.__wrapped__.__globals__["model"]().reset_state()
    assert_close(*port.predict(calls[0]).values(), expected[0])


@pytest.mark.filterwarnings("ignore:.*mask")
def test_a_mask_passes_recurrent_layers_in_files_from_before_keras_3_16(rng, tmp_path):
    import keras

    layers = [keras.layers.Embedding(5, 4, mask_zero=True), keras.layers.GRU(3, return_sequences=True)]
    model = randomise(keras.Sequential([keras.Input((4,), dtype="int32"), *layers, keras.layers.GRU(2)]), rng)
    model.save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        for name in new.namelist():
            old.writestr(name, '{"keras_version": "3.3.3"}' if name == "metadata.json" else new.read(name))
    assert tf2torch.port(tmp_path / "old.keras", tmp_path / "net")
    padded, short = (imported(tmp_path / "net").predict(np.array([ids])) for ids in ([1, 2, 0, 0], [1, 2]))
    assert_close(*padded.values(), *short.values())
