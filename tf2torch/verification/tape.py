"""The recent values of a recorded torch run, so that its ops can be run again with one value changed."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from tf2torch.frontends.torch.recorder import Recorder, TorchOp
from tf2torch.graph import Operand

_MAX_BYTES = 512 << 20
_MAX_VALUES = 400
_LOOK_BACK = 40


def _filled(arguments: Any, operands: list[Tensor]) -> Any:
    """A diagnosis repeats ops many thousand times, and `tree_map` would take most of that time."""
    kind = type(arguments)
    if kind is Operand:
        return operands[arguments.position]
    if kind in (tuple, list):
        return kind([_filled(argument, operands) for argument in arguments])
    if kind is dict:
        return {name: _filled(argument, operands) for name, argument in arguments.items()}
    if arguments is None or kind in (int, float, bool, str, slice):
        return arguments
    return tree_map_only(Operand, lambda operand: operands[operand.position], arguments)


class Tape:
    """Keeps a copy of each recent value, since the model may change the original in place."""

    def __init__(self, model: nn.Module) -> None:
        self.recorder = Recorder(model, self._keep)
        self.values: dict[str, Tensor] = {}
        self.order: dict[str, int] = {}  # in which the values were first seen
        self._bytes = 0
        self._patches: list[Tensor] = []

    def _keep(self, name: str, tensor: Tensor) -> None:
        if name in self.values:
            return
        self.order.setdefault(name, len(self.order))
        self.values[name] = tensor.detach().clone()
        self._bytes += tensor.nbytes
        while len(self.values) > _MAX_VALUES or (self._bytes > _MAX_BYTES and len(self.values) > 8):
            self._bytes -= self.values.pop(next(iter(self.values))).nbytes

    def label(self, value: str) -> str:
        """What the replay called a value that it fed or patched in. Other values have no label."""
        node = self.recorder.graph.producer(value)
        return node.origin if node.name in self.recorder.graph.inputs else ""

    def history(self, goal: str) -> list[TorchOp]:
        """The ops that led to a value, latest first."""
        steps: dict[TorchOp, None] = {}
        pending = {goal}
        while pending and len(steps) < _LOOK_BACK:
            pending.remove(latest := max(pending, key=self.order.__getitem__))
            step = self.recorder.graph.producer(latest)
            if isinstance(step, TorchOp) and step not in steps and all(name in self.values for name in step.inputs):
                steps[step] = None
                pending.update(step.inputs)
        return list(steps)

    def count_weights(self, history: list[TorchOp]) -> int:
        graph = self.recorder.graph
        return len({name for step in history for name in step.inputs if graph.producer(name).weight})

    def arguments_of(
        self, step: TorchOp, changed: Mapping[str, Tensor] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        operands = [(changed or {}).get(name, self.values[name]) for name in step.inputs]
        args, kwargs = _filled(step.arguments, operands)
        return [args[0].clone(), *args[1:]] if step.in_place else list(args), dict(kwargs)

    def run(self, step: TorchOp, changed: Mapping[str, Tensor] | None = None, **options: Any) -> list[Tensor]:
        args, kwargs = self.arguments_of(step, changed)
        result = step.function(*args, **{**kwargs, **options})
        if isinstance(result, Tensor):
            return [result]
        return [args[0]] if result is None else [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]

    def rerun(self, goal: str, history: list[TorchOp], patch: Mapping[str, Tensor]) -> Tensor:
        """What the goal would be if the values in `patch` replaced the recorded ones."""
        return self._changes(history, patch).get(goal, self.values[goal])

    def patched(self, history: list[TorchOp], patch: Mapping[str, Tensor]) -> Tape:
        """The tape as it would be after a fix, for finding a further fault on the same stretch."""
        twin = copy(self)
        twin.values = {**self.values, **self._changes(history, patch)}
        twin._patches = [*self._patches, *patch.values()]
        return twin

    def was_patched(self, value: Tensor) -> bool:
        return any(value is patch for patch in self._patches)

    def _changes(self, history: list[TorchOp], patch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        changed = dict(patch)
        for step in reversed(history):
            if not changed.keys().isdisjoint(step.inputs) and patch.keys().isdisjoint(step.outputs):
                changed.update(zip(step.outputs, self.run(step, changed), strict=False))
        return changed

    def is_random(self, step: TorchOp) -> bool:
        with torch.random.fork_rng(devices=[]):
            return "dropout" in step.kind and not torch.equal(self.run(step)[0], self.values[step.inputs[0]])

    def without(self, goal: str, history: list[TorchOp], skipped: list[TorchOp]) -> dict[str, Tensor]:
        """What the goal would be if the skipped ops passed their input on."""
        changed: dict[str, Tensor] = {}
        for step in reversed(history):
            passed = [changed.get(step.inputs[0], self.values[step.inputs[0]])] if step in skipped else None
            changed.update(zip(step.outputs, passed or self.run(step, changed), strict=False))
        return {goal: changed[goal]}

    def describe(self, value: str) -> str:
        if label := self.label(value):
            return label
        history = self.history(value)
        labels = (self.label(name) for step in history for name in step.inputs)
        start = next(filter(None, labels), "an earlier value")
        return f"the `{history[0].kind}` of {start}" if history else start
