"""RMSNormalization and GroupQueryAttention are one record each. That must be enough for every command."""

import keras
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import tf2torch
from tests.recipes.layer_oracle import assert_close, normal, refusal_of_layer
from tests.support import randomise, save_objects, write_mapping

pytestmark = pytest.mark.skipif(not hasattr(keras.layers, "RMSNormalization"), reason="needs Keras 3.9")

RULES = """
rules:
  - {from: before, to: first, layer: rms_norm}
  - {from: mix, to: attn, layer: group_query_attention}
  - {from: after, to: last, layer: rms_norm, rename: {weight: g}}
"""


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.g = nn.Parameter(torch.ones(12))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.g


class Attention(nn.Module):
    def __init__(self, bias, gate=False):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(12, width, bias) for width in (12, 6, 6))
        self.o_proj = nn.Linear(12, 12, bias)
        self.gate_proj = nn.Linear(12, 12, bias) if gate else None

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (-1, 3)).transpose(1, 2) for part in (self.q_proj, self.k_proj, self.v_proj))
        mixed = functional.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.o_proj(mixed * self.gate_proj(x).sigmoid() if self.gate_proj else mixed)


class Block(nn.Module):
    def __init__(self, bias=True, eps=0.01, gate=False):
        super().__init__()
        self.first, self.attn, self.last = nn.RMSNorm(12, eps), Attention(bias, gate), OwnNorm()

    def forward(self, x):
        return self.last(x + self.attn(self.first(x)))


def keras_block(**settings):
    given = keras.Input((5, 12))
    x = keras.layers.RMSNormalization(epsilon=0.01, name="before")(given)
    x = keras.layers.GroupQueryAttention(3, 4, 2, name="mix", **settings)(x, x)
    model = keras.Model(given, keras.layers.RMSNormalization(name="after")(given + x))
    return randomise(model, np.random.default_rng(0))


def saved(model, folder, form):
    path = folder / f"m.{form}"
    if form == "checkpoint":
        return save_objects(path, **{layer.name: layer for layer in model.layers if layer.weights})
    (model.save_weights if form == "weights.h5" else model.save)(path)
    return path


def assert_computes_the_same(port, model, source, mapping):
    tf2torch.load_into(port, source, mapping)
    x = normal(2, 5, 12)
    assert_close(port(torch.from_numpy(x)), model(x))


def assert_uses_the_recipes(result):
    assert result, str(result)
    assert "rms_norm" in result.text and "group_query_attention" in result.text, result.text
    assert "layer_norm" not in result.text


@pytest.mark.parametrize(
    ("form", "bias"), [("keras", True), ("weights.h5", False), ("h5", False), ("checkpoint", True)]
)
def test_every_command_knows_them(tmp_path, form, bias):
    model = keras_block(use_bias=bias)
    source, mapping = saved(model, tmp_path, form), write_mapping(tmp_path, RULES)
    live = {} if form == "keras" else {"tf_model": model}

    port = Block(bias)
    tf2torch.migrate(source, mapping, tmp_path / "out.pt", model=port)
    port.load_state_dict(torch.load(tmp_path / "out.pt"))
    assert_close(port(torch.from_numpy(normal(2, 5, 12))), model(normal(2, 5, 12)))

    report = tf2torch.verify(source, mapping, Block(bias), **live)
    assert report.ok, str(report)

    assert_uses_the_recipes(tf2torch.infer_mapping(source, Block(bias), tmp_path / "map.yaml", **live))
    assert_computes_the_same(Block(bias), model, source, tmp_path / "map.yaml")

    like = tmp_path / "port.safetensors"
    save_file(port.state_dict(), like)
    assert_uses_the_recipes(tf2torch.infer_mapping(source, output=tmp_path / "like.yaml", like=like))
    assert_computes_the_same(Block(bias), model, source, tmp_path / "like.yaml")


def test_verify_names_the_epsilon_that_torch_leaves_unset(tmp_path):
    source = saved(keras_block(), tmp_path, "keras")
    report = tf2torch.verify(source, write_mapping(tmp_path, RULES), Block(eps=None))
    assert not report.ok and "Set eps=1e-2" in " ".join(str(report).split())


@pytest.mark.skipif("use_gate" not in keras.layers.GroupQueryAttention.__doc__, reason="needs a later Keras")
def test_a_gate_is_carried_over(tmp_path):
    model = keras_block(use_gate=True)
    source = saved(model, tmp_path, "keras")
    assert_computes_the_same(Block(gate=True), model, source, write_mapping(tmp_path, RULES))
    assert_uses_the_recipes(tf2torch.infer_mapping(source, Block(gate=True), tmp_path / "map.yaml"))


def test_a_layer_norm_is_no_rms_norm(tmp_path):
    assert "has an offset" in refusal_of_layer(tmp_path, keras.layers.LayerNormalization(), "rms_norm", (2, 3))
