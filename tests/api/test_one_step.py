"""`migrate` without a mapping does in Python what the command does."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tf2torch
from tests.support import randomise, relative_error


def net(eps=1e-3, width=5):
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width, eps), torch.nn.Linear(width, 2))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    import keras

    layers = [keras.Input((4,)), keras.layers.Dense(5), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    model = randomise(keras.Sequential(layers), np.random.default_rng(0))
    folder = tmp_path_factory.mktemp("one_step")
    model.save(folder / "net.keras")
    return model, folder / "net.keras", tf2torch.record(folder / "net.keras", folder / "trace")


def test_it_writes_verified_weights_and_leaves_the_model_alone(source, tmp_path):
    original, path, _ = source
    model = net()
    before = copy.deepcopy(model.state_dict())
    summary = tf2torch.migrate(path, model=model, output=tmp_path / "out.safetensors", seed=3)
    assert (summary.ok, summary.verdict, summary.inference.report.ok) == (True, "", True)
    assert summary.inference.output == tmp_path / "out.yaml"
    assert model.training
    torch.testing.assert_close(model.state_dict(), before)
    model.load_state_dict(load_file(summary.output))
    x = torch.randn(3, 4)
    assert relative_error(model.eval()(x).detach(), original(x.numpy())) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "status", "written", "verdict"),
    [
        ({}, 0, True, ""),
        ({"eps": 0.5}, 1, True, "The weights are right"),
        ({"width": 6}, 1, False, "No weights were written"),
    ],
)
def test_python_and_the_command_agree(source, cli, monkeypatch, caplog, arguments, status, written, verdict):
    _, path, trace = source
    spec = f"{__file__}:net"
    flags = ("--model", spec, "--model-args", str(arguments).replace("'", '"'), "--trace", trace, "-o", "o.safetensors")
    assert cli("migrate", path, *flags).status == status
    by_command = {file.name: file.read_bytes() for file in Path().iterdir()}
    Path("python").mkdir()
    monkeypatch.chdir("python")
    summary = tf2torch.migrate(path, model=spec, model_args=arguments, trace=trace, output="o.safetensors")
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == by_command
    assert (bool(summary), summary.output is not None, "o.safetensors" in by_command) == (not status, written, written)
    assert summary.verdict.startswith(verdict)
    assert verdict in caplog.text
    assert "--" not in str(summary)


def test_unverified_weights_say_so(source, tmp_path):
    summary = tf2torch.migrate(source[1], model=net(), output=tmp_path / "out.pt", weights_only=True)
    assert summary
    assert str(summary).endswith(summary.verdict)
    assert summary.verdict.startswith("UNVERIFIED")
