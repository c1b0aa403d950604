"""Fill a torch model, or this rank's part of a sharded one. After an error on any rank, all are unchanged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from tf2torch import engine
from tf2torch.common import boxes
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import CheckError, Tf2TorchError
from tf2torch.common.text import some
from tf2torch.distributed.parts import PartReader
from tf2torch.distributed.team import Team
from tf2torch.frontends.torch.dtensors import is_sharded, local, local_part, meshes_of, with_local
from tf2torch.frontends.torch.state import describe, resizable_modules, state_of, to_torch
from tf2torch.plan import Target, build

if TYPE_CHECKING:
    import torch

_SET_ASIDE = 64 << 20  # this much of a rank's part waits in memory, which spares it the second reading


def fill(model: torch.nn.Module, targets: Sequence[Target], team: Team | None = None) -> None:
    with _resized(model, targets):
        _fill(model, targets, team)


@contextmanager
def _resized(model: torch.nn.Module, targets: Sequence[Target]) -> Iterator[None]:
    """Give each vocabulary and the like a buffer of the right size, and the old one back after an error."""
    modules, replaced = resizable_modules(model), []
    for target in targets:
        owner, _, name = target.key.rpartition(".")
        if owner in modules:
            replaced.append((modules[owner], name, held := getattr(modules[owner], name)))
            setattr(modules[owner], name, held.new_zeros(target.value.shape))
    try:
        yield
    except BaseException:
        for module, name, held in reversed(replaced):
            setattr(module, name, held)
        raise


def _fill(model: torch.nn.Module, targets: Sequence[Target], team: Team | None) -> None:
    import torch

    team, state, parameters = team or Team(), state_of(model), describe(model)
    _refuse_overlaps({key: local(tensor) for key, tensor in state.items() if not parameters[key].tied_to})
    if any(tensor.is_meta for tensor in state.values()):
        refuse_unfillable(model, state)
    reader, sharded = PartReader(), any(map(is_sharded, state.values()))
    parts: dict[str, Target] = {}
    for target in targets:
        key = parameters[target.key].tied_to or target.key
        value = local_part(key, state[key], build.cast(target.value, parameters[key].dtype))
        parts.setdefault(key, replace(target, key=key, value=reader.narrow(value) if sharded else value))

    def read(chosen: list[Target], destinations: Mapping[str, torch.Tensor]) -> None:
        def store(key: str, box: boxes.Box, values: Array) -> None:
            if key in destinations:
                with torch.inference_mode(destinations[key].is_inference()):
                    destinations[key][boxes.index(box)].copy_(to_torch(values, parameters[key].dtype))

        engine.run(chosen, engine.Visitor(store), team.tick)

    # The first reading finds any bad checksum or overflow while the model is still untouched.
    hooked = _is_loaded_by_hooks(model, state)
    aside = _room_aside({key: state[key] for key in parts}, hooked, _SET_ASIDE if sharded else 0)
    try:
        read(list(parts.values()), aside)
    except CheckError:
        for tensor in (tensor for target in targets if sharded for tensor in target.value.sources()):
            tensor.verify()  # a flipped bit can look like a huge value
        raise
    reader.check(team)
    team.share(None)

    firsts = {key: parameter.tied_to or key for key, parameter in parameters.items()}
    ready = {key: aside[first] for key, first in firsts.items() if first in aside}
    in_place = {key: local(state[key]).detach() for key in parts if not (hooked or state[key].is_meta)}
    read([parts[key] for key in in_place if key not in aside], in_place)
    for key in in_place.keys() & aside.keys():
        with torch.inference_mode(in_place[key].is_inference()):
            in_place[key].copy_(aside[key])
    if unborn := [key for key in ready if state[key].is_meta]:
        materialise(model, {id(state[key]): with_local(state[key], ready[key]) for key in unborn})
    if hooked:
        model.load_state_dict(model.state_dict() | {key: with_local(state[key], ready[key]) for key in ready})


def _room_aside(state: Mapping[str, torch.Tensor], for_all: bool, budget: int) -> dict[str, torch.Tensor]:
    import torch

    aside, device = {}, device_for_new(state)
    for key, tensor in state.items():
        held = local(tensor).detach()
        if tensor.is_meta:
            aside[key] = torch.empty_like(held, device=device)
        elif for_all or held.nbytes < budget:
            aside[key] = torch.empty_like(held, device="cpu")
            budget -= held.nbytes
    return aside


def _is_loaded_by_hooks(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> bool:
    """If so, only load_state_dict knows where the values go. The hooks of FSDP2 and its kin change no value."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    hooks = (
        getattr(hook, "hook", hook)
        for module in model.modules()
        for hook in (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
    )
    foreign = any(not getattr(hook, "__module__", "").startswith("torch.distributed.") for hook in hooks)
    return foreign or not all(id(tensor) in own for tensor in state.values())


def _refuse_overlaps(state: dict[str, torch.Tensor]) -> None:
    """Different views of the same memory, such as a weight tied to another's transpose, would overwrite each other."""
    spans = sorted(
        (tensor.untyped_storage()._cdata, tensor.storage_offset() * tensor.element_size(), tensor.nbytes, key)
        for key, tensor in state.items()
        if tensor.numel() and _is_dense(tensor)
    )
    for (storage, start, size, key), (next_storage, next_start, _, other) in pairwise(spans):
        if storage == next_storage and next_start < start + size:
            raise Tf2TorchError(
                f"{key} and {other} are different views of the same memory, so loading one would change the other. "
                "Load before tying them."
            )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)).is_contiguous()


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
