"""Fill torch's weight norm, spectral norm and PEFT layers from a rule that writes the plain weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.computed import ComputedStorage, computed_storage, power_iteration
from tf2torch.common.dtypes import Array
from tf2torch.common.text import some
from tf2torch.mapping.model_check import Parameter, PartOf
from tf2torch.mapping.problems import Problem
from tf2torch.plan import Plan, build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Derived, Expr, Held
from tf2torch.plan.lora import factors_of
from tf2torch.plan.origins import with_sources

_ITERATIONS = 30


def fill_parametrisations(plan: Plan, model: Mapping[str, Parameter]) -> tuple[list[Problem], list[str]]:
    """Returns problems, and the keys that they leave unwritten."""
    problems, unwritten, plain = {}, [], dict(plan.targets)
    kinds: dict[str, dict[str, None]] = {}
    for key, parameter in model.items():
        part = parameter.part_of
        if part is None or key in plain or (target := plain.get(part.key)) is None:
            continue
        plan.targets.pop(part.key, None)
        try:
            if target.value.shape != part.shape:
                raise ShapeError(f"it has shape {target.value.shape}, but the model expects {part.shape}")
            value = _FILLERS[part.kind](target.value, part, parameter)
        except ShapeError as error:
            fault = f"{target.origin} cannot fill the {part.kind} of {part.key}: {error}."
            problems[part.key] = Problem(target.where, (fault,), "shape", part.key)
            unwritten.append(key)
            continue
        plan.targets[key] = replace(target, key=key, value=value, steps=(*target.steps, part.kind), plain=target.value)
        kinds.setdefault(part.kind, {})[part.key.rpartition(".")[0] or "the model"] = None
    if rescaled := [
        part.key
        for key, parameter in model.items()
        if (part := parameter.part_of) and part.role == "u" and key in plan.targets and part.key in plain
        if not _spectral_norms(plain[part.key].value)
    ]:
        plan.notes.append(
            f"TensorFlow does not divide {some(rescaled)} by its spectral norm at run time. Eval mode gives its "
            "outputs, but training would rescale the weight, unless its norm is 1 already."
        )
    plan.notes += [f"Filled the torch model's own {kind} in {some(names)}." for kind, names in kinds.items()]
    return list(problems.values()), unwritten


def _before_norm(value: Expr) -> Expr:
    """Training goes on as it did only from the weight as it was stored."""

    def stored(tensor: Tensor) -> Tensor:
        storage = computed_storage(tensor)
        return storage.stored if storage and (storage.how.weight_norm or storage.how.spectral_norm) else tensor

    return with_sources(value, stored)


def _slices(values: Array, axis: int | None) -> Array:
    return values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _direction(weight: Array, stored: Array, axis: int | None) -> Array:
    """The stored weight, if each of its slices is a multiple of the weight's. Otherwise the weight itself."""
    ours, theirs = _slices(weight, axis), _slices(stored, axis)
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    is_parallel = np.allclose(abs((ours * theirs).sum(1)), lengths, rtol=1e-11, atol=0)
    return stored if is_parallel and theirs.any(axis=1).all() else weight


def _weight_norm(value: Expr, part: PartOf, parameter: Parameter) -> Expr:
    def fill(weight: Array, stored: Array) -> Array:
        direction = _direction(weight, stored, part.axis)
        slices = _slices(direction, part.axis)
        is_empty = ~slices.any(axis=1)  # torch would divide by zero. With a gain of 0, any direction does
        if part.role == "g":
            return np.asarray(
                (_slices(weight, part.axis) * slices).sum(1) / (np.linalg.norm(slices, axis=1) + is_empty)
            )
        return direction + is_empty.reshape([-1 if axis == part.axis else 1 for axis in range(weight.ndim)])

    return Derived(parameter.shape, value.dtype, (value, _before_norm(value)), fill)


def _spectral_norms(value: Expr) -> list[ComputedStorage]:
    return [storage for storage in map(computed_storage, value.sources()) if storage and storage.how.spectral_norm]


def _spectral_norm(value: Expr, part: PartOf, parameter: Parameter) -> Expr:
    """In eval mode torch divides by `u @ W @ v`, so the length of v makes that TensorFlow's divisor."""
    storages = _spectral_norms(value)
    width = value.shape[part.axis or 0]
    start = [build.source(s.parts[0]) for s in storages[:1] if s.how.vector == "outputs" and s.parts[0].size == width]

    def fill(weight: Array, stored: Array, *vector: Array) -> Array:
        original = _direction(weight, stored, None)
        if part.role == "original":
            return original
        matrix = _slices(original, part.axis)
        if vector:
            left, right = power_iteration(matrix, vector[0].ravel(), storages[0].how.iterations)
        else:
            left, right = power_iteration(matrix, np.random.default_rng(0).normal(size=width), _ITERATIONS)
        divisor = (original * original).sum() / (original * weight).sum()
        return left if part.role == "u" else np.asarray(right * divisor / (left @ matrix @ right))

    return Derived(parameter.shape, value.dtype, (value, _before_norm(value), *start), fill)


def _lora(value: Expr, part: PartOf, parameter: Parameter) -> Expr:
    factors = factors_of(value)
    if part.role == "base":
        return factors.base if factors else value
    if factors is None:
        # A new adapter: with B at zero it changes nothing, and with its own A it can learn.
        if part.role == "columns" and parameter.read:
            return Held(parameter.shape, parameter.dtype, part.key, parameter.read())
        return build.full(parameter.shape, 0, value.dtype)
    if factors.rank != part.rank:
        raise ShapeError(f"in torch's layout the factors have rank {factors.rank}, so build it with r={factors.rank}")
    factor = factors.columns if part.role == "columns" else factors.rows
    if part.role == "rows" and factors.scale != part.scale:
        factor = build.combine(np.multiply, factor, factors.scale / part.scale)
    return build.reshape(build.permute(factor, (1, 0)) if part.is_turned else factor, parameter.shape)


_FILLERS = {"weight norm": _weight_norm, "spectral norm": _spectral_norm, "LoRA": _lora}
