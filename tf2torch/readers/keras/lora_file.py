"""KerasHub's `.lora.h5`, which holds factors by the position of their layer in the backbone, and no names.

The position counts the layers with weights, in the order of Keras' `_flatten_layers`. A weights file does not keep
that order, so it is listed here for each kind of block.
"""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint.computed import Computation, computed_tensor
from tf2torch.common.errors import MappingError, SourceError
from tf2torch.common.text import some
from tf2torch.readers.keras.hdf5 import scan_file

_FACTOR = re.compile(r"lora/(\d{1,9})/vars/lora_kernel_([ab])")


class _Backbone(NamedTuple):
    before: int  # layers with weights ahead of the first block
    after: int
    block: str  # the attributes of a block that may hold weights, in order


def _attention(name: str, prefix: str = "") -> str:
    return " ".join([name, *(f"{name}/{prefix}{part}_dense" for part in ("output", "value", "key", "query"))])


_FEEDFORWARD = "_feedforward_output_dense _feedforward_gate_dense _feedforward_intermediate_dense"
_LLAMA = f"_feedforward_layernorm {_FEEDFORWARD} _self_attention_layernorm {_attention('_self_attention_layer', '_')}"
_STOCK = f"_self_attention_layer_norm {_attention('_self_attention_layer')}"
_GEMMA = f"ffw_linear gating_ffw_2 gating_ffw post_ffw_norm pre_ffw_norm {_attention('attention')}"
_BACKBONES = {
    **{f"{name}_transformer_decoder": _Backbone(1, 1, _LLAMA) for name in ("llama", "mistral", "qwen")},
    "gemma_decoder_block": _Backbone(1, 1, f"{_GEMMA} post_attention_norm pre_attention_norm"),
    "transformer_decoder": _Backbone(2, 1, f"_feedforward_layer_norm {_FEEDFORWARD} {_STOCK}"),  # GPT-2
    "transformer_encoder": _Backbone(4, 1, f"{_FEEDFORWARD} _feedforward_layer_norm {_STOCK}"),  # BERT
}
_IN_BLOCK = re.compile(rf"(.*/)?({'|'.join(_BACKBONES)})(?:_(\d+))?/(.+)/vars/(\d+)")


def with_adapter(checkpoint: Checkpoint, file: str | os.PathLike[str]) -> Checkpoint:
    """The checkpoint with the file's factors merged into its kernels. Closing the checkpoint closes the file."""
    path, stack = Path(os.path.expanduser(file)), ExitStack()
    if not path.is_file():
        raise SourceError(f"The adapter {path} is not a file. Name the .lora.h5 that `save_lora_weights` wrote.")
    checkpoint.cleanups.append(stack.close)
    factors: dict[int, dict[str, Tensor]] = {}
    for key, tensor in scan_file(path, stack).tensors.items():
        if found := _FACTOR.fullmatch(key):
            factors.setdefault(int(found[1]), {})[found[2]] = tensor
    if not factors or any(len(pair) < 2 or not pair["b"].shape for pair in factors.values()):
        raise SourceError(f"{path} holds no pairs of LoRA factors. Name the .lora.h5 that `save_lora_weights` wrote.")
    kernels, tensors = _kernels_in_order(checkpoint), dict(checkpoint.tensors)
    for position, pair in factors.items():
        kernel, parts = kernels[position] if position < len(kernels) else None, [pair["a"], pair["b"]]
        mismatch = f"{path} is not an adapter of {checkpoint.location}"
        if kernel is None:
            raise SourceError(
                f"{mismatch}: its layer {position} is no kernel of a block. Check that they belong together."
            )
        # KerasHub leaves alpha at the rank, and has no way to store another.
        how = Computation(kernel.path, tuple(part.path for part in parts), alpha=parts[1].shape[0])
        try:
            tensors[kernel.path] = computed_tensor(kernel, how, parts)
        except MappingError as error:
            raise SourceError(f"{mismatch}. {error}") from None
    merged = checkpoint.with_tensors(tensors.values())
    merged.files.append(path)
    return merged


def _kernels_in_order(checkpoint: Checkpoint) -> list[Tensor | None]:
    blocks: dict[int, dict[str, Tensor | None]] = {}
    kinds, outside = set(), set()
    for tensor in checkpoint.tensors.values():
        found = _IN_BLOCK.fullmatch(tensor.key)
        if tensor.role == "weight" and found:
            kinds.add(found.group(1, 2))
            layers = blocks.setdefault(int(found[3] or 0), {})
            layers.setdefault(found[4].partition("/")[0], None)
            if found[5] == "0":
                layers[found[4]] = tensor
        elif tensor.role == "weight":
            outside.add(tensor.key.rpartition("/vars/")[0])
    backbone = _BACKBONES[next(iter(kinds))[1]] if len(kinds) == 1 else None
    order = backbone.block.split() if backbone else []
    is_known = all(layers.keys() <= set(order) for layers in blocks.values())
    if not backbone or not is_known or len(outside) != backbone.before + backbone.after:
        raise SourceError(
            f"A .lora.h5 names its layers only by position, and the order of those in {checkpoint.location} is not "
            f"known. It is for the weights of a backbone with these blocks: {some(_BACKBONES, 9)}. Load the adapter in "
            "KerasHub and call `save_weights`, which merges it."
        )
    kernels: list[Tensor | None] = [None] * backbone.before
    for _, layers in sorted(blocks.items()):
        kernels += [None, *(layers[name] for name in order if name in layers)]  # the block itself comes first
    return kernels
