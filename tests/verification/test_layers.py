"""Right ports in many styles raise no alarm at any layer, and a fault in the same style is located."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from keras import layers as L
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tf2torch
from tests.support import randomise, write_mapping

_RULES = {
    nn.Linear: {"layer": "dense"},
    nn.Conv1d: {"layer": "conv"},
    nn.Conv2d: {"layer": "conv"},
    nn.LSTM: {"layer": "lstm"},
    nn.GRUCell: {"layer": "gru", "with": {"cell": True}},
}


class Net(nn.Module):
    def __init__(self, code, **modules):
        super().__init__()
        self.code = code
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.code(self, x)


class Original:
    """A chain of Keras layers, recorded once. Each torch module is filled from the layer of its name."""

    def __init__(self, folder, x, *layers, framework=keras):
        value = given = framework.Input(x.shape[1:], batch_size=len(x))
        for layer in layers:
            value = layer(value)
        self.source = folder / ("model.keras" if framework is keras else "model.h5")
        self.folder, self.trace = folder, folder / "trace"
        randomise(framework.Model(given, value), np.random.default_rng(0)).save(self.source)
        np.save(folder / "x.npy", x)
        tf2torch.record(self.source, self.trace, inputs=folder / "x.npy")

    def verify(self, code, **modules):
        rules = [{"from": name, "to": name, **_RULES[type(module)]} for name, module in modules.items()]
        mapping = write_mapping(self.folder, f"rules: {json.dumps(rules)}")
        return tf2torch.verify(self.source, mapping, Net(code, **modules), trace=self.trace)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def padded():
    x = normal(3, 6, 3)
    x[0, 4:] = x[2, 2:] = 0
    return x


def faults(report):
    return [(finding.name, finding.place) for finding in report.layers if finding.status == "mismatch"]


def assert_right(report):
    assert report and not faults(report), str(report)


@pytest.mark.parametrize("framework", [keras, tf_keras])
def test_time_folded_into_the_batch(tmp_path, framework):
    K = framework.layers
    layers = [K.TimeDistributed(K.Conv2D(4, 3, activation="relu"), name="conv"), K.Reshape((3, 24))]
    original = Original(tmp_path, normal(2, 3, 5, 4, 2), *layers, K.Dense(2, name="fc"), framework=framework)

    def verify(frames, **settings):
        def code(net, x):
            return net.fc(frames(net.conv, x.permute(0, 1, 4, 2, 3)).relu().permute(0, 1, 3, 4, 2).flatten(2))

        return original.verify(code, conv=nn.Conv2d(2, 4, 3, **settings), fc=nn.Linear(24, 2))

    def folded(conv, x):
        return conv(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    assert_right(verify(folded))
    assert_right(verify(lambda conv, x: torch.stack([conv(frame) for frame in x.unbind(1)], 1)))
    assert faults(verify(folded, padding=1, dilation=2)) == [("conv", "layer")]


def test_a_crop_on_the_other_side_of_a_layer(tmp_path):
    layers = [L.Conv1D(5, 3, name="a"), L.Cropping1D(3), L.Conv1D(3, 1, activation="softmax", name="b")]
    original = Original(tmp_path, normal(2, 12, 4), *layers)

    def verify(finish):
        return original.verify(
            lambda net, x: finish(net.b(net.a(x))[..., 3:7].mT), a=nn.Conv1d(4, 5, 3), b=nn.Conv1d(5, 3, 1)
        )

    assert_right(verify(lambda y: y.softmax(-1)))
    report = verify(torch.sigmoid)
    assert not report
    assert [finding.status for finding in report.layers] == ["ok", "unchecked"]


def test_code_that_moves_work_across_a_layer(tmp_path):
    layers = [L.Rescaling(3.0), L.Dense(5, "relu", use_bias=False, name="a"), L.Dense(5, name="b")]
    original = Original(tmp_path, normal(2, 4, 3), *layers, L.GlobalAveragePooling1D(), L.Dense(2, name="c"))

    def verify(code):
        return original.verify(code, a=nn.Linear(3, 5, bias=False), b=nn.Linear(5, 5), c=nn.Linear(5, 2))

    assert_right(verify(lambda net, x: net.c(net.b(net.a(x).relu() * 3).mean(1))))
    assert_right(verify(lambda net, x: net.c(net.b(net.a(x * 3).relu().mean(1)))))
    assert_right(verify(lambda net, x: net.c(F.linear(net.a(x * 3).relu(), net.b.weight, net.b.bias).mean(1))))
    assert faults(verify(lambda net, x: net.c(net.b(net.a(x).relu() * 2).mean(1))))[0] == ("a", "input")
    assert faults(verify(lambda net, x: net.c(net.b(net.a(x).relu() * 3).sum(1))))[-1] == ("c", "input")


def test_a_saturated_output_excuses_nothing(tmp_path):
    layers = [L.Dense(6, "relu", name="a"), L.Dense(3, name="b"), L.Rescaling(1e4), L.Softmax()]
    original = Original(tmp_path, normal(2, 4), *layers)
    report = original.verify(
        lambda net, x: (net.b(F.leaky_relu(net.a(x), 0.005)) * 1e4).softmax(-1), a=nn.Linear(4, 6), b=nn.Linear(6, 3)
    )
    assert faults(report) == [("b", "input")]


def test_padded_steps_may_hold_anything(tmp_path):
    K = tf_keras.layers
    layers = [K.Masking(), K.LSTM(4, return_sequences=True, name="a"), K.Dense(4, name="fc"), K.LSTM(2, name="b")]
    original = Original(tmp_path, padded(), *layers, framework=tf_keras)

    def verify(code):
        a, b = nn.LSTM(3, 4, batch_first=True), nn.LSTM(4, 2, batch_first=True)
        return original.verify(lambda net, x: code(net, x, x.any(-1).sum(1)), a=a, fc=nn.Linear(4, 4), b=b)

    def pack(x, lengths):
        return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)

    def packed(net, x, lengths):
        x = pad_packed_sequence(net.a(pack(x, lengths))[0], batch_first=True)[0]
        return net.b(pack(net.fc(x), lengths))[1][0][0]

    def on_packed_data(net, x, lengths):
        x = net.a(pack(x, lengths))[0]
        return net.b(x._replace(data=net.fc(x.data)))[1][0][0]

    def picked(net, x, lengths):
        return net.b(net.fc(net.a(x)[0]))[0][torch.arange(len(x)), lengths - 1]

    for code in (packed, on_packed_data, picked):
        assert_right(verify(code))
    assert faults(verify(lambda net, x, lengths: 2 * packed(net, x, lengths))) == []  # the output alone is wrong
    assert faults(verify(lambda net, x, _: net.b(net.fc(net.a(x)[0]))[0][:, -1]))


def test_a_cell_in_a_loop(tmp_path):
    layers = [L.Dense(3, "tanh", name="a"), L.GRU(4, name="cell"), L.Dense(2, name="b")]
    original = Original(tmp_path, normal(2, 5, 3), *layers)

    def verify(steps, carry=torch.clone):
        def code(net, x):
            state = None
            for step in steps(net, x):
                state = net.cell(step, None if state is None else carry(state))
            return net.b(state)

        return original.verify(code, a=nn.Linear(3, 3), cell=nn.GRUCell(3, 4), b=nn.Linear(4, 2))

    assert_right(verify(lambda net, x: net.a(x).tanh().unbind(1)))
    assert_right(verify(lambda net, x: (net.a(step).tanh() for step in x.unbind(1))))
    assert faults(verify(lambda net, x: net.a(x).relu().unbind(1))) == [("cell", "input")]
    assert faults(verify(lambda net, x: net.a(x).tanh().unbind(1), carry=torch.relu)) == [("cell", "layer")]


def test_a_shared_layer(tmp_path):
    shared = L.Dense(3, "tanh", name="a")
    original = Original(tmp_path, normal(2, 2, 3), lambda x: shared(x[:, 0]) - shared(x[:, 1]), L.Dense(2, name="b"))

    def verify(both):
        return original.verify(lambda net, x: net.b(torch.sub(*both(net.a, x))), a=nn.Linear(3, 3), b=nn.Linear(3, 2))

    assert_right(verify(lambda a, x: [a(x[:, 1]).tanh(), a(x[:, 0]).tanh()][::-1]))
    assert_right(verify(lambda a, x: a(torch.cat(x.unbind(1))).tanh().chunk(2)))
    assert faults(verify(lambda a, x: [a(x[:, 0]).tanh(), a(x[:, 1])])) == [("b", "input")]


def test_weights_used_by_hand(tmp_path):
    layers = [L.Dense(5, "relu", name="a"), L.Dense(5, "tanh", name="b"), L.Dense(2, name="c")]
    original = Original(tmp_path, normal(2, 4), *layers)

    def verify(before=F.relu, bias=1, after=torch.tanh):
        def code(net, x):
            return net.c(after(F.linear(before(net.a(x)), net.b.weight, bias * net.b.bias)))

        return original.verify(code, a=nn.Linear(4, 5), b=nn.Linear(5, 5), c=nn.Linear(5, 2))

    assert_right(verify())
    assert faults(verify(before=F.elu)) == [("b", "input")]
    assert faults(verify(before=lambda y: y.view(7))) == [("b", "input")]
    assert faults(verify(bias=0)) == [("b", "layer")]
    assert faults(verify(after=torch.sigmoid)) == [("c", "input")]
    modules = {"a": nn.Linear(4, 5), "b": nn.Linear(5, 5), "c": nn.Linear(5, 2)}
    skipped = original.verify(lambda net, x: net.c(net.a(x).relu().tanh()), **modules)
    assert faults(skipped) == [("b", "layer")] and "never uses it" in str(skipped)


@pytest.mark.parametrize("width", [4, 5])
def test_a_stray_transpose_is_found_where_it_starts(tmp_path, width):
    layers = [L.Conv2D(3, 3, name="a"), L.Conv2D(3, 1, name="b"), L.Conv2D(2, 2, name="c"), L.GlobalMaxPooling2D()]
    original = Original(tmp_path, normal(2, 4, width, 2), *layers)

    def verify(code):
        return original.verify(code, a=nn.Conv2d(2, 3, 3), b=nn.Conv2d(3, 3, 1), c=nn.Conv2d(3, 2, 2))

    assert_right(verify(lambda net, x: net.c(net.b(net.a(x).mT).mT).amax((2, 3))))
    assert faults(verify(lambda net, x: net.c(net.b(net.a(x).mT)).amax((2, 3)))) == [("b", "input")]


def test_tensorflows_own_rounding_in_a_long_sum_is_no_fault(tmp_path):
    layers = [L.Dense(3, "sigmoid", name="a"), L.UpSampling2D(48), L.GlobalAveragePooling2D(), L.Dense(2, name="b")]
    original = Original(tmp_path, normal(2, 2, 2, 3), *layers)

    def verify(scale):
        return original.verify(
            lambda net, x: net.b(net.a(x).sigmoid().mean((1, 2)) * scale), a=nn.Linear(3, 3), b=nn.Linear(3, 2)
        )

    assert_right(verify(1))
    assert faults(verify(1.01)) == [("b", "input")]


def test_a_loop_written_with_linear_layers(tmp_path):
    original = Original(tmp_path, normal(2, 5, 4), L.SimpleRNN(4, name="rnn"), L.Dense(2, name="fc"))
    mapping = write_mapping(
        tmp_path,
        """
        rules:
          - {from: rnn/kernel, to: now.weight, ops: [rearrange: i o -> o i]}
          - {from: rnn/bias, to: now.bias}
          - {from: rnn/recurrent_kernel, to: past.weight, ops: [rearrange: i o -> o i]}
          - {from: fc, to: fc, layer: dense}
        """,
    )

    def verify(activation=torch.tanh, finish=torch.clone):
        def code(net, x):
            state = torch.zeros_like(x[:, 0])
            for step in x.unbind(1):
                state = activation(net.now(step) + net.past(state))
            return finish(net.fc(state))

        net = Net(code, now=nn.Linear(4, 4), past=nn.Linear(4, 4, bias=False), fc=nn.Linear(4, 2))
        return tf2torch.verify(original.source, mapping, net, trace=original.trace)

    assert_right(verify())
    assert faults(verify(activation=torch.relu)) == [("now", "layer")]
    report = verify(finish=torch.tanh)
    assert not report and not faults(report)


def test_an_activation_that_is_fused_into_its_layer(tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", (2, 4), name="x")
        x = tf.matmul(x, tf.constant(normal(4, 6), name="a/kernel"), name="fused")
        tf.constant(normal(6), name="a/bias")
        tf.matmul(x, tf.constant(normal(6, 3), name="b/kernel"), name="y")
    definition = graph.as_graph_def()
    node = next(node for node in definition.node if node.name == "fused")
    node.op = "_FusedMatMul"
    node.input.append("a/bias")
    for name in set(node.attr) - {"T"}:
        del node.attr[name]
    node.attr["num_args"].i = 1
    node.attr["fused_ops"].list.s.extend([b"BiasAdd", b"Relu"])
    (source := tmp_path / "model.pb").write_bytes(definition.SerializeToString())
    mapping = write_mapping(tmp_path, "rules: [{from: a, to: a, layer: dense}, {from: b, to: b, layer: dense}]")

    def verify(activation):
        net = Net(lambda net, x: net.b(activation(net.a(x))), a=nn.Linear(4, 6), b=nn.Linear(6, 3, bias=False))
        return tf2torch.verify(source, mapping, net)

    assert_right(verify(F.relu))
    assert faults(verify(torch.clone)) == [("b", "input")]


def test_a_model_that_keeps_state_is_checked_from_the_same_state(tmp_path):
    original = Original(tmp_path, normal(2, 5, 3), L.LSTM(4, stateful=True, name="rnn"), L.Dense(2, "relu", name="fc"))

    def code(net, x):
        y, net.state = net.rnn(x, getattr(net, "state", None))
        return net.fc(y[:, -1]).tanh()

    report = original.verify(code, rnn=nn.LSTM(3, 4, batch_first=True), fc=nn.Linear(4, 2))
    assert not report
    assert [finding.status for finding in report.layers] == ["ok", "ok"]
