"""A unit is a torch module that holds mapped weights. The mapping pairs it with its place in the trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from tf2torch.graph.op_table import CONTRACTS, LOOKS_UP_ROWS, RECURRENT, WHILE, Ops
from tf2torch.plan import Target
from tf2torch.recipes.registry import traits_of
from tf2torch.replay.channels import ChannelGroup, input_channels, output_parts
from tf2torch.replay.flow import Flow, Span
from tf2torch.replay.measure import arrangements, tensors_in, usual_arrangement

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LIMITS = {"Relu": (0, math.inf), "Relu6": (0, 6)}
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Submodules whose tensors only make up the weight of the layer around them.
_WEIGHT_HOLDERS = ("parametrizations", "base_layer", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")
_LOOKS_UP = Ops(LOOKS_UP_ROWS, CONTRACTS)  # a product with one-hot rows is a lookup too


@dataclass(frozen=True, eq=False)
class Use:
    """One of the times that TensorFlow ran a unit: a span for each part."""

    spans: list[Span]

    @property
    def is_loop(self) -> bool:
        """Whether the weights act inside a loop, of which only the ends are recorded."""
        return any(op.kind in WHILE or op.kind in RECURRENT for op in self.spans[0].ops)

    @property
    def limits(self) -> tuple[float, float] | None:
        """The range of an activation that is fused into the layer's last op, so that no value lies between them."""
        fused = self.spans[0].ops[-1].settings.get("fused_ops", ())
        return next((_LIMITS[name] for name in fused if name in _LIMITS), None)


