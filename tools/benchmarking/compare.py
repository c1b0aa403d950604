"""Fail unless an output holds the same tensors as another, or as its source, which is read without tf2torch.

python compare.py OUTPUT OTHER_OUTPUT
python compare.py OUTPUT SOURCE KIND [DTYPE]
"""

import re
import sys

import torch
from safetensors import safe_open
from usual import from_checkpoint, from_h5, from_keras

READERS = {"checkpoint": from_checkpoint, "h5": from_h5, "keras": from_keras}


def load(path):
    if path.endswith(".pt"):
        return torch.load(path, mmap=True)
    file = safe_open(path, "pt")
    return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def against_source(actual, arrays, dtype):
    for key, array in arrays:
        value, expected = actual.pop(key.replace("/kernel", ".weight").replace("/", ".")), torch.from_numpy(array)
        value = value.permute(2, 3, 1, 0) if value.ndim == 4 else value.t()
        assert value.dtype == dtype and torch.equal(value, expected.to(dtype)), key
    assert not actual


def against_bert(actual, arrays):
    """By transformers' renaming, which its loader does in code."""
    for key, array in arrays:
        name = re.sub(r"layer_(\d+)", r"layer.\1", key).replace("/", ".")
        name = re.sub(r"(kernel|gamma|output_weights)$", "weight", re.sub(r"(beta|output_bias)$", "bias", name))
        value = actual.pop(f"{name}.weight" if name.endswith("_embeddings") else name)
        assert torch.equal(value.t() if key.endswith("kernel") else value, torch.from_numpy(array)), key
    assert all("cls.predictions.decoder" in key for key in actual), list(actual)  # tied copies


def against_output(actual, expected):
    missing = {key for key in expected.keys() ^ actual.keys() if "cls.predictions.decoder" not in key}  # tied copies
    assert not missing, missing
    for key in expected.keys() & actual.keys():
        assert actual[key].dtype == expected[key].dtype and torch.equal(actual[key], expected[key]), key


def main(ours, theirs, kind=None, dtype="float32"):
    if kind is None:
        against_output(load(ours), load(theirs))
    elif kind == "bert":
        against_bert(load(ours), from_checkpoint(theirs))
    else:
        against_source(load(ours), READERS[kind](theirs), getattr(torch, dtype))


if __name__ == "__main__":
    main(*sys.argv[1:])
