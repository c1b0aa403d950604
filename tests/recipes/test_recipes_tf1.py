"""TF1's cells, run in a session and saved by a Saver."""

import numpy as np
import pytest
import torch
from torch import nn

import tf2torch.nn
from tests.recipes.layer_oracle import assert_close, load, normal, refusal
from tests.support import write_mapping

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:UserWarning")

X = normal(2, 5, 3)


@pytest.fixture
def cells():
    """tf.compat.v1.nn.rnn_cell, which TensorFlow withholds while Keras 3 is the default."""
    from tf_keras.src.layers.rnn import legacy_cells

    return legacy_cells


def one_way(cell):
    return lambda v1, x: v1.nn.dynamic_rnn(cell(), x, dtype="float32")[0]


def both_ways(cell):
    return lambda v1, x: v1.concat(v1.nn.bidirectional_dynamic_rnn(cell(), cell(), x, dtype="float32")[0], -1)


def run_and_save(folder, network):
    import tensorflow as tf

    v1, rng = tf.compat.v1, np.random.default_rng(1)
    with tf.Graph().as_default(), v1.Session() as session:
        with v1.variable_scope("it"):
            output = network(v1, tf.constant(X))
        session.run([v.assign(rng.normal(0, 0.4, v.shape).astype("float32")) for v in v1.global_variables()])
        v1.train.Saver().save(session, str(folder / "m"), write_meta_graph=False)
        return session.run(output), folder / "m"


def assert_network_ported(folder, network, module, rule):
    expected, source = run_and_save(folder, network)
    assert_close(load(module, source, f"{{from: it, to: ., layer: {rule}}}")(torch.from_numpy(X))[0], expected)


@pytest.mark.parametrize(("name", "units"), [("LSTMCell", 3), ("BasicLSTMCell", 4)])
@pytest.mark.parametrize("forget_bias", [None, 0.0, 2.5])
def test_lstm(tmp_path, cells, name, units, forget_bias):
    settings = {} if forget_bias is None else {"forget_bias": forget_bias}
    network = one_way(lambda: getattr(cells, name)(units, **settings))
    assert_network_ported(tmp_path, network, nn.LSTM(3, units, batch_first=True), f"lstm, with: {settings}")


def test_an_assumed_forget_bias_is_reported(tmp_path, cells, cli):
    _, source = run_and_save(tmp_path, one_way(lambda: cells.LSTMCell(2)))
    mapping = write_mapping(tmp_path, "rules: [{from: it, to: rnn, layer: lstm}]")
    result = cli("migrate", source, "--mapping", mapping, "-o", "out.safetensors")
    assert "so the default, 1, was added" in " ".join((result.out + result.err).split())


def test_a_cudnn_compatible_cell_has_no_forget_bias(tmp_path, cells):
    network = one_way(lambda: cells.LSTMCell(4, forget_bias=0, name="cudnn_compatible_lstm_cell"))
    assert_network_ported(tmp_path, network, nn.LSTM(3, 4, batch_first=True), "lstm")


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_stack_with_projections(tmp_path, cells):
    network = one_way(lambda: cells.MultiRNNCell([cells.LSTMCell(4, num_proj=3) for _ in range(3)]))
    assert_network_ported(tmp_path, network, nn.LSTM(3, 4, 3, batch_first=True, proj_size=3), "lstm")


def test_a_stack_of_bidirectional_layers(tmp_path, cells):
    def network(v1, x):
        for depth in range(2):
            with v1.variable_scope(f"stack_bidirectional_rnn/cell_{depth}"):
                x = both_ways(lambda: cells.LSTMCell(4))(v1, x)
        return x

    assert_network_ported(tmp_path, network, nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), "lstm")


def test_gru(tmp_path, cells):
    module = tf2torch.nn.GRU(3, 4, batch_first=True, bidirectional=True, reset_after=False)
    assert_network_ported(tmp_path, both_ways(lambda: cells.GRUCell(4)), module, "gru, with: {reset_after: false}")
    assert "Use tf2torch.nn.GRU" in refusal(tmp_path / "m", "gru")


def test_basic_rnn(tmp_path, cells):
    assert_network_ported(tmp_path, one_way(lambda: cells.BasicRNNCell(3)), nn.RNN(3, 3, batch_first=True), "rnn")


def test_peepholes_are_refused(tmp_path, cells):
    _, source = run_and_save(tmp_path, one_way(lambda: cells.LSTMCell(2, use_peepholes=True)))
    assert "peephole connections" in refusal(source, "lstm")


def test_a_stack_in_each_direction_needs_two_modules(tmp_path, cells):
    network = both_ways(lambda: cells.MultiRNNCell([cells.LSTMCell(3) for _ in range(2)]))
    expected, source = run_and_save(tmp_path, network)
    assert "Use two one-way modules" in refusal(source, "lstm")

    pair = nn.ModuleDict({name: nn.LSTM(3, 3, 2, batch_first=True) for name in ("fw", "bw")})
    load(pair, source, '{from: "it/bidirectional_rnn/{way}", to: "{way}", layer: lstm}')
    x = torch.from_numpy(X)
    assert_close(torch.cat([pair.fw(x)[0], pair.bw(x.flip(1))[0].flip(1)], -1), expected)
