"""Weights that have not passed never look as if they had."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tf2torch
from tests.support import randomise


class Net(nn.Module):
    def __init__(self, reverse=False, softmax=True):
        super().__init__()
        self.reverse, self.softmax = reverse, softmax
        self.a, self.b, self.head = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(8, 5)

    def forward(self, x):
        skip = self.a(x).tanh()
        joined = [self.b(skip), skip]
        logits = self.head(torch.cat(joined[::-1] if self.reverse else joined, 1))
        return logits.softmax(1) if self.softmax else logits


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    import keras

    given = keras.Input((3,))
    skip = keras.layers.Dense(4, "tanh")(given)
    joined = keras.layers.Concatenate()([keras.layers.Dense(4)(skip), skip])
    model = randomise(keras.Model(given, keras.layers.Dense(5, "softmax")(joined)), np.random.default_rng(0))
    folder = tmp_path_factory.mktemp("verdicts")
    model.save(folder / "net.keras")
    model.save_weights(folder / "net.weights.h5")
    return folder / "net.keras", tf2torch.record(folder / "net.keras", folder / "trace")


@pytest.fixture
def migrate(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(mapping=None, source=recorded[0], trace=recorded[1], **options):
        return tf2torch.migrate(source, mapping, "out.pt", trace=trace, force=True, **options)

    return run


def test_a_failed_mapping_is_verified_again_or_warned_about(migrate, recorded):
    assert not migrate(model=Net(reverse=True))
    assert "verification: failed" in Path("out.yaml").read_text()

    again = migrate("out.yaml", model=Net(reverse=True), trace=None)
    assert (again.ok, again.verified, again.report.ok, Path("out.pt").exists()) == (False, False, False, False)

    blind = migrate("out.yaml", trace=None)
    assert (blind.ok, blind.verified) == (True, False)
    assert blind.verdict.startswith("UNVERIFIED: out.yaml FAILED")
    assert "UNVERIFIED" in str(tf2torch.load_into(Net(), recorded[0], "out.yaml"))

    fixed = migrate("out.yaml", model=Net())
    assert (fixed.ok, fixed.verified) == (True, True)


def test_a_passed_mapping_is_verified_only_on_demand(migrate):
    assert "Verified   yes" in str(migrate(model=Net()))
    assert "verification" not in Path("out.yaml").read_text()
    assert "Verified   no" in str(migrate("out.yaml", model=Net(reverse=True), trace=None))

    earlier = Path("out.pt").stat().st_ino
    assert not migrate("out.yaml", model=Net(reverse=True), verify=True)
    assert Path("out.pt").stat().st_ino == earlier
    assert migrate("out.yaml", model=Net(), strict=True).verified


def test_a_source_without_a_model_warns_unless_verifying_is_demanded(migrate, recorded):
    bare = {"source": recorded[0].with_name("net.weights.h5"), "trace": None, "model": Net()}
    assert not migrate(**bare).verified
    assert "could not be verified now" in migrate("out.yaml", **bare).verdict
    for mapping in (None, "out.yaml"):
        with pytest.raises(tf2torch.Tf2TorchError, match="tf_model"):
            migrate(mapping, verify=True, **bare)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"verify": True}, "needs the torch model"), ({"strict": True, "weights_only": True}, "runs no model")],
)
def test_a_demand_that_cannot_be_met_is_refused(migrate, options, message):
    with pytest.raises(tf2torch.Tf2TorchError, match=message):
        migrate("any.yaml", **options)


def test_an_undeclared_interface_gets_weights_and_lines_to_accept(migrate):
    summary = migrate(model=Net(softmax=False))
    assert (summary.ok, summary.verified, Path("out.pt").exists()) == (False, False, True)

    text = Path("out.yaml").read_text()
    for line in summary.report.proposed_interface.splitlines():
        text = text.replace(f"# {line}\n", f"{line}\n")
    Path("out.yaml").write_text(text)
    assert migrate("out.yaml", model=Net(softmax=False)).verified


def test_a_note_is_printed_once(migrate, recorded):
    with tf2torch.read(recorded[0]) as checkpoint:
        checkpoint.notes = [*checkpoint.notes, "Took the newest file."]
        for mapping in (None, "out.yaml"):
            summary = migrate(mapping, source=checkpoint, model=Net(), verify=True)
            assert str(summary).count("Took the newest file.") == 1