@dataclass(frozen=True, eq=False)
class MappedModule:
    name: str
    module: nn.Module
    targets: dict[str, Target]  # by their names within the module
    has_units_inside: bool = False
    parts: list[ChannelGroup] | None = None
    inputs: list[int] | None = None
    uses: list[Use] = field(default_factory=list)
    folded: Use | None = None  # all of its uses as one, for a model that runs them in one batch

    @property
    def paths(self) -> frozenset[str]:
        return frozenset(tensor.path for t in self.targets.values() for tensor in (t.plain or t.value).sources())

    @property
    def source(self) -> str:
        sources = list(dict.fromkeys(target.source for target in self.targets.values() if target.value.sources()))
        scopes = {source.rpartition("/")[0] for source in sources}
        return (len(sources) > 1 and len(scopes) == 1 and scopes.pop()) or ", ".join(sources)

    @property
    def channels_first(self) -> bool:
        return traits_of(self.module).channels_first or any(t.value.ndim > 2 for t in self.targets.values())

    @property
    def can_run_alone(self) -> bool:
        """Whether TensorFlow has a layer to compare it with."""
        return bool(self.uses) and not self.has_units_inside and not self.is_padded

    @property
    def is_cell(self) -> bool:
        return isinstance(self.module, nn.RNNCellBase)

    @property
    def is_stock(self) -> bool:
        return traits_of(self.module).is_one_op

    def is_one_step(self, given: Tensor, flow: Flow) -> bool:
        """Whether this call is a single step of what TensorFlow runs as a loop, whose steps are not recorded."""
        if not self.is_stock or traits_of(self.module).is_recurrent or not all(use.is_loop for use in self.uses):
            return False
        shapes = (flow.shapes[name] for use in self.uses for name in use.spans[0].inputs[:1])
        return all(given.ndim < len(shape) and given.numel() != math.prod(shape) for shape in shapes)

    @property
    def may_have_effects(self) -> bool:
        """Whether it is the user's own code, which may keep state or write to its input."""
        return not type(self.module).forward.__module__.startswith(("torch.", "tf2torch.nn."))

    @property
    def signature(self) -> object:
        """Equal for units whose weights could be swapped without a shape error."""
        return tuple((name, target.value.shape) for name, target in self.targets.items())

    def expected_values(self, use: Use, flow: Flow) -> Iterator[Tensor]:
        """What TensorFlow may call this unit's output, nearest first, with torch's channels but its own axes."""
        if not self.parts:
            merge = use.spans[0].ops[-1]
            shapes = [flow.shapes.get(name) for name in merge.inputs]
            is_merged = merge.kind != "ConcatV2" and len(shapes) == 2 and shapes[0] and shapes[0] == shapes[1]
            if is_merged and not merge.weights and getattr(self.module, "bidirectional", False):
                # TensorFlow adds or multiplies the two directions, which torch returns side by side.
                yield torch.cat([flow.value(name) for name in merge.inputs], dim=-1)
            yield from map(flow.value, use.spans[0].outputs)
            return
        size = max(max(part.positions) for part in self.parts) + 1
        for names in zip(*(span.outputs for span in use.spans), strict=False):
            pieces = [pick(flow.value(name), part.channels) for name, part in zip(names, self.parts, strict=True)]
            if (
                len({piece.shape[:-1] if piece is not None else None for piece in pieces}) == 1
                and pieces[0] is not None
            ):
                joined = pieces[0].new_zeros((*pieces[0].shape[:-1], size))
                for piece, part in zip(pieces, self.parts, strict=True):
                    assert piece is not None
                    joined[..., part.positions] = piece
                yield joined

    @property
    def is_padded(self) -> bool:
        """Whether the mapping adds output channels that TensorFlow does not have."""
        covered = sum(len(part.positions) for part in self.parts or [])
        return bool(self.parts) and not any(covered in target.value.shape[:2] for target in self.targets.values())

    def possible_inputs(self, use: Use, flow: Flow, actual: Tensor, may_turn: bool = True) -> Iterator[Tensor]:
        """What TensorFlow may have fed it, nearest first, as torch would take it."""
        for name in use.spans[0].inputs:
            value: Tensor | None = flow.value(name)
            if self.inputs and value is not None:
                value = pick(value, self.inputs)
            if value is None or value.is_floating_point() != actual.is_floating_point():
                continue
            arranged = list(islice(arrangements(value, actual.shape, self.channels_first, may_turn), 3))
            if not arranged and use is self.folded and value.ndim == actual.ndim + 1 and self.channels_first:
                value = value.flatten(0, 1)
            if not arranged and value.ndim == actual.ndim:
                arranged = [usual_arrangement(value, self.channels_first)]
            yield from (option.to(actual.dtype) for option in arranged)

    def variant(self, change: Callable[[Tensor], Tensor] | None = None, /, **settings: Any) -> Any:
        """A throw-away copy that shares the weights, with other settings or other tensors."""
        return _variant(self.module, change, settings, self.may_have_effects)


def pick(value: Tensor, channels: list[int]) -> Tensor | None:
    while value.ndim > 2 and value.shape[-1] <= max(channels):
        value = value.flatten(-2)
    return value[..., channels] if value.ndim and value.shape[-1] > max(channels) else None


