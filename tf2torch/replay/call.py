"""One call of a unit: run it again on other inputs or with other settings, and compare with TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tf2torch.replay.measure import (
    MARGIN,
    UNRELATED,
    axis_orders,
    perturb,
    relative_error,
    tensors_in,
    usual_arrangement,
)
from tf2torch.replay.subject import Subject
from tf2torch.replay.units import CONVOLUTIONS, MappedModule, Use, results_of

_INPUTS_TRIED = 12
_CROP = 4  # positions beyond the kernel's reach that are enough to measure rounding
_FEW = 256  # with fewer values than this, one measurement of the floor can be low by luck


@dataclass
class Match:
    error: float = math.inf
    expected: Tensor | None = None  # in torch's arrangement
    actual: Tensor | None = None
    is_main: bool = True  # False for a recurrent layer's final state
    is_turned: bool = False  # its axes are not in the order that this kind of layer usually has


class Call:
    _last_steps: Any = -1  # the index of each sequence's end, with time first

    def __init__(
        self, subject: Subject, unit: MappedModule, args: tuple[Any, ...], kwargs: dict[str, Any], claimed: set[Use]
    ) -> None:
        """`claimed` holds the uses that earlier calls of this run were matched with."""
        self.subject, self.unit, self.flow, self._claimed = subject, unit, subject.flow, claimed
        self._args, self._kwargs = args, kwargs
        self.input: Tensor = next(tensor for _, tensor in tensors_in([args, kwargs]))
        self.uses = sorted(unit.uses, key=claimed.__contains__)  # the unclaimed ones first
        if unit.folded and unit.folded.spans[0].inputs and unit.uses[0].spans[0].inputs:
            step = math.prod(self.flow.shapes[unit.uses[0].spans[0].inputs[0]])
            if self.input.numel() > step * math.sqrt(len(unit.uses)):  # nearer to all the steps than to one
                self.uses.insert(0, unit.folded)
        self._may_turn = unit.name not in subject.unturned
        self.raised: Exception | None = None
        self.output = self.run(self.input)

    def claim(self, use: Use) -> None:
        self._claimed.add(use)

    def possible_inputs(self, use: Use) -> list[Tensor]:
        return list(islice(self.unit.possible_inputs(use, self.flow, self.input, self._may_turn), _INPUTS_TRIED))

    def run(self, value: Tensor, module: Callable[..., Any] | None = None) -> Any:
        """The output with `value` in place of the input, or None if that cannot be run."""

        def swap(argument: Any) -> Any:
            if argument is self.input:
                return value.clone() if self.unit.may_have_effects else value
            if isinstance(argument, tuple) and not hasattr(argument, "_fields"):
                return tuple(map(swap, argument))
            is_float = isinstance(argument, Tensor) and argument.is_floating_point() and value.is_floating_point()
            return argument.to(value.dtype) if is_float else argument

        runner = module or self.unit.variant()
        try:
            forward = runner.forward if isinstance(runner, nn.Module) else runner
            kwargs = {name: swap(given) for name, given in self._kwargs.items()}
            return self._apply(forward, *map(swap, self._args), **kwargs)
        except Exception as error:  # a wrong guess, or the user's layer on a wrong input
            self.raised = self.raised or error
            return None

    def _apply(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def results(self, output: Any) -> list[Tensor]:
        return [] if output is None else results_of(self.unit.module, output)

    def returned(self, output: Any) -> Any:
        """An output of `run`, in the form that the model expects from its layer."""
        return output

    @cached_property
    def epsilon(self) -> float:
        """The size of one rounding, or of TensorFlow's error in a long sum in or just before this layer."""
        span = self.uses[0].spans[0]
        return max(self.subject.epsilon, self.flow.summing_error([*span.ops, *self.flow.ops_before(span.inputs[:2])]))

    @cached_property
    def floor(self) -> float:
        """What rounding does to this layer: itself against float64, on an input that is rounded differently."""
        if self.subject.fixed_floor is not None:
            return self.subject.fixed_floor
        value, module, epsilon = self.input, self.unit.module, self.epsilon
        if isinstance(module, CONVOLUTIONS):
            reach = [(k - 1) * d + _CROP for k, d in zip(module.kernel_size, module.dilation, strict=True)]
            value = value[(*[slice(None)] * (value.ndim - len(reach)), *map(slice, reach))]
        elif self.unit.is_stock and getattr(module, "running_mean", None) is not None:
            value = value[(slice(None), slice(None), *[slice(4 * _CROP)] * (value.ndim - 2))]
        elif isinstance(module, nn.Linear) and value.ndim > 2:
            value = value.flatten(0, -2)[: _CROP**3]
        narrow = self.output if value is self.input else self.run(value)
        if narrow is None or not value.is_floating_point():
            return epsilon
        wide = self.unit.variant(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
        errors, results = [epsilon], self.results(narrow)
        for seed in range(1 if results and min(result.numel() for result in results) >= _FEW else 4):
            if (exact := self.run(perturb(value.double(), epsilon, seed), wide)) is not None:
                errors += map(relative_error, results, self.results(exact))
        # A layer that is random, or that gives NaN, has no floor to hide behind.
        return max(error for error in errors if error <= 1000 * epsilon)

    @property
    def tolerance(self) -> float:
        return MARGIN * self.floor

    def match(self, output: Any, use: Use) -> Match:
        """The first of TensorFlow's values that the output equals; failing that, the one that it should equal."""
        results = self.results(output)
        options: list[Match] = []
        for option in self._options(results, use):
            if option.error <= self.tolerance:
                return option
            if not options or option.error < options[-1].error:
                options[1:] = [option]
        if options:
            first, best = options[0], options[-1]
            # A stock layer ends where its weights do, so a value further on is no better guess for being closer.
            further_on = self.unit.is_stock and best.error > first.error / 4
            return best if best.error < UNRELATED and not further_on else first
        rank = results[0].ndim if results else self.input.ndim
        value = next((v for v in self.unit.expected_values(use, self.flow) if v.ndim == rank), None)
        expected = None if value is None else usual_arrangement(value, self.unit.channels_first)
        return Match(math.inf, expected, results[0] if results else None)

    def _options(self, results: list[Tensor], use: Use) -> Iterator[Match]:
        for value in self.unit.expected_values(use, self.flow):
            if not (value.is_floating_point() or value.is_complex()):
                continue
            for result in results:
                for order, is_turned in axis_orders(value.shape, result.shape, self.unit.channels_first):
                    if is_turned and not self._may_turn:
                        continue
                    expected = self._visible(value.permute(order).reshape(result.shape)).contiguous()
                    if limits := use.limits:
                        expected = _before_clipping(expected, result, *limits)
                    yield Match(relative_error(result, expected), expected, result, result is results[0], is_turned)

    def _visible(self, value: Tensor) -> Tensor:
        """The part of TensorFlow's value that this call can know."""
        return value

    def with_result(self, output: Any, match: Match) -> Any:
        """The output with TensorFlow's value in it, so that what follows starts clean."""
        if match.expected is None:
            return output
        value = match.expected.to(self.input.dtype if match.actual is None else match.actual.dtype, copy=True)
        if match.actual is not None and match.actual.shape == value.shape:
            value = torch.empty_like(match.actual).copy_(value)  # the model may count on its strides
        if isinstance(self.unit.module, nn.RNNBase) and output is not None:
            return self._recurrent_output(self.unit.module, output, value, match.is_main)
        if len(results := self.results(output)) == 2:
            sequence, last = results
            if match.actual is None or match.actual.shape != value.shape or sequence[:, -1].shape != last.shape:
                return output
            new = value if match.is_main else torch.cat([sequence[:, :-1], value[:, None]], dim=1)
            return tree_map_only(Tensor, lambda t: new if t is sequence else new[:, -1] if t is last else t, output)
        if isinstance(output, tuple | list) and output and output[0] is match.actual and not hasattr(output, "_fields"):
            return type(output)([value, *output[1:]])
        return value if output is None or isinstance(output, Tensor) else output

    def _recurrent_output(self, module: nn.RNNBase, output: Any, value: Tensor, is_sequence: bool) -> Any:
        """The sequence's ends and the final states are the same numbers, and the model may read either."""
        sequence, state = output
        if value.shape != self.results(output)[0 if is_sequence else 1].shape:
            return output
        sequence = value if is_sequence else sequence.clone()
        hidden = (state[0] if isinstance(state, tuple) else state).clone()
        directions = 1 + module.bidirectional
        time_axis = int(module.batch_first and sequence.ndim == 3)
        if sequence.ndim == 3 and sequence.shape[1 - time_axis] != hidden.shape[1]:  # a repair changed batch_first
            time_axis = 1 - time_axis
        steps = sequence.movedim(time_axis, 0).chunk(directions, dim=-1)
        own = output[0].movedim(time_axis, 0).chunk(directions, dim=-1)
        for direction, half in enumerate(steps):
            end = 0 if direction else self._last_steps
            if not is_sequence:
                half[end] = value.chunk(directions, dim=-1)[direction]
            last = hidden[direction - directions]
            is_masked = is_sequence & ~own[direction][end].any(-1, keepdim=True)  # a zeroed step keeps its state
            last.copy_(torch.where(is_masked, last, half[end]))
        return sequence, (hidden, *state[1:]) if isinstance(state, tuple) else hidden


def _before_clipping(clipped: Tensor, actual: Tensor, low: float, high: float) -> Tensor:
    """TensorFlow's value before a fused activation. Any number beyond a limit may have been clipped to it."""
    is_beyond = ((clipped == low) & (actual < low)) | ((clipped == high) & (actual > high))
    return torch.where(is_beyond, actual.to(clipped.dtype), clipped)
