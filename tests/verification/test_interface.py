"""What passes with no declaration, what needs one, and what the judge sees. Models are recorded once each."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import tf2torch
from tests.support import randomise, write_mapping
from tf2torch.frontends.trace import Trace


class Port(nn.Module):
    def __init__(self, calls, **layers):
        super().__init__()
        self.calls = calls
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.calls(self, x)


class TwoInputs(Port):
    def forward(self, first, second):
        return self.calls(self, first, second)


class Source:
    def __init__(self, folder, model, rules, layers):
        self.folder, self.rules, self.layers = folder, rules, layers
        randomise(model, np.random.default_rng(0)).save(str(folder / "m.keras"))
        tf2torch.record(folder / "m.keras", folder / "m.trace")
        self.first_batch = len(next(iter(Trace(folder / "m.trace").probes[0].calls[0].inputs.values())))

    def verify(self, calls, more="", kind=Port, **options):
        mapping = write_mapping(self.folder, f"rules: [{self.rules}]\n{more}")
        model = kind(calls, **self.layers())
        return tf2torch.verify(self.folder / "m.keras", mapping, model, trace=self.folder / "m.trace", **options)


@pytest.fixture(scope="module")
def k3():
    return pytest.importorskip("keras")


CONV_DENSE = "{from: c, to: c, layer: conv}, {from: d, to: d, layer: dense}"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, k3):
    layers, image = k3.layers, k3.Input((6, 6, 3), name="image")
    features = layers.Conv2D(4, 3, activation="tanh", name="c")(layers.Rescaling(1 / 127.5, -1)(image))
    scores = layers.Dense(9, activation="softmax", name="d")(layers.GlobalAveragePooling2D()(features))
    return Source(
        tmp_path_factory.mktemp("classifier"),
        k3.Model(image, {"scores": scores}),
        CONV_DENSE,
        lambda: {"c": nn.Conv2d(3, 4, 3), "d": nn.Linear(4, 9)},
    )


def logits(self, x):
    return self.d(self.c(x).tanh().mean((2, 3)))


def whole(self, x):
    return logits(self, x / 127.5 - 1).softmax(-1)


def test_the_report_states_the_call(classifier):
    report = classifier.verify(whole, strict=True)
    assert report.ok, str(report)
    assert report.interface == ["result = model(image.movedim(-1, 1))", "result == scores"]
    assert all(line in str(report) and line in report.as_html() for line in report.interface)
    assert len(report.probes) > 1


MEAN = torch.tensor([0.4, 0.5, 0.6])[:, None, None]


@pytest.mark.parametrize(
    ("calls", "declares"),
    [
        (logits, ["scale: 0.00784", "offset: -1.0", "omits: softmax"]),
        (lambda self, x: logits(self, (x.flip(1) - MEAN) * 4).softmax(-1), ["channels: reversed", "offset: ["]),
        (lambda self, x: whole(self, x).view(-1, 3, 3), ["layout: reshaped"]),
        (lambda self, x: whole(self, x).T, ['layout: "n c -> c n"']),
    ],
)
def test_a_difference_at_the_ends_fails_until_the_offered_lines_are_accepted(classifier, calls, declares):
    report = classifier.verify(calls)
    assert (report.ok, report.weights_are_right) == (False, True), str(report)
    assert all(part in report.proposed_interface for part in declares), report.proposed_interface
    assert report.proposed_interface in str(report)
    assert classifier.verify(calls, report.proposed_interface, strict=True).ok


def test_no_lines_are_offered_beside_a_real_fault(classifier):
    report = classifier.verify(lambda self, x: self.d(self.c(x).relu().mean((2, 3))))
    assert (report.ok, report.proposed_interface) == (False, None)


@pytest.mark.parametrize(
    "declared",
    ["inputs: {image: {layout: 'n h w c -> n c w h'}}", "inputs: {image: {scale: 2}}", "outputs: {scores: absent}"],
)
def test_a_declaration_is_obeyed_though_another_reading_would_pass(classifier, declared):
    assert not classifier.verify(whole, f"interface: {{{declared}}}").ok


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ("inputs: {imgae: {to: 0}}", "no input `imgae`. Did you mean `image`"),
        ("inputs: {image: {to: 1}}", "Count from 0"),
        ("inputs: {image: {layout: nchw}}", "unknown layout `nchw`"),
        ("inputs: {image: {layout: 'n c -> c n'}}", r"does not fit TensorFlow's value of shape \(\d+, 6, 6, 3\)"),
        ("inputs: {image: {scale: [1, 2]}}", "does not fit"),
        ("inputs: {image: {omits: softmax}}", "unknown key `omits`"),
        ("outputs: {scores: {to: boxes}}", "no output `boxes`. It returns `.`"),
        ("outputs: {scores: {tensor: Tanh}}", "no tensor `Tanh`. Did you mean `.*Tanh:0`"),
        ("outputs: {scores: {omits: softmax, adds: sigmoid}}", "not both"),
    ],
)
def test_a_wrong_declaration_is_explained(classifier, declared, message):
    with pytest.raises(tf2torch.Tf2TorchError, match=message):
        classifier.verify(whole, f"interface: {{{declared}}}")


def test_a_head_that_the_mapping_ignores_is_unchecked_until_it_is_declared(classifier, monkeypatch):
    monkeypatch.setattr(classifier, "rules", "{from: c, to: c, layer: conv}")
    monkeypatch.setattr(classifier, "layers", lambda: {"c": nn.Conv2d(3, 4, 3)})

    def features(self, x):
        return self.c(x / 127.5 - 1).tanh()

    report = classifier.verify(features, "ignore: d/**")
    assert (report.ok, [output.status for output in report.outputs]) == (True, ["ok", "unchecked"]), str(report)
    assert not classifier.verify(features, "ignore: d/**", strict=True).ok
    line = report.outputs[1].fix.split("`")[1]
    assert classifier.verify(features, f"ignore: d/**\ninterface: {{outputs: {{{line}}}}}", strict=True).ok
    assert not classifier.verify(lambda self, x: self.c(x / 127.5 - 1), "ignore: d/**").ok


def test_a_fault_that_only_a_later_probe_shows_is_found_and_located(classifier):
    report = classifier.verify(lambda self, x: whole(self, x if len(x) == classifier.first_batch else x.flip(2)))
    assert (report.ok, report.probes[0].status, report.mismatches[0].name) == (False, "ok", "c"), str(report)
    assert report.mismatches[0].probe in [probe.description for probe in report.probes if probe.status == "mismatch"]


def test_each_probe_gets_a_fresh_model(classifier):
    class Counting(Port):
        def __init__(self, calls, **layers):
            super().__init__(calls, **layers)
            self.seen = collections.deque()

        def forward(self, x):
            self.seen.append(0)
            lengths.append(len(self.seen))
            return super().forward(x)

    lengths = []
    report = classifier.verify(whole, kind=Counting)
    assert lengths[-len(report.probes) :] == [1] * len(report.probes)


@pytest.fixture(scope="module")
def frames(tmp_path_factory, k3):
    """Two inputs and two outputs, all of whose axes but the batch have one size."""
    layers, inputs = k3.layers, [k3.Input((4, 4, 4), name=name) for name in ("frame_0", "frame_1")]
    image = layers.Conv2D(4, 1, name="c")(layers.Concatenate()(inputs))
    pose = layers.Reshape((3, 3))(layers.Dense(9, name="d")(layers.GlobalAveragePooling2D()(image)))
    return Source(
        tmp_path_factory.mktemp("frames"),
        k3.Model(inputs, [image, layers.Activation("tanh")(image), pose]),
        CONV_DENSE,
        lambda: {"c": nn.Conv2d(8, 4, 1), "d": nn.Linear(4, 9)},
    )


def three(self, first, second):
    image = self.c(torch.cat([first, second], 1))
    return image, image.tanh(), self.d(image.mean((2, 3))).view(-1, 3, 3)


def changed(change):
    return lambda self, first, second: change(*three(self, first, second))


@pytest.mark.parametrize(
    "change", [lambda a, b, c: (a.mT, b, c), lambda a, b, c: (a, b, c.mT), lambda a, b, c: (a, c.mT.flatten(1))]
)
def test_a_transposed_output_fails(frames, change):
    report = frames.verify(changed(change), kind=TwoInputs)
    assert str(report).startswith("FAILED at the output")
    assert [finding.cause for finding in report.mismatches] == ["layout"]


@pytest.mark.parametrize(
    ("calls", "condition"),
    [
        (three, None),
        (changed(lambda a, b, c: (c, a, b)), None),
        (changed(lambda a, b, c: (b, a, c)), "the outputs are read in the order"),
        (changed(lambda a, b, c: (a.movedim(1, -1), b, c)), "is read with TensorFlow's axes"),
        (lambda self, first, second: three(self, second, first), "inputs are given in the order frame_1, frame_0"),
    ],
)
def test_an_order_that_shapes_do_not_settle_is_a_condition(frames, calls, condition):
    report = frames.verify(calls, kind=TwoInputs, strict=True)
    assert (report.agrees, report.ok) == (True, condition is None), str(report)
    report.strict = False
    assert (condition or "PASSED. ") in str(report).splitlines()[0]


def test_a_declared_order_is_no_condition(frames):
    declared = "interface: {inputs: {frame_0: {to: second}, frame_1: {to: 0}}}"
    assert frames.verify(lambda self, a, b: three(self, b, a), declared, TwoInputs, strict=True).ok
    assert not frames.verify(three, declared, TwoInputs).ok


@pytest.mark.parametrize("keys", [("frame_0", "frame_1"), (0, 1)])
def test_inputs_may_come_as_one_dict_or_list(frames, keys):
    assert frames.verify(lambda self, batch: three(self, *(batch[key] for key in keys)), strict=True).ok


def test_an_axis_of_size_one_may_be_left_out(tmp_path, k3):
    model = k3.Sequential([k3.Input((9, 1, 3)), k3.layers.Conv2D(4, (3, 1), name="c")])
    rule = "{from: c, to: c, layer: conv, ops: {weight: [{rearrange: 'o i h 1 -> o i h'}]}}"
    report = Source(tmp_path, model, rule, lambda: {"c": nn.Conv1d(3, 4, 3)}).verify(lambda self, x: self.c(x))
    assert report.ok, str(report)
    assert '"n a 1 c -> n c a"' in report.interface[0]


def test_channels_may_follow_a_time_axis(tmp_path, k3):
    model = k3.Sequential([k3.Input((2, 4, 5, 3)), k3.layers.Conv3D(4, 1, name="c")])
    source = Source(tmp_path, model, "{from: c, to: c, layer: conv}", lambda: {"c": nn.Conv3d(3, 4, 1)})
    assert source.verify(lambda self, x: self.c(x.transpose(1, 2)).transpose(1, 2), strict=True).ok


def test_only_a_layer_that_runs_time_first_explains_such_an_output(tmp_path, k3):
    model = k3.Sequential([k3.Input((4, 3)), k3.layers.GRU(6, return_sequences=True, name="rnn")])
    source = Source(tmp_path, model, "{from: rnn, to: rnn, layer: gru}", lambda: {"rnn": nn.GRU(3, 6)})
    assert source.verify(lambda self, x: self.rnn(x.transpose(0, 1))[0]).ok
    source.layers = lambda: {"rnn": nn.GRU(3, 6, batch_first=True)}
    report = source.verify(lambda self, x: self.rnn(x)[0].transpose(0, 1))
    assert not report.ok and report.proposed_interface, str(report)


def test_channels_first_on_a_square_input_must_be_declared(tmp_path, k3):
    model = k3.Sequential([k3.Input((4, 4)), k3.layers.Flatten(), k3.layers.Dense(2, name="d")])
    source = Source(tmp_path, model, "{from: d, to: d, layer: dense}", lambda: {"d": nn.Linear(16, 2)})
    report = source.verify(lambda self, x: self.d(x.mT.flatten(1)))
    assert not report.ok and "channels_first" in report.proposed_interface, str(report)
    assert source.verify(lambda self, x: self.d(x.mT.flatten(1)), report.proposed_interface).ok


def test_state_is_judged_over_consecutive_calls(tmp_path, k3):
    model = k3.Sequential([k3.Input((4, 3), batch_size=2), k3.layers.GRU(5, stateful=True, name="rnn")])
    rule = "{from: rnn, to: rnn, layer: gru}"
    source = Source(tmp_path, model, rule, lambda: {"rnn": nn.GRU(3, 5, batch_first=True)})

    def carries(self, x):
        y, self.state = self.rnn(x, getattr(self, "state", None))
        return y[:, -1]

    assert source.verify(carries).ok
    report = source.verify(lambda self, x: self.rnn(x)[0][:, -1])
    assert (report.ok, report.layers[0].cause) == (False, "state"), str(report)
