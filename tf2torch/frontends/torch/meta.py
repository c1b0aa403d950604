"""Give values to a model that was built on the meta device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.frontends.torch.dtensors import is_sharded, meshes_of

if TYPE_CHECKING:
    import torch

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def device_for_new(state: Mapping[str, torch.Tensor]) -> torch.device:
    import torch

    return torch.device(next((mesh.device_type for mesh in meshes_of(state.values())), "cpu"))


def refuse_unfillable(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    import torch

    filled = set(map(id, state.values()))
    left = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, tensor in {**vars(module), **module._parameters, **module._buffers}.items()
        if isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.grad_fn is None and id(tensor) not in filled
    ]
    if left:
        raise Tf2TorchError(
            f"No checkpoint can fill {some(left)}: on the meta device, but not in the model's state dict. "
            "Compute each on a real device and assign it to its module, then load again."
        )


def materialise(model: torch.nn.Module, values: Mapping[int, torch.Tensor]) -> None:
    """`values` go by the id of the tensor that they replace.

    Unlike `to_empty`, this leaves each parameter the same object, with its ties, attributes and hooks, and spares
    the buffers that have values already.
    """
    import torch

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta or id(tensor) not in values:
            return tensor
        if is_sharded(tensor) or not isinstance(tensor, torch.nn.Parameter):
            return values[id(tensor)]  # torch swaps a DTensor in place itself
        kind, new = type(tensor), torch.nn.Parameter(values[id(tensor)], tensor.requires_grad)
        torch.utils.swap_tensors(tensor, new)  # type: ignore[no-untyped-call]
        tensor.__class__ = kind
        return tensor

    before: list[Any] = [(p, dict(vars(p)), {name: getattr(p, name) for name in _HOOKS}) for p in model.parameters()]
    model._apply(convert)  # type: ignore[no-untyped-call]  # FSDP2 and the RNNs override it to update their references
    for parameter, attributes, hooks in before:
        vars(parameter).update(attributes | vars(parameter))
        for name, registered in hooks.items():
            if registered:
                setattr(parameter, name, registered)
