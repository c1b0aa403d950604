"""The part of a DTensor that this rank holds. A plain tensor counts as held whole."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.distributed.groups import team_across
from tf2torch.distributed.team import Team
from tf2torch.plan import build
from tf2torch.plan.expr import Expr

if TYPE_CHECKING:
    import torch

Runs = list[range]  # positions along one axis


def is_sharded(tensor: torch.Tensor) -> bool:
    homes = (sys.modules.get(name) for name in ("torch.distributed.tensor", "torch.distributed._tensor"))
    return any(isinstance(tensor, getattr(home, "DTensor", ())) for home in homes)  # importing it takes a second


def local(tensor: Any) -> torch.Tensor:
    held: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return held


def with_local(like: Any, held: torch.Tensor) -> Any:
    if not is_sharded(like):
        return held
    return type(like).from_local(
        held, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
    )


def meshes_of(tensors: Iterable[Any]) -> list[Any]:
    meshes = (tensor.device_mesh for tensor in tensors if is_sharded(tensor))
    return [mesh for mesh in meshes if mesh.get_coordinate() is not None]


def team_holding(tensors: Iterable[torch.Tensor]) -> Team:
    """The ranks of the widest mesh, and no others: those may hold another model, or another pipeline stage."""
    mesh = max(meshes_of(tensors), key=lambda mesh: mesh.size(), default=None)
    return Team() if mesh is None else team_across([mesh.get_group(axis) for axis in reversed(range(mesh.ndim))])


def tensor_parallel_axes(model: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, set[int]]:
    """The axes along which a layer computes on its own part. FSDP2's do not count: it gathers them first."""
    managers = (module for module in model.modules() if hasattr(module, "_get_fsdp_state"))
    gathered = {id(parameter) for module in managers for parameter in module.parameters()}
    found = {}
    for key, tensor in state.items():
        if is_sharded(tensor):
            cuts = [
                (one.dim, tensor.device_mesh.size(at))
                for at, one in enumerate(tensor.placements)
                if hasattr(one, "dim")
            ]
            if axes := {axis for axis, ranks in cuts[id(tensor) in gathered :] if ranks > 1}:
                found[key] = axes
    return found


def local_part(key: str, tensor: Any, value: Expr) -> Expr:
    held = tuple(local(tensor).shape)
    if not is_sharded(tensor):
        return value
    if tensor.device_mesh.get_coordinate() is None:
        return build.full(held, 0, value.dtype)
    positions = _positions(key, tensor)
    expected = tuple(sum(map(len, runs)) for runs in positions)
    if 0 in expected and 0 in held:
        return build.full(held, 0, value.dtype)
    if expected != held:
        raise Tf2TorchError(
            f"{key} holds shape {held} on this rank, where its placements {tensor.placements} give {expected}. "
            "Shard it as torch.chunk does, or load before sharding."
        )
    for axis, runs in enumerate(positions):
        value = build.concat([build.take(value, axis, run) for run in runs], axis)
    return value


def _positions(key: str, tensor: Any) -> list[Runs]:
    mesh, positions = tensor.device_mesh, [[range(size)] for size in tensor.shape]
    kinds = [type(placement).__name__ for placement in tensor.placements]
    orders = [list(entry.mesh_dims) for entry in getattr(tensor._spec, "shard_order", None) or ()]
    reordered = "_StridedShard" not in kinds and any(order != sorted(order) for order in orders)
    if reordered or not set(kinds) <= {"Replicate", "Shard", "_StridedShard"}:
        raise Tf2TorchError(
            f"{key} has the placements {tensor.placements}{' in an order of its own' if reordered else ''}, "
            "which cannot be filled. Redistribute it to Shard or Replicate first."
        )
    for axis, (placement, at) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if kinds[axis] != "Replicate":
            # A strided shard takes its chunk of each of several pieces, as FSDP2 does on top of tensor parallel.
            pieces, runs = int(getattr(placement, "split_factor", 1)), positions[placement.dim]
            chunks = (_chunk(_chunk(runs, pieces, piece), mesh.size(axis), at) for piece in range(pieces))
            positions[placement.dim] = [run for chunk in chunks for run in chunk]
    return positions


def _chunk(runs: Runs, chunks: int, number: int) -> Runs:
    """As torch.chunk cuts: the last chunks may be short or empty."""
    length = -(-sum(map(len, runs)) // chunks)
    start, taken = length * number, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + length, 0)])
        start -= len(run)
    return [run for run in taken if run]
