"""Programs and pickles that were made with the release keep working. Additions are allowed."""

import io
import json
import lzma
import subprocess
import sys

import pytest
import torch

import tf2torch
from tests.api.release_samples import public_interface
from tests.support import ROOT

SAMPLES = ROOT / "tests" / "samples" / "release-1"
RELEASED = json.loads((SAMPLES / "interface.json").read_text())
RECORDING = RELEASED["names"]["tf2torch.record"]["parameters"].keys() - {"source", "output", "force", "ema"}


@pytest.fixture(scope="module")
def today():
    return json.loads(json.dumps(public_interface()))


def unpickled(name):
    return torch.load(io.BytesIO(lzma.decompress((SAMPLES / f"{name}.pt.xz").read_bytes())), weights_only=False)


@pytest.mark.parametrize("name", RELEASED["names"])
def test_names_keep_their_parameters_and_attributes(today, name):
    before, now = RELEASED["names"][name], today["names"][name]
    assert set(before.get("attributes", ())) <= set(now.get("attributes", ()))
    old, new = dict(before.get("parameters", {})), now.get("parameters", {})
    if old.pop("recording", None):
        assert new.keys() >= RECORDING
    for parameter, was in old.items():
        assert new[parameter]["kind"] == was["kind"], parameter
        assert was["default"] in (None, new[parameter]["default"]), parameter
        assert was["kind"] != "POSITIONAL_OR_KEYWORD" or new[parameter]["at"] == was["at"], parameter
    assert all(new[added]["default"] is not None for added in new.keys() - old.keys())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands_keep_their_arguments(today, command):
    old, new = RELEASED["commands"][command], today["commands"][command]
    for flag, was in old.items():
        assert set(was["choices"]) <= set(new[flag]["choices"]), flag
        assert was["required"] or not new[flag]["required"], flag
        assert all(new[flag][part] == was[part] for part in ("action", "nargs", "default")), flag
    assert not any(new[added]["required"] for added in new.keys() - old.keys())


def test_pickled_modules_compute_what_they_did():
    cases = unpickled("modules")
    released = {name.rpartition(".")[2] for name in RELEASED["names"] if name.startswith("tf2torch.nn.")}
    assert {type(module).__name__ for module, _, _ in cases} >= {name for name in released if name[0].isupper()}
    for module, x, expected in cases:
        torch.testing.assert_close(module(x.float()), expected, rtol=1e-4, atol=1e-4)


def test_pickled_results_and_errors_say_what_they_did():
    public = (tf2torch.Inference, tf2torch.Summary, tf2torch.Report, tf2torch.Tf2TorchError)
    results = unpickled("results")
    assert all(any(isinstance(result, kind) for result, _, _ in results) for kind in public)
    for result, truth, text in results:
        assert isinstance(result, public)
        assert bool(result) == truth
        assert str(result).split()[:4] == text.split()[:4]


def test_a_pickled_optimizer_still_steps():
    layer, optimizer, hooks = unpickled("optimizer")
    before = layer.bias.detach().clone()
    layer(torch.ones(2)).sum().backward()
    tf2torch.resume_exactly(optimizer).step()
    assert not torch.equal(layer.bias, before)
    assert hooks == list(optimizer._optimizer_step_pre_hooks.values())


def test_a_pickle_may_be_the_first_to_import_us():
    script = "import pickle; print(pickle.loads(b'ctf2torch.ranks.team\\nRankLostError\\n.').exit_status)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"2"
