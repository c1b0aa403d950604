"""One call of the torch model, through an interface."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tf2torch.common.errors import Tf2TorchError
from tf2torch.frontends.torch.recorder import Recorder
from tf2torch.plan.interface import Interface, Link
from tf2torch.replay.flow import Flow
from tf2torch.replay.links import converted
from tf2torch.replay.texts import TEXT, as_texts

INPUT = "the input"  # the label of the model's inputs in a recording


@dataclass(frozen=True)
class Feed:
    """The interface has all of its inputs settled. Its outputs may still be open."""

    interface: Interface
    values: Mapping[str, Tensor]  # as torch takes them, by their places among the arguments
    ignored: frozenset[str] = frozenset()  # the paths of the weights that the mapping leaves behind
    notes: tuple[str, ...] = ()
    condition: str = ""

    @property
    def args(self) -> list[Tensor]:
        """The values that go by position alone."""
        return [value for place, value in self.values.items() if place.rpartition(".")[2].isdigit()]

    def call(self, model: nn.Module, recorder: Recorder | None = None) -> Any:
        texts = {str(link.to) for link in self.interface.inputs.values() if link.dtype == TEXT}
        values = {place: as_texts(value) if place in texts else value.clone() for place, value in self.values.items()}
        if recorder:
            for value in values.values():
                if isinstance(value, Tensor):
                    recorder.add_input(value, INPUT)
                else:
                    recorder.add_text(INPUT)
        args, kwargs = as_arguments(values)
        with recorder or nullcontext():
            return model(*args, **kwargs)

    def with_inputs(self, recorded: Mapping[str, Tensor], model: nn.Module) -> Feed:
        """The same call on other values, which go by TensorFlow's names and have its layout."""
        links = self.interface.inputs
        values = {str(links[name].to): torch_input(value, links[name], model) for name, value in recorded.items()}
        return replace(self, values=values)

    def for_flow(self, flow: Flow, model: nn.Module) -> Feed:
        names, links = flow.trace.graph.inputs, self.interface.inputs.items()
        recorded = {name: flow.value(link.tensor or names[name]) for name, link in links if not link.absent}
        return self.with_inputs(recorded, model)


def torch_input(recorded: Tensor, link: Link, model: nn.Module) -> Tensor:
    value = converted(recorded, link).contiguous()
    if link.dtype:
        return value if link.dtype == TEXT else value.to(getattr(torch, link.dtype))
    return value.to(float_dtype(model, value.dtype)) if value.is_floating_point() else value


def float_dtype(model: nn.Module, default: torch.dtype) -> torch.dtype:
    return next((parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()), default)


def as_arguments(values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A place is a position or a keyword. After a dot comes the key or the index of an item in that argument."""
    arguments: dict[str, Any] = {}
    containers: dict[str, dict[str, Any]] = {}
    for place, value in values.items():
        argument, dot, item = place.partition(".")
        if dot:
            containers.setdefault(argument, {})[item] = value
        else:
            arguments[argument] = value
    for argument, items in containers.items():
        if argument in arguments:
            raise Tf2TorchError(f"The interface gives the argument `{argument}` both a tensor and items. Choose one.")
        arguments[argument] = _by_position(items) if all(map(str.isdecimal, items)) else items
    return _by_position(arguments), {name: value for name, value in arguments.items() if not name.isdecimal()}


def _by_position(values: Mapping[str, Any]) -> list[Any]:
    positions = sorted(filter(str.isdecimal, values), key=int)
    if list(map(int, positions)) != list(range(len(positions))):
        raise Tf2TorchError(f"The interface fills the positions {', '.join(positions)}. Count from 0, with no gap.")
    return [values[position] for position in positions]
