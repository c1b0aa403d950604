"""LoRA from Keras 3: merged, kept apart for PEFT, or put into a model that PEFT has wrapped."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import peft
import pytest
import tensorflow as tf
import torch
from keras import layers
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import tf2torch
from tests.support import randomise, relative_error, write_mapping

IDS = np.random.default_rng(1).integers(0, 30, (4, 5)).astype("int32")
RULES = """
rules:
  - {from: emb/embeddings, to: emb.weight}
  - {from: fc/kernel, to: fc.weight, ops: [{rearrange: "i o -> o i"}]}
  - {from: fc/bias, to: fc.bias}
  - {from: heads/kernel, to: block.fc.weight, ops: [{rearrange: "i h d -> (h d) i"}]}
  - {from: join/kernel, to: join.weight, ops: [{rearrange: "h d o -> o (h d)"}]}
  - {from: head, to: head, layer: dense}
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.fc = nn.Embedding(30, 8), nn.Linear(8, 8)
        self.block = nn.ModuleDict({"fc": nn.Linear(8, 12, bias=False)})
        self.join, self.head = nn.Linear(12, 7, bias=False), nn.Linear(7, 2)

    def forward(self, ids):
        return self.head(self.join(self.block.fc(self.fc(self.emb(ids)).tanh()).tanh()))


def wrapped(**settings):
    ranks = {"^fc": 3, "block.fc": 6, "join": 1}
    config = {"r": 2, "lora_alpha": 5, "rank_pattern": ranks, "target_modules": ["emb", "fc", "join", "head"]}
    return peft.get_peft_model(Net(), peft.LoraConfig(**config | settings))


