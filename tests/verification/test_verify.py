import copy
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tf2torch
from tests.support import ROOT, flip_bit, randomise, write_mapping
from tests.verification.faults import Bench, blamed
from tests.verification.ports import Cnn


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return Bench("cnn", tmp_path_factory.mktemp("cnn"))


def command(bench, *more):
    model = ("--model", "tests.verification.ports:Cnn")
    return ("verify", bench.source, "--mapping", bench.mapping(), *model, "--trace", bench.trace, *more)


def test_command_leads_with_the_verdict(cli, cnn):
    status, out, _ = cli(*command(cnn))
    assert (status, out.splitlines()[0]) == (0, "PASSED. 13 layers: 13 ok, 0 mismatched, 0 unchecked.")
    status, out, _ = cli(*command(cnn, "--model-args", '{"fault": "epsilon"}', "--json"))
    report = json.loads(out)
    assert (status, report["ok"]) == (1, False)
    assert [layer["name"] for layer in report["layers"]][:4] == ["conv1", "bn1", "conv2", "bn2"]
    assert report["layers"][3]["fix"].startswith("epsilon is 1e-05, TensorFlow's is 0.001. Set eps=1e-3 (error ")


def test_a_trace_needs_no_tensorflow(cnn):
    script = "import sys; sys.modules.update(tensorflow=None, keras=None); from tf2torch.cli import run; run()"
    result = subprocess.run([sys.executable, "-c", script, *command(cnn)], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_written_file_is_what_is_verified(cnn, tmp_path):
    def verify(name):
        return tf2torch.verify(cnn.source, cnn.mapping(), Cnn(), trace=cnn.trace, weights=tmp_path / name)

    tf2torch.migrate(cnn.source, cnn.mapping(), tmp_path / "half.pt", dtype="float16")
    assert verify("half.pt").ok
    tf2torch.migrate(cnn.source, cnn.mapping(), tmp_path / "w.safetensors")
    state = load_file(tmp_path / "w.safetensors")
    save_file(
        state | {"conv2.weight": state["conv3.weight"], "conv3.weight": state["conv2.weight"]}, tmp_path / "swapped"
    )
    assert blamed(verify("swapped")) == [("conv2", "swapped_weights"), ("conv3", "swapped_weights")]
    state["mix.bias"][0] = torch.nan
    save_file(state, tmp_path / "nan")
    assert blamed(verify("nan")) == [("mix", "weights")]


def test_the_model_is_left_as_it_was(cnn):
    model = Cnn("epsilon").train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = tf2torch.verify(cnn.source, cnn.mapping(), model, trace=cnn.trace)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.backends.mha.get_fastpath_enabled()
    assert report.warnings[-1].endswith("still needs tf2torch.load_into and model.eval().")


def test_a_trace_of_other_weights_is_refused(cnn, tmp_path):
    other = Bench("cnn", tmp_path, seed=1)
    with pytest.raises(tf2torch.SourceError, match="recorded with other weights"):
        tf2torch.verify(cnn.source, cnn.mapping(), Cnn(), trace=other.trace)
    flip_bit(other.trace, 1000)
    with pytest.raises(tf2torch.SourceError, match="checksum"):
        other.verify()


class Pair(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.a, self.b, self.calls = nn.Linear(3, 3), nn.Linear(3, 3), calls

    def forward(self, x):
        return self.calls(self, x)


@pytest.fixture
def verify_pair(tmp_path, keras, rng):
    """TensorFlow computes b(tanh(a(a(x)))), sharing `a`."""
    x, a = keras.Input((3,)), keras.layers.Dense(3, name="a")
    model = keras.Model(x, keras.layers.Dense(3, name="b")(keras.layers.Activation("tanh")(a(a(x)))))

    def run(calls, rules='{from: "{n}", to: "{n}", layer: dense}', random=True, **options):
        (randomise(model, rng) if random else model).save(str(tmp_path / "m.keras"))
        return tf2torch.verify(
            tmp_path / "m.keras", write_mapping(tmp_path, f"rules: [{rules}]"), Pair(calls), **options
        )

    return run


def right(self, x):
    return self.b(self.a(self.a(x)).tanh())


def test_shared_layer(verify_pair):
    assert "default-initialised" in verify_pair(right, random=False).warnings[0]
    assert verify_pair(right).ok
    assert not verify_pair(lambda self, x: self.b(self.a(x).tanh())).ok


def test_outputs_that_the_mapping_flips(verify_pair):
    report = verify_pair(right, "{from: a, to: a, layer: dense}, {from: b, to: b, layer: dense, ops: [{flip: 0}]}")
    assert (report.ok, "channel order" in report.warnings[0]) == (True, True)


def test_what_was_not_compared_never_passes(verify_pair):
    report = verify_pair(lambda self, x: x.sum())
    assert (report.ok, [layer.status for layer in report.layers]) == (False, ["mismatch", "unchecked"])
    assert "0 ok, 1 mismatched, 1 unchecked" in str(report).splitlines()[0] and "never uses it" in str(report)
    with pytest.raises(tf2torch.Tf2TorchError, match="output b holds NaN"):
        verify_pair(right, inputs=torch.full((2, 3), torch.nan).numpy())


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_page_is_self_contained_and_names_stay_text(cnn):
    report, name = cnn.verify("conv_padding"), '"></td><img src=x onerror=alert(1)></script>'
    report.layers[0].name = report.layers[0].fix = report.source = name
    page = Page(report.as_html())
    assert name in page.text
    assert not any(tag == "img" or {"src", "href"} & set(attributes) for tag, attributes in page.tags)
    assert sum(tag == "circle" for tag, _ in page.tags) == 13
    assert any(attributes.get("class") == "map" for _, attributes in page.tags)
    assert Page(report._repr_html_()).tags[0][1]["srcdoc"] == report.as_html()


def test_released_sample_trace_still_verifies():
    folder = ROOT / "tests/samples/trace-v1"
    report = tf2torch.verify(folder / "model.h5", folder / "mapping.yaml", Pair(right), trace=folder / "model.trace")
    assert [layer.status for layer in report.layers] == ["ok", "ok"]


class Looped(nn.Module):
    """Organised unlike TensorFlow's model: it pads too much and crops, and steps a cell itself."""

    def __init__(self, keep_state=True):
        super().__init__()
        self.conv, self.cell, self.keep_state = nn.Conv1d(3, 4, 3, padding=2), nn.GRUCell(4, 5), keep_state

    def forward(self, x):
        state = None
        for step in self.conv(x)[..., :-2].unbind(-1):
            state = self.cell(step, state if self.keep_state else None)
        return state


def test_layers_without_a_counterpart_are_judged_by_what_they_feed(tmp_path, keras, rng):
    layers = [keras.layers.Conv1D(4, 3, padding="causal", name="conv"), keras.layers.GRU(5, name="cell")]
    randomise(keras.Sequential([keras.Input((6, 3)), *layers]), rng).save(str(tmp_path / "m.keras"))
    rules = "rules: [{from: conv, to: conv, layer: conv}, {from: cell, to: cell, layer: gru, with: {cell: true}}]"
    mapping = write_mapping(tmp_path, rules)
    assert [layer.status for layer in tf2torch.verify(tmp_path / "m.keras", mapping, Looped()).layers] == ["ok", "ok"]
    assert not tf2torch.verify(tmp_path / "m.keras", mapping, Looped(keep_state=False))


def test_a_model_that_returns_nothing_fails(verify_pair):
    assert not verify_pair(lambda self, x: (right(self, x), None)[1])
