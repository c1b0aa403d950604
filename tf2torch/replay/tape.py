"""Record the torch operations between layers, so that they can be run again with one of them changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_MAX_BYTES = 512 << 20
_MAX_VALUES = 400
_LOOK_BACK = 40


@dataclass(frozen=True)
class Ref:
    number: int


@dataclass(eq=False)
class Step:
    name: str
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with a Ref for each tensor
    inputs: list[int]
    outputs: list[int]
    in_place: bool


class Tape(TorchFunctionMode):
    """Keeps a copy of each recent value, since the model may change the original in place."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, Tensor] = {}
        self.labels: dict[int, str] = {}
        self._numbers: Any = WeakIdKeyDictionary()
        self._producers: dict[int, Step] = {}
        self._count = self._bytes = 0
        self._paused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if self._paused or name in ("size", "dim", "__len__"):
            return function(*args, **kwargs)
        arguments = tree_map_only(Tensor, lambda tensor: Ref(self.number_of(tensor)), (args, kwargs))
        result = function(*args, **kwargs)
        made = (
            [args[0]] if name == "__setitem__" else [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        )
        in_place = name == "__setitem__" or name.startswith("__i") or kwargs.get("inplace", False)
        in_place = bool(in_place or (name.endswith("_") and not name.endswith("__")))
        inputs = [leaf.number for leaf in tree_leaves(arguments) if isinstance(leaf, Ref)]
        step = Step(name.strip("_"), function, arguments, inputs, [self.add(tensor) for tensor in made], in_place)
        self._producers |= dict.fromkeys(step.outputs, step)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    def add(self, tensor: Tensor, label: str = "") -> int:
        self._count += 1
        self._numbers[tensor], self.values[self._count] = self._count, tensor.detach().clone()
        self._bytes += tensor.nbytes
        if label:
            self.labels[self._count] = label
        while len(self.values) > _MAX_VALUES or (self._bytes > _MAX_BYTES and len(self.values) > 8):
            oldest = next(iter(self.values))
            self._bytes -= self.values.pop(oldest).nbytes
            self._producers.pop(oldest, None)
        return self._count

    def number_of(self, tensor: Tensor) -> int:
        number: int = self._numbers.get(tensor, 0)
        return number if number in self.values else self.add(tensor)

    def history(self, goal: int) -> list[Step]:
        """The steps that led to a value, latest first."""
        steps: dict[Step, None] = {}
        pending = {goal}
        while pending and len(steps) < _LOOK_BACK:
            pending.remove(latest := max(pending))
            step = self._producers.get(latest)
            if step and step not in steps and all(number in self.values for number in step.inputs):
                steps[step] = None
                pending.update(step.inputs)
        return list(steps)

    def arguments_of(self, step: Step, changed: Mapping[int, Tensor] | None = None) -> tuple[list[Any], dict[str, Any]]:
        values = changed or {}
        args, kwargs = tree_map_only(Ref, lambda ref: values.get(ref.number, self.values[ref.number]), step.arguments)
        return [args[0].clone() if step.in_place else args[0], *args[1:]] if args else [], dict(kwargs)

    def run(self, step: Step, changed: Mapping[int, Tensor] | None = None, **options: Any) -> list[Tensor]:
        args, kwargs = self.arguments_of(step, changed)
        result = step.function(*args, **{**kwargs, **options})
        return [args[0]] if result is None else [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]

    def replay(self, goal: int, history: list[Step], patch: Mapping[int, Tensor]) -> Tensor:
        """What the goal would be if these values were other ones."""
        changed = dict(patch)
        for step in reversed(history):
            if not changed.keys().isdisjoint(step.inputs) and patch.keys().isdisjoint(step.outputs):
                changed.update(zip(step.outputs, self.run(step, changed), strict=False))
        return changed.get(goal, self.values[goal])

    def is_random(self, step: Step) -> bool:
        with torch.random.fork_rng(devices=[]):
            return "dropout" in step.name and not torch.equal(self.run(step)[0], self.values[step.inputs[0]])

    def without(self, goal: int, history: list[Step], skipped: list[Step]) -> dict[int, Tensor]:
        """The goal if these steps passed their input on."""
        changed: dict[int, Tensor] = {}
        for step in reversed(history):
            passed = [changed.get(step.inputs[0], self.values[step.inputs[0]])] if step in skipped else None
            changed.update(zip(step.outputs, passed or self.run(step, changed), strict=False))
        return {goal: changed[goal]}

    def describe(self, number: int) -> str:
        if number in self.labels:
            return self.labels[number]
        history = self.history(number)
        start = next((self.labels[n] for step in history for n in step.inputs if n in self.labels), "an earlier value")
        return f"the `{history[0].name}` of {start}" if history else start