def with_lora(model, ranks):
    for layer, (rank, alpha) in ranks.items():
        layer.enable_lora(rank, lora_alpha=alpha)
    return randomise(model, np.random.default_rng(0))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with one model in each container, and its output."""
    folder = tmp_path_factory.mktemp("lora")
    stack = [
        layers.Embedding(30, 8, name="emb"),
        layers.Dense(8, "tanh", name="fc"),
        layers.EinsumDense("abc,chd->abhd", (None, 3, 4), "tanh", name="heads"),
        layers.EinsumDense("abhd,hdo->abo", (None, 7), name="join"),
        layers.Dense(2, name="head"),
    ]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *stack])
    with_lora(model, dict(zip(stack, [(2, 8), (3, 3), (2, 1), (1, 2)], strict=False)))
    model.export(folder / "export", verbose=False)
    model.save(folder / "model.keras")
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint/c"))
    return folder, model(IDS).numpy()


def error_of(model, wanted, weights=None, adapter=None, x=IDS):
    if weights:
        model.load_state_dict(load_file(weights))
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return relative_error(model.eval()(torch.tensor(x)), wanted)


@pytest.mark.parametrize("source", ["export", "model.keras"])
def test_factors_are_merged_and_verified(source, saved, tmp_path):
    summary = tf2torch.migrate(saved[0] / source, output=tmp_path / "net.safetensors", model=Net())
    assert summary.verified, summary
    assert ("Merged LoRA of rank 2 and alpha 8" in str(summary)) == (source == "export")
    assert error_of(Net(), saved[1], tmp_path / "net.safetensors") < 1e-5


def test_a_mapping_that_is_silent_on_factors_gets_them_merged(saved, tmp_path):
    model, mapping = Net(), write_mapping(tmp_path, RULES)
    summary = tf2torch.load_into(model, saved[0] / "export", mapping)
    assert error_of(model, saved[1]) < 1e-5
    assert len(summary.mapped) == 15


def test_ignored_factors_stay_out(saved, tmp_path):
    model, mapping = Net(), write_mapping(tmp_path, RULES + 'ignore: "**/lora_*"')
    assert len(tf2torch.load_into(model, saved[0] / "export", mapping).ignored) == 8
    assert np.array_equal(model.emb.weight.detach(), tf2torch.read(saved[0] / "export")["emb/embeddings"])


def test_a_stored_mapping_needs_no_tensorflow(saved, tmp_path):
    tf2torch.infer_mapping(saved[0] / "export", Net(), tmp_path / "m.yaml")
    code = "import sys, tf2torch; tf2torch.migrate(*sys.argv[1:]); assert 'tensorflow' not in sys.modules"
    arguments = [saved[0] / "export", tmp_path / "m.yaml", tmp_path / "net.safetensors"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, env=os.environ)
    assert error_of(Net(), saved[1], tmp_path / "net.safetensors") < 1e-5


def test_alpha_is_asked_for_and_never_assumed(saved, cli, tmp_path):
    source, mapping = saved[0] / "checkpoint", write_mapping(tmp_path, RULES)
    result = cli("migrate", source, "--mapping", mapping, "-o", "net.safetensors")
    assert result.status == 2
    assert "--lora-alpha" in result.err
    stated = [("emb", "embeddings", 8), ("fc", "kernel", 3), ("join", "kernel", 2)]
    lines = [f"  {n}/{w}: {{lora: [{n}/lora_{w}_a, {n}/lora_{w}_b], alpha: {alpha}}}\n" for n, w, alpha in stated]
    mapping = write_mapping(tmp_path, f"{RULES}computed:\n{''.join(lines)}")
    assert cli("migrate", source, "--mapping", mapping, "-o", "net.safetensors", "--lora-alpha", 1).status == 0
    assert error_of(Net(), saved[1], tmp_path / "net.safetensors") < 1e-5


@pytest.mark.parametrize("model", [None, Net])
def test_peft_loads_the_separate_adapter(model, saved, tmp_path):
    out, mapping = tmp_path / "out", None if model else write_mapping(tmp_path, RULES)
    tf2torch.migrate(saved[0] / "export", mapping, out, model=model and model(), lora="separate")
    assert error_of(Net(), saved[1], out / "model.safetensors", out / "hf_adapter") < 1e-5
    assert error_of(Net(), saved[1], out / "model.safetensors") > 0.1
    config, adapter = (
        json.loads((out / "hf_adapter/adapter_config.json").read_text()),
        tf2torch.read(out / "hf_adapter"),
    )
    assert (config["r"], config["lora_alpha"]) == (2, 8)
    assert config["rank_pattern"] == {"^fc": 3, "block.fc": 6, "join": 1}  # each of 3 heads has its own 2
    assert config["alpha_pattern"] == {"^fc": 3, "block.fc": 3, "join": 2}
    source = tf2torch.read(saved[0] / "export")
    assert np.array_equal(adapter["base_model.model.fc.lora_A.weight"], source["fc/lora_kernel_a"].T)
    assert np.array_equal(tf2torch.read(out)["fc.weight"], source["fc/kernel"].T)


def test_merging_into_a_folder_removes_its_earlier_adapter(saved, cli, tmp_path):
    command = ["migrate", saved[0] / "export", "--mapping", write_mapping(tmp_path, RULES), "-o"]
    assert cli(*command, "out", "--lora", "separate").status == 0
    assert cli(*command, "half", "--lora", "separate", "--dtype", "float16").status == 0
    assert "lora_embedding_A" in cli("tree", "out/hf_adapter").out
    assert cli("diff", "out/hf_adapter", "half/hf_adapter").status == 0
    assert cli(*command, "out", "--force").status == 0
    assert os.listdir("out") == ["model.safetensors"]
    wrapped().save_pretrained("out/hf_adapter")  # the user's own
    assert "not even --force" in cli(*command, "out", "--force", "--lora", "separate").err
    assert cli(*command, "out", "--force").status == 0
    assert "adapter_model.safetensors" in os.listdir("out/hf_adapter")


def test_a_model_that_peft_has_wrapped_gets_the_factors(saved, tmp_path):
    summary = tf2torch.migrate(saved[0] / "export", output=tmp_path / "net.safetensors", model=wrapped())
    assert summary.verified, summary
    model = wrapped()
    assert error_of(model, saved[1], tmp_path / "net.safetensors") < 1e-5
    first = tf2torch.read(saved[0] / "export")["fc/lora_kernel_a"]
    assert np.array_equal(model.base_model.model.fc.lora_A["default"].weight.detach(), first.T)
    with pytest.raises(tf2torch.MappingError, match="r=6"):
        tf2torch.load_into(wrapped(rank_pattern={"^fc": 3, "join": 1}), saved[0] / "export", tmp_path / "net.yaml")


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 8, 3)
        self.first, self.second = (nn.MultiheadAttention(8, 2, batch_first=True) for _ in range(2))

    def forward(self, x):
        x = self.conv(x).transpose(1, 2)
        x = self.first(x, x, x)[0]
        return self.second(x, x, x)[0]


def test_factors_follow_their_kernels_into_fused_attention(tmp_path, rng):
    conv, (first, second) = layers.Conv1D(8, 3), (layers.MultiHeadAttention(2, 4) for _ in range(2))
    given = keras.Input((6, 3))
    hidden = conv(given)
    hidden = first(hidden, hidden)
    model = keras.Model(given, second(hidden, hidden))
    ranks = {conv: (2, 3), first.query_dense: (2, 1), first.value_dense: (1, 1), second.value_dense: (1, 0.5)}
    with_lora(model, ranks | {second.output_dense: (3, 2)}).export(tmp_path / "export", verbose=False)
    x, out = rng.normal(size=(2, 6, 3)).astype("float32"), tmp_path / "out"
    summary = tf2torch.migrate(tmp_path / "export", output=out, model=Attending(), lora="separate")
    assert summary.verified, summary
    assert error_of(Attending(), model(x), out / "model.safetensors", out / "hf_adapter", x.swapaxes(1, 2)) < 1e-5


@pytest.mark.parametrize(
    ("source", "rules", "flags", "words"),
    [
        ("export", RULES, ["--lora", "separate", "-o", "net.pt"], "writes a folder"),
        ("model.keras", RULES, ["--lora", "separate", "-o", "out"], "Keras merges them"),
        ("export", RULES, ["--lora-alpha", "7"], "emb/embeddings has alpha 8"),
        ("model.keras", RULES, ["--lora-alpha", "7"], "holds no LoRA factors"),
        ("export", RULES.replace("i h d -> (h d) i", "i h d -> (h d) i\"}, {add: 1}, {rearrange: \"o i -> o i"),
         ["--lora", "separate", "-o", "out"], "does arithmetic"),
        ("export", RULES + "computed: {fc/kernel: {lora: [fc/lora_kernel_b, fc/lora_kernel_a], alpha: 1}}", [],
         "does not fit"),
        ("export", RULES + "computed: {fc/kernel: {lora: [fc/lora_kernel_a, fc/lora_kernel_b]}}", [], "their `alpha`"),
        ("export", RULES, ["--adapter", "absent.lora.h5"], "is not a file"),
    ],
)  # fmt: skip
def test_refusals(source, rules, flags, words, saved, cli, tmp_path):
    result = cli("migrate", saved[0] / source, "--mapping", write_mapping(tmp_path, rules), *flags)
    assert result.status != 0
    assert words in result.err
    assert os.listdir() == ["m.yaml"]


@pytest.mark.parametrize("source", ["export", "model.keras"])
def test_a_port_has_plain_layers(source, saved, tmp_path):
    result = tf2torch.port(saved[0] / source, tmp_path / "port")
    assert result and result.report, result
    assert len(load_file(tmp_path / "port/model.safetensors")) == 7
    assert any("Merged LoRA" in note for note in result.notes) == (source == "export")


def test_gpt2s_conv1d_takes_its_factors_turned(saved, tmp_path):
    def net():
        model = Net()
        model.fc = Conv1D(8, 8)
        return model

    mapping, out = write_mapping(tmp_path, RULES.replace(', ops: [{rearrange: "i o -> o i"}]', "")), tmp_path / "out"
    with pytest.raises(tf2torch.Tf2TorchError, match="class of that module"):
        tf2torch.migrate(saved[0] / "export", mapping, out, lora="separate")
    tf2torch.migrate(saved[0] / "export", mapping, out, model=net(), lora="separate")
    with pytest.warns(UserWarning, match="fan_in_fan_out"):  # one setting serves all layers, and PEFT corrects it
        assert error_of(net(), saved[1], out / "model.safetensors", out / "hf_adapter") < 1e-5


def test_the_models_code_shows_alpha(saved, tmp_path):
    def build():
        return keras.saving.load_model(saved[0] / "model.keras")

    summary = tf2torch.migrate(saved[0] / "checkpoint", output=tmp_path / "n.safetensors", model=Net(), tf_model=build)
    assert summary.verified, summary
    assert error_of(Net(), saved[1], tmp_path / "n.safetensors") < 1e-5
