"""Compare a migrated transformers folder with what its TensorFlow model gave."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

from tests.support import relative_error

TOLERANCE = 1e-4
# Folders that transformers 4.57.6 wrote, each with a second container. `check_architectures.py --record` renews them.
SAMPLES = Path(__file__).with_name("samples.tar.xz")
KEPT = {
    "GPT2LMHeadModel": "safetensors",
    "ResNetForImageClassification": "sharded",
    "AlbertForMaskedLM": None,
    "EsmForMaskedLM+rotary": None,
    "SwinModel": None,
    "T5ForConditionalGeneration+v1.1": None,
}


def output_error(folder, case):
    """The largest relative error of any output. `from_pretrained` must find every weight."""
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    with np.load(case / "inputs.npz") as stored:
        inputs = {
            key: torch.tensor(value.astype("int64") if value.dtype.kind == "i" else value)
            for key, value in stored.items()
        }
    with torch.no_grad(), np.load(case / "outputs.npz") as wanted:
        outputs = model(**inputs)
        errors = [_error(outputs[key].numpy(), value, inputs) for key, value in wanted.items() if key in outputs]
    return float(np.max(errors))


def stored_tensors(folder):
    return {key: (value.shape, value.tobytes()) for key, value in load_file(folder / "model.safetensors").items()}


def _error(actual, expected, inputs):
    """What a model gives for padding means nothing, and in DeBERTa it differs."""
    mask = inputs.get("attention_mask")
    if mask is not None and actual.shape[: mask.ndim] == mask.shape:
        actual, expected = actual[mask.numpy() > 0], expected[mask.numpy() > 0]
    assert actual.squeeze().shape == expected.squeeze().shape
    is_real = (abs(expected) < 5e3) | (abs(actual) < 5e3)  # masked logits would drown the others
    return relative_error(actual.ravel()[is_real.ravel()], expected.ravel()[is_real.ravel()])
