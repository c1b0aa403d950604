"""Save tiny KerasHub backbones with LoRA adapters, as tests/computed/test_kerashub.py reads them.

    python tools/kerashub_oracle.py tests/computed/kerashub.tar.xz

Run it in an environment of its own, with keras-hub==0.32.0 and keras==3.13.2.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from keras_hub import models

SIZES = {"vocabulary_size": 20, "num_layers": 2, "hidden_dim": 8, "intermediate_dim": 12}
GROUPED = {**SIZES, "num_query_heads": 4, "num_key_value_heads": 2}
SHORT = {**SIZES, "num_heads": 2, "max_sequence_length": 8}
EVERY_KERNEL = ["query", "key", "value", "attention_output", "ffw_gating", "ffw_gating_2", "ffw_linear"]
EVERY_KERNEL += [f"feedforward_{part}_dense" for part in ("gate", "intermediate", "output")]
BACKBONES = {
    "llama": lambda: models.LlamaBackbone(**GROUPED | {"hidden_dim": 16}),
    "gemma": lambda: models.GemmaBackbone(**GROUPED, head_dim=4),
    "gemma2": lambda: models.GemmaBackbone(**GROUPED, head_dim=4, use_post_ffw_norm=True, use_post_attention_norm=True),
    "mistral": lambda: models.MistralBackbone(**GROUPED),
    "qwen": lambda: models.QwenBackbone(**GROUPED),
    "gpt2": lambda: models.GPT2Backbone(**SHORT),
    "bert": lambda: models.BertBackbone(**SHORT),
}


def randomise(weights, random):
    for weight in weights:
        weight.assign(weight + random.normal(0, 0.2, weight.shape).astype("float32"))


def save(name, folder):
    """Each has an adapter on KerasHub's usual layers, and one on all that can have it."""
    random, backbone = np.random.default_rng(0), BACKBONES[name]()
    randomise(backbone.weights, random)
    backbone.save_to_preset(folder / "base")
    for adapter, layers in (("usual", None), ("every", EVERY_KERNEL)):
        tuned = BACKBONES[name]()
        tuned.set_weights(backbone.get_weights())
        tuned.enable_lora(2, layers)
        randomise([weight for weight in tuned.weights if "lora" in weight.name], random)
        tuned.save_lora_weights(folder / f"{adapter}.lora.h5")
        tuned.save_weights(folder / f"{adapter}.weights.h5")  # Keras merges the factors into these
        if name in ("llama", "gemma"):
            ids = random.integers(0, 20, (2, 6)).astype("int32")
            hidden = tuned({"token_ids": ids, "padding_mask": np.ones_like(ids)})
            np.savez(folder / f"{adapter}.npz", ids=ids, logits=tuned.token_embedding(hidden, reverse=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, tarfile.open(sys.argv[1], "w:xz") as archive:
        for name in BACKBONES:
            save(name, Path(root, name))
            archive.add(Path(root, name), name)
