"""Causes inside one layer: its settings, and the arrangement of its weights."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from itertools import combinations, permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tf2torch.graph.dataflow import DataOp
from tf2torch.recipes.convolutions import CONV
from tf2torch.recipes.registry import recipe_of_module
from tf2torch.replay.units import CONVOLUTIONS, TRANSPOSED, MappedModule
from tf2torch.verification.causes import Guess, Original, epsilons_to_try
from tf2torch.verification.causes.attention import multi_head_mask_guesses
from tf2torch.verification.causes.norms import formula_guesses
from tf2torch.verification.causes.padding import convolution_guesses, transposed_guesses
from tf2torch.verification.causes.recurrent import recurrent_guesses


def layer_guesses(unit: MappedModule, original: Original, given: Tensor, expected: Tensor | None) -> Iterator[Guess]:
    """`original` has TensorFlow's ops for this layer, then those that lead up to it."""
    module, ops = unit.module, original.ops
    if module.training and getattr(module, "running_mean", None) is not None:
        fix = "it is in training mode, so it uses the batch's statistics. Call model.eval()"
        yield Guess("training_mode", fix, unit.variant(training=False))
    yield from _epsilons(unit, ops)
    yield from formula_guesses(module, ops, given.ndim)
    if isinstance(module, CONVOLUTIONS) and expected is not None:
        yield from convolution_guesses(unit, ops, given, expected)
    elif isinstance(module, TRANSPOSED) and expected is not None:
        yield from transposed_guesses(unit, expected)
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        yield from recurrent_guesses(unit, original, given)
    elif isinstance(module, nn.MultiheadAttention):
        yield from multi_head_mask_guesses(unit.variant(), original)
        yield from _attention(unit, module)
    elif isinstance(module, nn.GroupNorm):
        for groups in _divisors(module.num_channels):
            fix = f"it has {module.num_groups} groups, TensorFlow's has {groups}. Set num_groups={groups}"
            yield Guess("groups", fix, unit.variant(num_groups=groups))
    if hasattr(module, "batch_first"):
        fix = f"it takes the batch for the time axis. Set batch_first={not module.batch_first}"
        yield Guess("layout", fix, unit.variant(batch_first=not module.batch_first))
    yield from _weight_layouts(unit)


def _epsilons(unit: MappedModule, ops: list[DataOp]) -> Iterator[Guess]:
    settings = {name: getattr(unit.module, name, "") for name in ("eps", "epsilon", "variance_epsilon")}
    # None, as in nn.RMSNorm, stands for the epsilon of the dtype.
    names = {name: "unset" if e is None else f"{e:g}" for name, e in settings.items() if isinstance(e, float | None)}
    is_own_norm = not type(unit.module).__module__.startswith("torch.") and not unit.channels_first
    for value in epsilons_to_try(ops):
        short = re.sub(r"\.?0*e-0?", "e-", f"{value:.5e}")
        for name in names:
            fix = f"epsilon is {names[name]}, TensorFlow's is {value:g}. Set {name}={short}"
            yield Guess("epsilon", fix, unit.variant(**{name: value}))
        if is_own_norm and not names:
            fix = f"the epsilon in its code is not TensorFlow's, {value:g}. Write {short}"
            yield Guess("epsilon", fix, partial(_with_epsilon, unit.variant(), value))


class _OtherEpsilon(TorchFunctionMode):
    """Replaces every tiny number that a module's code passes to torch."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(float, lambda n: self._value if 0 < n <= 1e-3 else n, (args, kwargs or {}))
        return function(*args, **kwargs)


def _with_epsilon(module: nn.Module, value: float, *args: Any, **kwargs: Any) -> Any:
    with _OtherEpsilon(value):
        return module.forward(*args, **kwargs)


def _attention(unit: MappedModule, module: nn.MultiheadAttention) -> Iterator[Guess]:
    for heads in _divisors(module.embed_dim):
        fix = f"it has {module.num_heads} heads, TensorFlow's has {heads}. Set num_heads={heads}"
        yield Guess("heads", fix, unit.variant(num_heads=heads, head_dim=module.embed_dim // heads))
    packed = {name: t for name in ("in_proj_weight", "in_proj_bias") if (t := getattr(module, name)) is not None}
    if "in_proj_weight" not in packed:
        return
    for order in list(permutations(range(3)))[1:]:
        tensors = {name: torch.cat([t.chunk(3)[part] for part in order]) for name, t in packed.items()}
        fix = "query, key and value are joined in another order. Join them as q, k, v, or use `layer: attention`"
        yield Guess("swapped_weights", fix, unit.variant(**tensors))


def _weight_layouts(unit: MappedModule) -> Iterator[Guess]:
    tensors = {
        name: t for name, t in unit.module.state_dict().items() if name in unit.targets and t.is_floating_point()
    }
    for name, weight in tensors.items():
        own = recipe_of_module(unit.module)
        recipe = own.name if own else "dense" if weight.ndim == 2 else "conv"
        for what, changed in _rearranged(weight):
            fix = f"its {name} {what}. Correct the mapping's ops, or use `layer: {recipe}`"
            yield Guess("layout", fix, unit.variant(**{name: changed}))
    for first, second in combinations(tensors, 2):
        if tensors[first].shape == tensors[second].shape:
            fix = f"its {first} and {second} are swapped. Exchange their sources in the mapping"
            yield Guess("swapped_weights", fix, unit.variant(**{first: tensors[second], second: tensors[first]}))


def _rearranged(weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    if weight.ndim < 2:
        return
    spatial = list(range(2, weight.ndim))
    if weight.ndim == 2 and weight.shape[0] == weight.shape[1]:
        yield "is transposed", weight.T
    order = CONV.order(weight.ndim)  # a dense kernel is a convolution's with no window
    stored = weight.reshape([weight.shape[order.index(axis)] for axis in range(weight.ndim)])
    yield "was reshaped where it needs transposing", stored.permute(order)
    if spatial:
        yield "is mirrored", weight.flip(spatial)
        for order in list(permutations(range(weight.ndim)))[1:]:
            if weight.permute(order).shape == weight.shape:
                yield f"has its axes in the order {order}", weight.permute(order)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
