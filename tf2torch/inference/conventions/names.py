"""How transformers names a TensorFlow variable after the torch tensor that it stands for."""

from __future__ import annotations

import re

from tf2torch.checkpoint import Checkpoint, SourceKind, Tensor
from tf2torch.readers.transformers_folder import TENSORFLOW_NAMES

_LEAVES = {
    "kernel": "weight",
    "embeddings": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "depthwise_kernel": "depthwise.weight",
    "pointwise_kernel": "pointwise.weight",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


def variable_name(tensor: Tensor, checkpoint: Checkpoint) -> str:
    """As TensorFlow named it. Shards and safetensors files mostly leave out the model's own scope."""
    if checkpoint.source_kind is SourceKind.KERAS_HDF5:
        name = tensor.key.removeprefix("model_weights/").partition("/")[2]  # the first segment is the layer's group
    else:
        name = tensor.name or tensor.path
    return re.sub(r":\d+$", "", name)


def is_from_transformers(checkpoint: Checkpoint) -> bool:
    if checkpoint.source_kind.is_torch:
        return all(path.endswith(":0") for path in checkpoint.tensors)
    names = (variable_name(tensor, checkpoint) for tensor in checkpoint.tensors.values())
    return checkpoint.local.name in TENSORFLOW_NAMES or any(_class_scope(name) or "_._" in name for name in names)


def written_by(checkpoint: Checkpoint) -> list[str]:
    """The classes that the variables' scopes name, in lower case. Shards name none."""
    scopes = (_class_scope(variable_name(tensor, checkpoint)) for tensor in checkpoint.tensors.values())
    return list(dict.fromkeys(filter(None, scopes)))


def _class_scope(name: str) -> str:
    """The class that a variable's outer scope names, in lower case: `tf_bert_model_1/…` gives `bertmodel`."""
    found = re.match(r"tf(\w*(?:model|for|encoder|reader)\w*?)(_\d+)?/", name)
    return found[1].replace("_", "") if found else ""


def torch_key(name: str) -> str:
    """`a___b` is called `b` in torch, and `layer_._0` is an item of a list."""
    scopes = name.split("/")
    if _class_scope(name) or (len(scopes) == 3 and scopes[0] == scopes[1]):  # shared embeddings repeat their scope
        del scopes[0]
    scopes = [scope.rpartition("___")[2].replace("_._", ".") for scope in scopes]
    scopes[-1] = _LEAVES.get(scopes[-1], scopes[-1])
    return ".".join(filter(None, scopes))


def is_kernel(name: str) -> bool:
    return name.rpartition("/")[2] in ("kernel", "depthwise_kernel", "pointwise_kernel")
