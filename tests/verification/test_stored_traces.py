"""Each version of the trace format, as it was written, still verifies and maps."""

import json
import zipfile

import pytest
from torch import nn

import tf2torch
import tf2torch.nn
from tests.support import ROOT

FIRST = ROOT / "tests/samples/trace-v1"  # its model.h5 is the source of versions 1 and 2


class Net(nn.Module):
    """TensorFlow computes b(tanh(a(a(x)))). Neither names, shapes nor order tell which layer is which."""

    def __init__(self, activation=nn.Tanh):
        super().__init__()
        self.last, self.activation, self.shared = nn.Linear(3, 3), activation(), nn.Linear(3, 3)

    def forward(self, x):
        return self.last(self.activation(self.shared(self.shared(x))))


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.fc = tf2torch.nn.TextVectorization(output_mode="count"), nn.Linear(4, 2)

    def forward(self, text):
        return self.fc(self.words(text))


def test_a_stored_trace_of_text_maps_and_verifies():
    folder = ROOT / "tests/samples/trace-v3"
    inference = tf2torch.infer_mapping(folder / "model.keras", Words(), trace=folder / "model.trace")
    assert inference and "not ASCII" in str(inference.report)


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
