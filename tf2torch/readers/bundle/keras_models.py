"""Make a Keras model's checkpoint or export answer to the names that its `.keras` and `.h5` files have."""

from collections import Counter
from itertools import takewhile

from tf2torch.checkpoint import Node, Tensor
from tf2torch.checkpoint.lora import is_lora_factor
from tf2torch.checkpoint.namespace import is_bookkeeping
from tf2torch.common.text import count, natural_key, some
from tf2torch.readers.copies import mark_copy, same_bytes
from tf2torch.readers.layer_names import add_wrapper_aliases, plain_names

_MAX_NAMESAKES = 16
_WRAPPED = ("cell", "layer")


def reconcile_names(nodes: list[Node], tensors: list[Tensor]) -> list[str]:
    """Returns what the user should know."""
    notes = _set_aside_export_copies(tensors)
    _name_factors_after_kernels([tensor for tensor in tensors if tensor.role == "weight"])
    _add_layer_aliases(tensors)
    _add_attribute_aliases(nodes)
    return notes + _note_namesakes(tensors)


def _set_aside_export_copies(tensors: list[Tensor]) -> list[str]:
    """Some versions of Keras 3 export each weight under both `variables` and `_all_variables`."""
    originals: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.path.startswith("variables/") and tensor.name and tensor.role == "weight":
            originals.setdefault(_fingerprint(tensor), []).append(tensor)
    copies = 0
    for tensor in tensors:
        if tensor.path.startswith("_all_variables/") and tensor.role == "weight":
            namesakes = originals.get(_fingerprint(tensor), [])
            if original := next((other for other in namesakes[:_MAX_NAMESAKES] if same_bytes(tensor, other)), None):
                namesakes.remove(original)
                mark_copy(tensor, original)
                copies += 1
    if not copies:
        return []
    return [
        f"This export stores {count(copies, 'weight')} twice. The byte-identical copies under _all_variables "
        "have the role `other` and need no rule."
    ]


def _fingerprint(tensor: Tensor) -> object:
    return tensor.name, tensor.shape, getattr(tensor.storage, "checksum", None)


def _note_namesakes(tensors: list[Tensor]) -> list[str]:
    listed = (t for t in tensors if t.role == "weight" and t.path.startswith(("variables/", "_all_variables/")))
    shared = [name for name, uses in Counter(t.name for t in listed if "/" in t.name).items() if uses > 1]
    if not shared:
        return []
    return [
        f"This export stores no distinct names for some layers: several variables are named {some(shared)}. "
        "Name them by position in the mapping; `tf2torch tree` shows what to write."
    ]


def _add_attribute_aliases(nodes: list[Node]) -> None:
    """Keras 3 names the kernel of `block.proj` just `block/kernel` if `proj` is built by its first call."""
    if not any("_operations" in node.children or "_kernel" in node.children for node in nodes):
        return
    for node in nodes:
        if node.tensor and node.tensor.role == "weight" and "/" in node.tensor.name:
            *scopes, weight = node.tensor.name.split("/")
            holders = node.route()[1:-1]  # the first is the checkpoint's name for the model
            attributes = list(takewhile(_is_own_attribute, reversed(holders)))[::-1]
            if attributes and attributes[-1] not in (scopes[-1], *_WRAPPED):
                node.tensor.aliases += ("/".join((*scopes, *attributes, weight)),)


def _is_own_attribute(name: str) -> bool:
    return name.isidentifier() and not name.startswith("_") and name != "optimizer" and not is_bookkeeping(name)


def _add_layer_aliases(tensors: list[Tensor]) -> None:
    weights = [tensor for tensor in tensors if tensor.role == "weight" and "/" in tensor.name]
    if any("stacked_rnn_cells" in tensor.name for tensor in weights):
        weights.sort(key=lambda tensor: natural_key(tensor.path))
    named = list(zip(plain_names([tensor.name for tensor in weights]), weights, strict=True))
    for name, tensor in named:
        if name != tensor.name:
            tensor.aliases += (name,)
    add_wrapper_aliases(named)


def _name_factors_after_kernels(tensors: list[Tensor]) -> None:
    """LoRA is enabled outside any scope, so the factors of `model/block/fc/kernel` are just `fc/lora_kernel_a`.

    An export lists them after their kernel, and a checkpoint holds them beside it.
    """
    if not any(is_lora_factor(tensor.name) for tensor in tensors):
        return
    kernels: dict[tuple[str, str], str] = {}  # the latest scope, by the path's scope and the name's ending
    for tensor in sorted(tensors, key=lambda tensor: natural_key(tensor.path)):
        holder, (scope, _, leaf) = tensor.path.rpartition("/")[0], tensor.name.rpartition("/")
        if is_lora_factor(tensor.name):
            if whole := kernels.get((holder, f"{scope}/{leaf.split('_')[1]}")):
                tensor.name = f"{whole}/{leaf}"
        elif leaf in ("kernel", "embeddings"):
            kernels[holder, f"{scope.rpartition('/')[2]}/{leaf}"] = scope
