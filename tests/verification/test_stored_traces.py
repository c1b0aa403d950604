"""Each version of the trace format, as it was written, still verifies and maps."""

import json
import zipfile

import pytest
from torch import nn

import tf2torch
from tests.support import ROOT

FIRST = ROOT / "tests/samples/trace-v1"  # its model.h5 is the source of every sample


class Net(nn.Module):
    """TensorFlow computes b(tanh(a(a(x)))). Neither names, shapes nor order tell which layer is which."""

    def __init__(self, activation=nn.Tanh):
        super().__init__()
        self.last, self.activation, self.shared = nn.Linear(3, 3), activation(), nn.Linear(3, 3)

    def forward(self, x):
        return self.last(self.activation(self.shared(self.shared(x))))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_trace_maps_and_verifies(tmp_path, version):
    source, trace = FIRST / "model.h5", ROOT / f"tests/samples/trace-v{version}/model.trace"
    with zipfile.ZipFile(trace) as archive:
        assert json.loads(archive.read("trace.json"))["version"] == version
    inference = tf2torch.infer_mapping(source, Net(), trace=trace)
    assert inference, inference
    assert [(layer.name, layer.source) for layer in inference.report.layers] == [("shared", "a"), ("last", "b")]

    (tmp_path / "m.yaml").write_text(inference.text)
    report = tf2torch.verify(source, tmp_path / "m.yaml", Net(nn.ReLU), trace=trace)
    assert (report.ok, report.mismatches[0].cause, report.weights_are_right) == (False, "activation", True)

    (tmp_path / "m.yaml").write_text(
        "version: 1\nrules: [{from: a, to: last, layer: dense}, {from: b, to: shared, layer: dense}]"
    )
    assert not tf2torch.verify(source, tmp_path / "m.yaml", Net(), trace=trace).weights_are_right
