"""Each public function documents its arguments, and has an example that runs."""

import doctest
import inspect
import re
import shutil

import keras
import numpy as np
import pytest
import torch

import tf2torch
from tests.support import randomise

FUNCTIONS = [name for name in tf2torch.__all__ if inspect.isfunction(getattr(tf2torch, name))]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.scores = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.scores(self.hidden(x).tanh())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("examples"), np.random.default_rng(0)
    layers = [keras.layers.Dense(4, "tanh", name="hidden"), keras.layers.Dense(2, name="scores")]
    model = randomise(keras.Sequential([keras.Input((3,)), *layers]), rng)
    model.compile("adam", "mse")
    model.fit(rng.normal(size=(2, 3)), rng.normal(size=(2, 2)), batch_size=1, verbose=0)
    model.save(folder / "model.keras")
    (folder / "net.yaml").write_text('version: 1\nrules: [{from: "{name}", to: "{name}", layer: dense}]\n')
    return folder


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_example_runs(name, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "run"))
    names = {"tf2torch": tf2torch, "torch": torch, "Net": Net}
    example = doctest.DocTestParser().get_doctest(getattr(tf2torch, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_is_documented(name):
    function = inspect.unwrap(getattr(tf2torch, name))
    documented = set(re.findall(r"^ {8}(\w+): ", function.__doc__, re.MULTILINE))
    wanted = set(inspect.signature(getattr(tf2torch, name) if name == "record" else function).parameters)
    assert wanted <= documented
    assert "Returns:" in function.__doc__
