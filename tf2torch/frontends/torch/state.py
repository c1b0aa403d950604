"""A torch model's state dict, as the rest of the package sees tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.frontends.torch.dtensors import is_sharded, local
from tf2torch.frontends.torch.parametrisations import parts_in
from tf2torch.mapping import Parameter
from tf2torch.readers.storage import UnreadableStorage

if TYPE_CHECKING:
    import torch


def state_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    torch = require("torch", "A torch model")
    if not isinstance(model, torch.nn.Module):
        raise Tf2TorchError(f"The model is a {type(model).__name__}, not a torch.nn.Module.")
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)}
    for key, tensor in state.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise Tf2TorchError(f"{key} belongs to a lazy module and has no shape yet. Run the model once first.")
    return state


def describe(model: torch.nn.Module) -> dict[str, Parameter]:
    parameters: dict[str, Parameter] = {}
    first_keys: dict[object, str] = {}
    state = state_of(model)
    settings = {as_in_state(name): _settings(module) for name, module in model.named_modules(remove_duplicate=False)}
    unwrapped = unwrapped_keys(model, state)
    resizable = resizable_modules(model)
    parts = {as_in_state(key): replace(part, key=as_in_state(part.key)) for key, part in parts_in(model).items()}
    kinds = {as_in_state(name): _lora_kind(module) for name, module in model.named_modules(remove_duplicate=False)}
    trained = set(map(id, model.parameters()))
    for key, tensor in state.items():
        # The storage object, not its address: on the meta device every address is zero.
        held = local(tensor)
        identity = (held.untyped_storage()._cdata, held.storage_offset(), tensor.shape, held.stride())
        first = first_keys.setdefault(identity, key)
        name = str(tensor.dtype).removeprefix("torch.")
        dtype = DTYPES.get(name, DType(name, "opaque", 0))
        parameters[key] = Parameter(
            tuple(tensor.shape),
            dtype,
            tied_to="" if first == key else first,
            settings=settings.get(key.rpartition(".")[0], {}),
            is_trained=id(tensor) in trained,
            takes_any_size=key.rpartition(".")[0] in resizable,
            unwrapped=unwrapped.get(key, ""),
            read=None if tensor.is_meta else partial(to_numpy, tensor, dtype),
            part_of=parts.get(key),
            lora_kind=kinds.get(key.rpartition(".")[0], ""),
        )
    return parameters


def resizable_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Those whose buffers take their sizes from the weights, by their names in the state dict."""
    modules = model.named_modules(remove_duplicate=False)
    return {as_in_state(name): module for name, module in modules if getattr(type(module), "takes_any_size", False)}


def _settings(module: torch.nn.Module) -> dict[str, object]:
    from torch import nn

    if getattr(type(module), "takes_any_size", False) and hasattr(module, "first_index"):
        return {"first_index": module.first_index, "holds_text": str(module.vocabulary.dtype) == "torch.uint8"}
    if isinstance(module, nn.GRU | nn.GRUCell):
        # A subclass of the user's own may compute either.
        stock = type(module) in (nn.GRU, nn.GRUCell)
        return {"reset_after": getattr(module, "reset_after", True)} if stock or hasattr(module, "reset_after") else {}
    if isinstance(module, nn.MultiheadAttention):
        return {"num_heads": module.num_heads}
    return {"transposed": module.transposed} if isinstance(module, nn.modules.conv._ConvNd) else {}


def _lora_kind(module: torch.nn.Module) -> str:
    from torch import nn

    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "conv" if module.groups == 1 else ""
    if isinstance(module, nn.Linear | nn.MultiheadAttention):
        return "linear"
    if isinstance(module, nn.Embedding):
        return "embedding"
    return (
        "turned" if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D") else ""
    )


def as_listing(model: torch.nn.Module, label: str) -> Checkpoint:
    """The model's keys and shapes, for `tree`."""
    unread = UnreadableStorage("only the model's shapes were taken.")
    tensors = [
        Tensor(key, parameter.shape, parameter.dtype, unread, owner=parameter.tied_to)
        for key, parameter in describe(model).items()
    ]
    return Checkpoint(Path(label), f"torch model {type(model).__name__}", tensors, separator=".")


def to_torch(values: Array, dtype: DType) -> torch.Tensor:
    import torch

    raw = torch.from_numpy(values.reshape(-1).view("u1").copy())
    return raw.view(getattr(torch, dtype.name)).reshape(values.shape)


def to_numpy(tensor: Any, dtype: DType) -> Array:
    import torch

    tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    raw: Array = tensor.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy()
    return raw.view(dtype.numpy).reshape(tuple(tensor.shape))


_HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # in modules' names, but not in the state dict


def as_in_state(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _HIDDEN)


def unwrapped_keys(model: torch.nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Each key as it was before DistributedDataParallel, DataParallel or torch.compile wrapped a module."""
    from torch.nn.parallel import DataParallel, DistributedDataParallel

    added = set()
    for name, module in model.named_modules(remove_duplicate=False):
        inner = "module" if isinstance(module, DataParallel | DistributedDataParallel) else "_orig_mod"
        if inner in module._modules:
            added.add(as_in_state(f"{name}.{inner}".lstrip(".")))

    def unwrapped(key: str) -> str:
        parts = key.split(".")
        return ".".join(part for end, part in enumerate(parts, 1) if ".".join(parts[:end]) not in added)

    return {key: unwrapped(key) for key in keys} if added else {}


@contextmanager
def keeping_state(model: torch.nn.Module) -> Iterator[None]:
    """Put back what calls change in a stateful model: its attributes and buffers, whether replaced or written to."""
    stores: list[Any] = [vars(module) for module in model.modules()]
    stores += [value for store in stores for value in store.values() if type(value) in (dict, OrderedDict, list)]
    contents = [copy(store) for store in stores]
    held = (value for store in stores for value in (store.values() if isinstance(store, dict) else store))
    leaves = (leaf for value in held for leaf in (value if isinstance(value, tuple) else [value]))
    tensors = [(leaf, leaf._version, leaf.clone()) for leaf in leaves if _may_be_written(leaf)]
    try:
        yield
    finally:
        for store, content in zip(stores, contents, strict=True):
            store.clear()
            (store.update if isinstance(store, dict) else store.extend)(content)
        for tensor, version, values in tensors:
            if tensor._version != version:
                tensor.detach().copy_(values)


def _may_be_written(value: object) -> bool:
    import torch

    return isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter) and not value.is_inference()