def _variant(
    module: nn.Module, change: Callable[[Tensor], Tensor] | None, settings: Mapping[str, Any], has_state: bool
) -> Any:
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update({name: value for name, value in vars(module).items() if name != "forward"})
    for store in ("_parameters", "_buffers"):
        state[store] = {n: change(t) if change and t is not None else t for n, t in state[store].items()}
    if has_state:
        state.update({name: copy(value) for name, value in state.items() if type(value) in (list, dict)})
        state.update({name: value.clone() for name, value in state.items() if isinstance(value, Tensor)})
    if has_state or module.training:  # running it would update its statistics
        state["_buffers"] = {name: t if t is None else t.clone() for name, t in state["_buffers"].items()}
    state["_modules"] = children = dict(state["_modules"])
    for name, child in children.items():
        inner = {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{name}.")}
        children[name] = None if child is None else _variant(child, change, inner, has_state)
    for name, value in settings.items():
        if "." not in name:
            next((state[store] for store in ("_parameters", "_buffers") if name in state[store]), state)[name] = value
    if isinstance(twin, nn.RNNBase):
        twin._init_flat_weights()
    return twin


def find_units(model: nn.Module, targets: Mapping[str, Target], flow: Flow) -> list[MappedModule]:
    modules = dict(model.named_modules(remove_duplicate=False))
    units: dict[nn.Module, MappedModule] = {}
    for key, target in targets.items():
        owner = _owner(key, modules)
        unit = units.setdefault(modules[owner], MappedModule(owner, modules[owner], {}))
        if unit.name == owner:  # a shared module has its keys under several names
            unit.targets[key.removeprefix(f"{owner}.") if owner else key] = target
    # A vocabulary or the like is no operand of TensorFlow's ops. The next layer's input shows whether it is right.
    found = [
        unit
        for unit in units.values()
        if any(tensor.role != "preprocessing" for target in unit.targets.values() for tensor in target.value.sources())
    ]
    holders = {unit.module for unit in found}
    outer = {module for module in holders if any(inner in holders for inner in module.modules() if inner is not module)}
    return [locate(replace(unit, has_units_inside=unit.module in outer), flow) for unit in found]


def locate(unit: MappedModule, flow: Flow) -> MappedModule:
    """The unit with its channels and its uses in the trace, as its targets imply them."""
    module, values = unit.module, [t.plain or t.value for t in unit.targets.values() if t.value.sources()]
    parts = inputs = None
    traits = traits_of(module)
    if not traits.is_recurrent and not traits.is_compound:
        values.sort(key=lambda value: -value.ndim)
        parts = output_parts(values, traits.output_axis, isinstance(module, TRANSPOSED))
    if traits.is_one_op and traits.axes and traits.output_axis == 0 and getattr(module, "groups", 1) == 1:
        inputs = input_channels(values[0])
    elif parts and len(parts) == 1 and traits.is_one_op and traits.channels_first and not traits.axes:
        inputs = parts[0].channels
    if parts and not traits.is_one_op and any(Use([span]).is_loop for span in flow.spans(unit.paths)):
        parts = None  # the rows that the mapping reorders are a cell's gates, and not its outputs
    groups = [part.paths for part in parts] if parts else [unit.paths]
    uses = [Use(list(spans)) for spans in zip(*map(flow.spans, groups), strict=False)]
    if isinstance(module, nn.Embedding):  # a table that TensorFlow adds whole has no lookup to compare
        uses = [use for use in uses if use.spans[0].ops[0].kind in _LOOKS_UP]
    folded = None
    if len(uses) > 1:
        folded = Use([flow.folded([use.spans[part] for use in uses]) for part in range(len(groups))])
    return replace(unit, parts=parts, inputs=inputs, uses=uses, folded=folded)


def _owner(key: str, modules: Mapping[str, nn.Module]) -> str:
    segments = key.split(".")[:-1]
    for depth in range(len(segments)):
        name = ".".join(segments[:depth])
        if traits_of(modules.get(name)).is_compound or segments[depth] in _WEIGHT_HOLDERS:
            return name
    name = ".".join(segments)
    while name and (name not in modules or isinstance(modules[name], nn.ParameterList | nn.ParameterDict)):
        name = name.rpartition(".")[0]
    return name


def results_of(module: nn.Module, output: Any) -> list[Tensor]:
    """The tensors of an output that TensorFlow's layer may have returned, the main one first."""
    tensors = [tensor for _, tensor in tensors_in(output)]
    if isinstance(module, nn.RNNBase):  # without return_sequences, Keras gives the last layer's final states
        hidden = next(tensors_in(output[1]))[1]
        return [tensors[0], torch.cat(list(hidden[-1 - module.bidirectional :]), dim=-1)]
    if traits_of(module).is_recurrent and len(tensors) > 1 and tensors[0].ndim > tensors[1].ndim:
        return tensors[:2]
    return tensors[:1]
