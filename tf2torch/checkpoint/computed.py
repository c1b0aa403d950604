"""Weights that TensorFlow computes from stored ones each time it runs: LoRA, weight norm, spectral norm and scales."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from tf2torch.checkpoint.tensor import Tensor
from tf2torch.checkpoint.view import Checkpoint
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import MappingError, SourceError
from tf2torch.common.text import count, some

_TINY = 1e-12  # as in tf.math.l2_normalize


@dataclass(frozen=True)
class Computation:
    """The layer uses `scale * f(weight) + add`, where `f` merges LoRA, or is one of the norms, or is nothing."""

    weight: str
    lora: tuple[str, ...] = ()  # the factors A and B
    alpha: float | None = None
    weight_norm: str = ""  # the gains
    axis: int = -1  # along which the gains lie
    spectral_norm: str = ""  # the vector that the power iteration starts from
    vector: str = "outputs"  # which side of the kernel that vector spans
    iterations: int = 1
    scale: float = 1
    add: float = 0

    @property
    def parts(self) -> tuple[str, ...]:
        return (*self.lora, *filter(None, [self.weight_norm, self.spectral_norm]))

    @property
    def kind(self) -> str:
        kinds = {"LoRA": self.lora, "weight norm": self.weight_norm, "spectral norm": self.spectral_norm}
        return next((kind for kind, parts in kinds.items() if parts), "a run-time scale or shift")

    def misfit(self, shape: Shape, parts: list[Shape]) -> str | None:
        """What is wrong with parts of these shapes."""
        if self.lora:
            first, second = parts
            fits = len(shape) > 1 and first[:-1] == shape[:-1] and second == (first[-1], shape[-1]) and first[-1] > 0
        elif self.weight_norm:
            fits = -len(shape) <= self.axis < len(shape) and prod(parts[0]) in (1, shape[self.axis])
        elif self.spectral_norm:
            fits = len(shape) > 1 and prod(parts[0]) == (shape[-1] if self.vector == "outputs" else prod(shape[:-1]))
        else:
            fits = True
        return None if fits else f"{self.kind} with {' and '.join(map(str, parts))} does not fit the shape {shape}"

    def factor(self, weight: Array, part: Array) -> Array:
        """What a norm multiplies the weight by, with an axis for each of the weight's."""
        if self.weight_norm:
            kept = () if part.size == 1 else (self.axis % weight.ndim,)
            squares = np.square(weight).sum(tuple(set(range(weight.ndim)) - set(kept)), keepdims=True)
            return np.asarray(part.reshape(squares.shape) / np.sqrt(np.maximum(squares, _TINY)))
        matrix = weight.reshape(-1, weight.shape[-1])
        matrix = matrix.T if self.vector == "outputs" else matrix
        left, right = power_iteration(matrix, part.ravel(), self.iterations)
        return np.full((1,) * weight.ndim, 1 / (left @ matrix @ right))


def power_iteration(matrix: Array, left: Array, iterations: int) -> tuple[Array, Array]:
    """Estimates of the first pair of singular vectors."""
    for _ in range(iterations):
        right = _normalised(left @ matrix)
        left = _normalised(matrix @ right)
    return left, right


def _normalised(vector: Array) -> Array:
    return np.asarray(vector / np.sqrt(np.maximum(vector @ vector, _TINY)))


class ComputedStorage:
    def __init__(self, stored: Tensor, how: Computation, parts: list[Tensor]) -> None:
        self.stored, self.how, self.parts = stored, how, parts

    @property
    def lora_scale(self) -> float:
        assert self.how.alpha is not None
        return self.how.alpha / self.parts[1].shape[0]

    def read(self, box: Box, out: Array) -> None:
        values = self.stored.read(box).astype(np.float64)
        with np.errstate(all="ignore"):
            if self.how.lora:
                first, second = self._small
                values += self.lora_scale * (first[boxes.index(box[:-1])] @ second[:, slice(*box[-1])])
            elif self.parts:
                values *= np.broadcast_to(self._small[0], self.stored.shape)[boxes.index(box)]
            out[...] = values * self.how.scale + self.how.add
        if not np.isfinite(out).all() and np.isfinite(self.stored.read(box)).all():
            raise SourceError(f"with {self.how.kind} folded in, its values are not finite in {self.stored.dtype}.")

    def verify(self) -> None:
        self.stored.verify()  # the parts are always read whole

    @cached_property
    def _small(self) -> list[Array]:
        parts = [part.read().astype(np.float64) for part in self.parts]
        return parts if self.how.lora else [self.how.factor(self.stored.read().astype(np.float64), parts[0])]


def computed_storage(tensor: Tensor) -> ComputedStorage | None:
    return tensor.storage if isinstance(tensor.storage, ComputedStorage) else None


def computed_tensor(stored: Tensor, how: Computation, parts: list[Tensor]) -> Tensor:
    fault = how.misfit(stored.shape, [part.shape for part in parts])
    if quantised := next((tensor for tensor in (stored, *parts) if tensor.dtype.kind != "float"), None):
        fault = f"{how.kind} needs floats, and {quantised.path} is {quantised.dtype}"
    if computed_storage(stored):
        fault = "it is computed in two ways"
    if fault:
        raise MappingError(f"Cannot compute {how.weight}: {fault}.")
    return replace(stored, storage=ComputedStorage(stored, how, parts))


def with_computed(checkpoint: Checkpoint, computations: Iterable[Computation]) -> Checkpoint:
    """The checkpoint with the weights that its layers use. What is folded into them has the role `other`."""
    tensors, computations = dict(checkpoint.tensors), tuple(computations)
    if not computations:
        return checkpoint
    for how in computations:
        found = {path: checkpoint.find(path) for path in (how.weight, *how.parts)}
        if absent := [path for path, tensor in found.items() if tensor is None]:
            raise MappingError(f"`computed` names {some(absent)}, which {checkpoint.location} does not hold.")
        weight, *parts = (tensor for path in (how.weight, *how.parts) if (tensor := found[path]))
        tensors[weight.path] = computed_tensor(tensors[weight.path], how, parts)
        tensors |= {part.path: replace(part, role="other") for part in parts}
    view = checkpoint.with_tensors(tensors.values())
    view.uncomputed, view.computations = checkpoint, computations
    return view


def computed_notes(tensors: Iterable[Tensor]) -> list[str]:
    kinds: dict[str, list[str]] = {}
    for storage in filter(None, map(computed_storage, tensors)):
        how = storage.how
        kind = f"LoRA of rank {storage.parts[1].shape[0]} and alpha {how.alpha:g}" if how.lora else how.kind
        kinds.setdefault(kind, []).append(how.weight)
    return [
        f"{'Merged' if kind.startswith('LoRA') else 'Folded'} {kind} into {count(len(paths), 'weight')}: {some(paths)}."
        for kind, paths in kinds.items()
    ]
