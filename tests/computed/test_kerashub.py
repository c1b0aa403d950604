"""KerasHub's .lora.h5, with files and logits that tools/kerashub_oracle.py took from KerasHub itself."""

import tarfile
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.support import relative_error, save_named
from tf2torch.readers import open_source
from tf2torch.readers.keras.lora_file import with_adapter

SIZES = {"vocab_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        **SIZES, hidden_size=16, intermediate_size=12, architectures=["LlamaForCausalLM"]
    ),
    "gemma": transformers.GemmaConfig(**SIZES, hidden_size=8, intermediate_size=6, architectures=["GemmaForCausalLM"]),
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with tarfile.open(Path(__file__).with_name("kerashub.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["llama", "gemma", "gemma2", "mistral", "qwen", "gpt2", "bert"])
def test_each_factor_finds_its_kernel(name, hub):
    with open_source(hub / name / "base") as base, open_source(hub / name / "every.weights.h5") as theirs:
        ours = {tensor.key: tensor for tensor in with_adapter(base, hub / name / "every.lora.h5").tensors.values()}
        assert ours.keys() == {tensor.key for tensor in theirs.tensors.values()}
        for tensor in theirs.tensors.values():
            assert relative_error(ours[tensor.key].read(), tensor.read()) < 1e-6


@pytest.mark.parametrize("lora", ["merge", "separate"])
@pytest.mark.parametrize("adapter", ["usual", "every"])
@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_gives_kerashubs_logits(name, adapter, lora, hub, cli):
    CONFIGS[name].save_pretrained("config")
    flags = ["--adapter", hub / name / f"{adapter}.lora.h5", "--lora", lora, "--model", "hf:config", "-o", "out"]
    result = cli("migrate", hub / name / "base", *flags)
    assert result.status == 0, result.err
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    if lora == "separate":
        model = peft.PeftModel.from_pretrained(model, "out/hf_adapter")
    with torch.no_grad(), np.load(hub / name / f"{adapter}.npz") as wanted:
        assert relative_error(model(torch.tensor(wanted["ids"]).long()).logits, wanted["logits"]) < 1e-5


def test_an_adapter_of_another_model_is_refused(hub, cli, tmp_path):
    flags = ["--mapping", "kerashub-llama", "--adapter"]
    assert "is not an adapter of" in cli("migrate", hub / "llama/base", *flags, hub / "gemma/usual.lora.h5").err
    assert "no pairs of LoRA factors" in cli("migrate", hub / "llama/base", *flags, hub / "llama/usual.weights.h5").err
    other = save_named(tmp_path / "m", {"query/kernel": np.ones((16, 4, 4), "float32")})
    assert "only by position" in cli("migrate", other, *flags, hub / "llama/usual.lora.h5").err
