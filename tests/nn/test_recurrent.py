"""The loop over time keeps torch's interface. The recipes' tests compare its arithmetic with Keras."""

from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.testing import assert_close

from tf2torch import nn
from tf2torch.nn.gates import Activation

HARD = {"recurrent_activation": "keras2_hard_sigmoid"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_open_gates(ours, theirs):
    """Saturated gates are 1 under every activation, and then the place of the reset makes no difference."""
    for name, parameter in theirs.named_parameters():
        if name.startswith("bias_ih"):
            shifts = [40, -40, 0] if isinstance(theirs, torch.nn.GRU) else [40, 40, 0, 40]
            parameter.data += torch.tensor(shifts).repeat_interleave(theirs.hidden_size)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("form", ["time first", "batch first", "unbatched", "packed"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", ["GRU", "LSTM", "projected"])
def test_arguments_and_results_are_torchs(kind, bidirectional, form):
    settings = {"num_layers": 2, "bidirectional": bidirectional, "batch_first": form != "time first"}
    leading = (4 if bidirectional else 2, *(() if form == "unbatched" else (3,)))
    if kind == "GRU":
        ours, theirs = with_open_gates(nn.GRU(3, 4, reset_after=False, **settings), torch.nn.GRU(3, 4, **settings))
        state = torch.randn(*leading, 4)
    else:
        settings["proj_size"] = 2 if kind == "projected" else 0
        ours, theirs = with_open_gates(nn.LSTM(3, 4, **HARD, **settings), torch.nn.LSTM(3, 4, **settings))
        state = torch.randn(*leading, settings["proj_size"] or 4), torch.randn(*leading, 4)
    x = {
        "time first": torch.randn(5, 3, 3),
        "batch first": torch.randn(3, 5, 3),
        "unbatched": torch.randn(5, 3),
        "packed": pack_sequence([torch.randn(length, 3) for length in (2, 5, 3)], enforce_sorted=False),
    }[form]
    assert_close(ours(x), theirs(x))
    assert_close(ours(x, state), theirs(x, state))


def test_packed_sequences_give_what_each_gives_alone():
    gru = nn.GRU(3, 4, 2, bidirectional=True, reset_after=False, **HARD)
    sequences = [torch.randn(length, 3) for length in (5, 3, 2)]
    packed, final = gru(pack_sequence(sequences))
    assert_close(list(zip(unpack_sequence(packed), final.unbind(1), strict=True)), [gru(x) for x in sequences])


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("name", "settings"), [("GRUCell", {"reset_after": True}), ("LSTMCell", {})])
def test_cells_with_torchs_settings_are_torchs(name, settings, bias, shape):
    ours, theirs, x = getattr(nn, name)(3, 4, bias, **settings), getattr(torch.nn, name)(3, 4, bias), torch.randn(shape)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x, ours(x)), theirs(x, theirs(x)))


def test_conv_lstm_continues_from_its_state():
    module, x = nn.ConvLSTM2d(2, 3, 3, **HARD), torch.randn(2, 4, 2, 5, 6)
    assert_close(module(x[:, 2:], module(x[:, :2])[1])[0], module(x)[0][:, 2:])


def test_dropout_acts_between_layers_while_training():
    gru, x = nn.GRU(3, 4, 2, dropout=0.5, reset_after=False), torch.randn(5, 2, 3)
    trained, evaluated = gru.train()(x)[1], gru.eval()(x)[1]
    assert torch.equal(trained[0], evaluated[0])
    assert not torch.equal(trained[1], evaluated[1])


@pytest.mark.parametrize("activation", [name for name in get_args(Activation) if "hard" not in name])
def test_activations_are_those_of_keras(activation):
    import keras

    cell, x = nn.GRUCell(3, 4, reset_after=True, activation=activation), 8 * torch.randn(5, 3)
    cell.bias_ih.data[4:8] = -1000  # the update gate is shut, so the state is the activation's result
    cell.bias_hh.data.zero_()
    given = torch.nn.functional.linear(x, cell.weight_ih[8:], cell.bias_ih[8:]).detach().numpy()
    assert_close(cell(x), torch.tensor(np.asarray(keras.activations.get(activation)(given))))


def test_doubtful_settings_are_refused():
    with pytest.raises(ValueError, match="activation must be one of tanh"):
        nn.LSTM(3, 4, activation="swish6")
    with pytest.raises(ValueError, match='"hard_sigmoid" names two functions'):
        nn.LSTM(3, 4, recurrent_activation="hard_sigmoid")
    with pytest.raises(ValueError, match="must be one of sigmoid"):
        nn.LSTMCell(3, 4, recurrent_activation="tanh")
    with pytest.raises(TypeError, match="reset_after"):
        nn.GRU(3, 4)
    with pytest.raises(ValueError, match=r"initial state of shape \(1, 2, 4\), not \(1, 1, 4\)"):
        nn.GRU(3, 4, reset_after=False)(torch.zeros(5, 2, 3), torch.zeros(1, 1, 4))
