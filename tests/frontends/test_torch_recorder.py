"""A torch run as an op graph."""

import torch
from torch import nn

from tf2torch.frontends.torch.recorder import Recorder, TorchOp, data_ops
from tf2torch.verification.tape import Tape


class Net(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.body, self.tied, self.calls = nn.Sequential(nn.Linear(3, 3)), nn.Linear(3, 3, bias=False), calls
        self.tied.weight = self.body[0].weight

    def forward(self, x):
        return self.calls(self, x)


def run(model, recorder):
    x = torch.randn(2, 3, generator=torch.Generator().manual_seed(0))
    given = recorder.add_input(x, "x")
    with torch.no_grad(), recorder:
        output = model(x)
    return x, given, output


def graph_of(calls):
    model = Net(calls)
    run(model, recorder := Recorder(model))
    return recorder.graph


def test_operands_keep_their_order():
    for calls, kinds in [
        (lambda net, x: x - net.body(x), ["Placeholder", "linear"]),
        (lambda net, x: net.body(x) - x, ["linear", "Placeholder"]),
    ]:
        graph = graph_of(calls)
        assert [graph.producer(name).kind for name in [*graph.nodes.values()][-1].inputs] == kinds


def test_ops_know_their_module_and_weights():
    graph = graph_of(lambda net, x: net.tied.forward(net.body(x).relu()))
    assert [node.scope for node in graph.nodes.values() if isinstance(node, TorchOp)] == ["body.0", "", "tied"]
    assert [op.weights for op in data_ops(graph)] == [["body.0.weight", "body.0.bias"], [], ["body.0.weight"]]


def test_the_data_path_has_unused_layers_but_no_shapes_or_prepared_weights():
    def calls(net, x):
        net.body(x)
        return x @ (net.tied.weight.T.type_as(x) + torch.zeros_like(x).sum())

    assert [(op.kind, len(op.weights)) for op in data_ops(graph_of(calls))] == [("linear", 2), ("matmul", 1)]


def test_a_run_can_be_repeated_on_another_input_through_writes_to_views():
    def calls(net, x):
        wide = torch.zeros(2, 5)
        wide[:, 1:4].add_(net.body(x).relu_())
        wide[:, 0] = x[:, 0]
        return 1 - wide

    model = Net(calls)
    tape = Tape(model)
    x, given, output = run(model, tape.recorder)
    goal = tape.recorder.name_of(output)
    with torch.no_grad():
        assert torch.equal(tape.rerun(goal, tape.history(goal), {given: -x}), model(-x))
