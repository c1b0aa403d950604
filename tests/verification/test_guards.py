"""Epsilons and guards against zero, which no random input shows."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import tf2torch
from tests.support import write_mapping

# TensorFlow's function, the right twin, the wrong one, and the advice.
CASES = {
    "log": (
        lambda x: tf.math.log(x * x + 1e-10),
        lambda x: (x * x + 1e-10).log(),
        lambda x: (x * x + 1e-9).log(),
        "1e-10",
    ),
    "deviation": (
        lambda x: x / (tf.math.reduce_std(x, 1, True) + 1e-8),
        lambda x: x / (x.std(1, correction=0, keepdim=True) + 1e-8),
        lambda x: x / x.std(1, correction=0, keepdim=True),
        "",
    ),
    "divide_no_nan": (
        lambda x: tf.math.divide_no_nan(x, x[:, ::-1]),
        lambda x: torch.where(x.flip(1) == 0, 0, x / x.flip(1)),
        lambda x: (x / x.flip(1)).nan_to_num(),
        "",
    ),
    "norm": (
        lambda x: tf.math.l2_normalize(x, 1),
        lambda x: x / x.norm(dim=1, keepdim=True).clamp(1e-6),
        lambda x: x / x.norm(dim=1, keepdim=True),
        "clamp(1e-06, None)",
    ),
}


class Net(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.before, self.fc = before, nn.Linear(4, 3, bias=False)

    def forward(self, x):
        return self.fc(self.before(x))


@pytest.mark.parametrize("name", CASES)
def test_a_missing_guard_fails(name, rng, tmp_path):
    theirs, right, wrong, advice = CASES[name]
    module = tf.Module()
    module.w = tf.Variable(rng.normal(size=(4, 3)).astype(np.float32))
    module.call = tf.function(lambda x: theirs(x) @ module.w, input_signature=[tf.TensorSpec((None, 4))])
    tf.saved_model.save(module, str(tmp_path / "saved"), signatures=module.call)
    mapping = write_mapping(tmp_path, 'rules: [{from: w, to: fc.weight, ops: [{rearrange: "i o -> o i"}]}]')
    assert tf2torch.verify(tmp_path / "saved", mapping, Net(right))
    report = tf2torch.verify(tmp_path / "saved", mapping, Net(wrong))
    assert not report
    assert "zeros" in report.mismatches[0].probe and advice in report.mismatches[0].fix
