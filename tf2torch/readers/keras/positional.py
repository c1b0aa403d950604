"""Keras 3's layout, which tf-keras shares: `layers/dense_1/vars/0` becomes `fc/kernel`.

A group is named after the attribute that holds its layer or, in a list, after its class and a counter.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tf2torch.checkpoint import Role, Tensor
from tf2torch.checkpoint.optimizer import StoredOptimizer
from tf2torch.errors import SourceError
from tf2torch.readers.keras.config import LayerConfig, as_dict, parse_config
from tf2torch.readers.keras.hdf5 import Contents
from tf2torch.readers.keras.slot_order import Place, TrainedLayer, possible_orders
from tf2torch.readers.keras.slots import link_numbered_slots, numbered_optimizer
from tf2torch.readers.keras.weight_names import NOT_TRAINED, is_known_class, names_by_shape, weight_names
from tf2torch.readers.layer_names import add_wrapper_aliases
from tf2torch.text import natural_key, printable, some

_VARIABLE = re.compile(r"(.*[/\\])?vars/[^/]+", re.DOTALL)
_COUNTER = re.compile(r"_\d+$")
_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
_METRIC_LISTS = ("metrics", "_metrics", "_compile_metrics")
_OPTIMIZER = re.compile(r".*optimizer.*|(adamw?|sgd|rmsprop|adagrad|adadelta|adamax|nadam|lion|lamb)(_\d+)?", re.I)
_RECURRENT = re.compile(r"simple_rnn|gru|lstm|conv_lstm(?=[123]d)")
_ATTENTION = ("multi_head_attention", "grouped_query_attention", "group_query_attention")
_PROJECTIONS = {"query_dense": "query", "key_dense": "key", "value_dense": "value", "output_dense": "attention_output"}
_BUILD_ORDER = (*_PROJECTIONS, "forward_layer", "backward_layer")
_PLAIN_HOLDERS = (*_ATTENTION, "bidirectional", "time_distributed", "rnn", "stacked_rnn_cells")


@dataclass(eq=False)
class _Group:
    key: str = ""
    name: str = ""  # the layer's own, where it is stored
    is_layer: bool = False  # otherwise a list or a dict of layers
    variables: dict[str, Tensor] = field(default_factory=dict)
    children: dict[str, _Group] = field(default_factory=dict)

    def tensors(self) -> Iterator[Tensor]:
        yield from self.variables.values()
        for child in self.children.values():
            yield from child.tensors()


class _Layer(NamedTuple):
    group: _Group
    route: tuple[str, ...]
    by_attribute: tuple[str, ...]  # the route with attributes in place of the names of the layers that they hold
    kind: str = ""
    config: LayerConfig | None = None
    trainable: bool = True
    place: Place = ()


def is_positional(contents: Contents) -> bool:
    return "vars" in contents.groups or any(map(_VARIABLE.fullmatch, contents.tensors))


def name_tensors(
    label: object, parts: Sequence[Contents], model: dict[str, Any] | None = None, version: str = ""
) -> tuple[list[Tensor], list[str], list[StoredOptimizer]]:
    """The tensors of one file or of all shards, what the user should know about their names, and the optimizers."""
    root = _merge(parts)
    tensors = [tensor for part in parts for tensor in part.tensors.values()]
    if not tensors:
        raise SourceError(f"{label} holds no weights. Build or train the model before saving it.")
    namer, config = _Namer(version.startswith("3") or bool(root.name)), parse_config(model)
    namer.visit(_Layer(root, (), (), config.kind if config else "", config))
    notes = namer.notes() + _keep_paths_apart(tensors)
    optimizers = []
    for name, group in namer.optimizers.items():
        compiled = as_dict(as_dict(model).get("compile_config")).get("optimizer") if name == "optimizer" else None
        inner = group.children.get("inner_optimizer", group)
        stored = numbered_optimizer(name, inner.name, _in_order(inner), compiled, namer.keras3)
        stored.scales_loss, stored.pairing = inner is not group, partial(possible_orders, namer.trained_layers)
        notes += link_numbered_slots(stored, namer.trained if namer.order_is_known else None)
        optimizers.append(stored)
    add_wrapper_aliases([(tensor.path, tensor) for tensor in tensors if tensor.role == "weight"])
    return sorted(tensors, key=lambda tensor: namer.order.get(tensor, len(tensors))), notes, optimizers


def _merge(parts: Sequence[Contents]) -> _Group:
    root = _Group()

    def group_at(segments: list[str]) -> _Group:
        group = root
        for segment in segments:
            group = group.children.setdefault(segment, _Group(segment))
        return group

    for part in parts:
        for key in part.groups:
            *segments, last = re.split(r"[/\\]", key)  # some versions join with backslashes on Windows
            if last == "vars":
                group = group_at(segments)
                group.is_layer, group.name = True, group.name or part.text(key, "name")
        for key, tensor in part.tensors.items():
            if _VARIABLE.fullmatch(key):
                *segments, _, position = re.split(r"[/\\]", key)
                if group_at(segments).variables.setdefault(position, tensor) is not tensor:
                    raise SourceError(
                        f"{part.label} holds {printable(key)} a second time, so it may be left from another "
                        "save. Save the weights again into an empty folder."
                    )
    return root


def _in_order(group: _Group) -> list[Tensor]:
    """The variables, if they are numbered from 0 without a gap."""
    found = [group.variables.get(str(position)) for position in range(len(group.variables))]
    return [tensor for tensor in found if tensor] if all(found) else []


def _keep_paths_apart(tensors: list[Tensor]) -> list[str]:
    """Only a functional model's layers are sure to have unique names."""
    uses = Counter(tensor.path for tensor in tensors)
    scopes = {tensor.path.rpartition("/")[0] for tensor in tensors if uses[tensor.path] > 1}
    for tensor in tensors:
        scope, _, weight = tensor.path.rpartition("/")
        if scope in scopes and tensor.path != tensor.key:
            holder = tensor.key.rpartition("vars/")[0]
            tensor.path, tensor.aliases = tensor.key if weight.isdigit() else holder + weight, ()
    return [f"Several layers are named {some(sorted(scopes))}, so they keep their stored places."] if scopes else []


class _Namer:
    def __init__(self, keras3: bool) -> None:
        self.keras3 = keras3
        self.order: dict[Tensor, int] = {}
        self.trained: list[Tensor] = []
        self.trained_layers: list[TrainedLayer] = []
        self.optimizers: dict[str, _Group] = {}
        self.order_is_known = True  # whether `trained` is the model's own list of trainable variables
        self._unnamed_layers: list[str] = []
        self._unnamed_weights: list[str] = []
        self._aliased: list[str] = []
        self._quantized: list[str] = []

    def notes(self) -> list[str]:
        subjects = {
            "The file stores no layer names for {}: these paths are the layer's class with a counter, or the "
            "attribute that held it. `dense_1` is the second Dense, whatever it was named. "
            "`tf2torch tree` shows what to write.": self._unnamed_layers,
            "The file stores no weight names, and those of {} cannot be told for sure. They keep their positions "
            "(vars/0, vars/1, …): trainable weights first, then in order of creation. `tf2torch tree` shows what "
            "to write.": self._unnamed_weights,
            "The class of {} is not stored. Going by shape, their weights also answer to kernel (or embeddings) "
            "and bias; check that your rule names the right kind of layer.": self._aliased,
            "{}: quantised, and listed as stored. Apply the scales in the mapping, or save the model before "
            "quantising it.": self._quantized,
        }
        return [text.format(some(layers)) for text, layers in subjects.items() if layers]

    def visit(self, layer: _Layer) -> None:
        if layer.config and layer.config.options.get("trainable") is False:
            layer = layer._replace(trainable=False)
        if layer.group.variables:
            self._name_variables(layer)
        for key in sorted(layer.group.children, key=_build_order):
            child = layer.group.children[key]
            if role := _training_role(child):
                for tensor in child.tensors():
                    tensor.role = role
                if role == "optimizer":
                    self.optimizers["/".join((*layer.route, key))] = child
            elif child.is_layer:
                self._visit_attribute(layer, child)
            else:
                self._visit_list(layer, child)

    def _visit_attribute(self, owner: _Layer, group: _Group) -> None:
        key, config = group.key, owner.config
        wrapped = config.wrapped if config else {}
        segment, kind, inner = group.name or key, "", None
        built_in = not config or config.built_in
        if not owner.kind:  # a layer of unknown class shows what it is by the attributes that Keras gave it
            owner = owner._replace(kind=_kind_by_attributes(owner.group))
        if built_in and owner.kind in _ATTENTION and key.lstrip("_") in _PROJECTIONS:
            segment, kind = _PROJECTIONS[key.lstrip("_")], "einsum_dense"
        elif built_in and owner.kind == "bidirectional" and key in ("forward_layer", "backward_layer"):
            segment, inner = key, wrapped.get(key.removeprefix("forward_")) or wrapped.get("layer")
            kind = "rnn"
        elif built_in and owner.kind in ("time_distributed", "spectral_normalization") and key == "layer":
            segment, inner = "" if owner.kind == "time_distributed" else key, wrapped.get(key)
        elif key == "cell" and (recurrent := _RECURRENT.match(owner.kind)) and built_in:
            segment, kind = "", f"{recurrent[0]}_cell"
        elif key == "cell" and owner.kind == "rnn":
            segment, inner = "", wrapped.get(key)
        elif next(group.tensors(), None):
            self.order_is_known = False
            if not group.name:
                self._unnamed_layers.append("/".join((*owner.route, key)))
        kind = inner.kind if inner else kind or _kind_by_default_name(group.name)
        route = (*owner.route, segment) if segment else owner.route
        by_attribute = (*owner.by_attribute, key if segment == group.name and not inner else segment)
        position, _ = _build_order(key)
        is_ordered = built_in and owner.kind in _PLAIN_HOLDERS and position < len(_BUILD_ORDER)
        place = (*owner.place, (owner.group, position)) if is_ordered else owner.place
        self.visit(_Layer(group, route, tuple(filter(None, by_attribute)), kind, inner, owner.trainable, place))

    def _visit_list(self, owner: _Layer, holder: _Group) -> None:
        is_cells, is_layers = holder.key == "cells" and owner.group.key == "cell", holder.key in _LAYER_LISTS
        members = owner.config.members if owner.config and (is_cells or is_layers) else []
        configs = self._pair(holder, members)
        positions = {config: position for position, config in enumerate(members)}
        groups = sorted(holder.children.values(), key=lambda group: natural_key(group.key))
        groups.sort(key=lambda group: positions[configs[group]] if group in configs else len(members))
        cell_numbers = _cell_numbers(groups, len(configs) == len(groups)) if is_cells else {}
        above = () if is_layers else (holder.key,)
        for position, group in enumerate(groups):
            # A config orders all the layers. Without it, counters order those of one class.
            chain = holder if len(configs) == len(groups) else (holder, _COUNTER.sub("", group.key), group in configs)
            place = (*owner.place, (chain, position))
            config, holds_weights = configs.get(group), next(group.tensors(), None) is not None
            if holds_weights and not (config and config.built_in and _order_is_built_in(config)):
                self.order_is_known = False
            name = group.name or (config.name if config else "")
            if not group.is_layer:
                routes = (*owner.route, *above), (*owner.by_attribute, *above)
                self._visit_list(_Layer(holder, *routes, place=place), group)
                continue
            if group in cell_numbers:
                segments: tuple[str, ...] = ("cells", str(cell_numbers[group]))
            elif name:
                segments = ("cells", name) if is_cells else (name,)
            else:
                segments = (*above, group.key)
                if holds_weights:
                    self._unnamed_layers.append("/".join((*owner.route, *segments)))
            routes = (*owner.route, *segments), (*owner.by_attribute, *segments)
            self.visit(_Layer(group, *routes, _COUNTER.sub("", group.key), config, owner.trainable, place))

    def _pair(self, holder: _Group, members: list[LayerConfig]) -> dict[_Group, LayerConfig]:
        """Find each group's config by its stored name, or else by replaying Keras' counters."""
        by_kind: dict[str, list[LayerConfig]] = {}
        for member in members:
            by_kind.setdefault(member.kind, []).append(member)
        stored = Counter(_COUNTER.sub("", key) for key in holder.children)
        pairs = {}
        for kind, configs in by_kind.items():
            if not self.keras3 and stored[kind] != len(configs):
                configs = [config for config in configs if not config.repeated]  # tf-keras counts a shared one once
                if stored[kind] != len(configs):
                    continue
            for number, config in enumerate(configs):
                if group := holder.children.get(f"{kind}_{number}" if number else kind):
                    pairs[group] = config
        by_name = {member.name: member for member in members}
        for group in holder.children.values():
            if group.name and not (group in pairs and pairs[group].name == group.name):
                pairs.pop(group, None)
                if group.name in by_name:
                    pairs[group] = by_name[group.name]
        return pairs

    def _name_variables(self, layer: _Layer) -> None:
        tensors, config, scope = _in_order(layer.group), layer.config, "/".join(layer.route)
        kind = layer.kind or (_cell_kind(tensors) if layer.group.key == "cell" else "")
        names = None
        if tensors and (not config or config.built_in):
            names = weight_names(kind, config.options if config else {}, tensors)
        if any(tensor.dtype.name in ("int8", "uint8") for tensor in tensors) and is_known_class(kind):
            self._quantized.append(scope)
        if names:
            spellings = [_spellings(name, kind, self.keras3) for name in names]
        else:
            positions = sorted(layer.group.variables, key=natural_key)
            aliases = names_by_shape(tensors) if tensors and not kind and layer.route else []
            tensors = [layer.group.variables[position] for position in positions]
            spellings = [(f"vars/{at}", *(aliases[int(at)] if aliases else ())) for at in positions]
            self.order_is_known = False
            self._unnamed_weights.append(scope or "the model itself")
            self._aliased += [scope] if aliases else []
        first = len(self.trained)
        for tensor, (name, *others) in zip(tensors, spellings, strict=True):
            self.order[tensor] = len(self.order)
            tensor.settings = config.options if config else None
            tensor.path = tensor.name = "/".join((*layer.route, name))
            routes = dict.fromkeys((layer.route, layer.by_attribute))
            tensor.aliases = tuple("/".join((*route, other)) for route in routes for other in (name, *others))[1:]
            if layer.trainable and name not in NOT_TRAINED:
                self.trained.append(tensor)
        if self.trained[first:]:
            self.trained_layers.append(TrainedLayer(layer.place, self.trained[first:], may_end_early=not names))


def _spellings(name: str, kind: str, keras3: bool) -> tuple[str, ...]:
    if name == "depthwise_kernel" and kind.startswith("depthwise"):
        return ("kernel", name) if keras3 else (name, "kernel")
    return (name,)


def _build_order(key: str) -> tuple[int, str]:
    plain = key.lstrip("_")
    return _BUILD_ORDER.index(plain) if plain in _BUILD_ORDER else len(_BUILD_ORDER), key


def _order_is_built_in(config: LayerConfig) -> bool:
    holder = config.is_model or config.kind in _PLAIN_HOLDERS or _RECURRENT.match(config.kind)
    return bool(holder or is_known_class(config.kind)) and not config.options.get("lora_rank")


def _training_role(group: _Group) -> Role | None:
    if group.key in _METRIC_LISTS and (not group.is_layer or group.key == "_compile_metrics"):
        return "state"
    steps = group.variables.get("0")
    if steps and steps.dtype.kind == "int" and not steps.shape:
        return "optimizer" if _OPTIMIZER.fullmatch(group.key) or _OPTIMIZER.fullmatch(group.name) else None
    return None


def _kind_by_default_name(name: str) -> str:
    """A layer that nobody named is called after its class."""
    kind = _COUNTER.sub("", name)
    return kind if is_known_class(kind) or kind in _PLAIN_HOLDERS or _RECURRENT.fullmatch(kind) else ""


def _kind_by_attributes(group: _Group) -> str:
    held = {key.lstrip("_") for key, child in group.children.items() if next(child.tensors(), None)}
    if held == set(_PROJECTIONS):
        return _ATTENTION[0]
    return "bidirectional" if held == {"forward_layer", "backward_layer"} else "rnn" if held == {"cell"} else ""


def _cell_kind(tensors: list[Tensor]) -> str:
    """For a cell whose class is not stored: only if the shapes leave no doubt about which kernel is which."""
    kernels = [tensor.shape for tensor in tensors[:2]]
    if len(kernels) < 2 or any(len(shape) != 2 for shape in kernels) or kernels[0] == kernels[1]:
        return ""
    units, width = kernels[1]
    return {units: "simple_rnn_cell", 3 * units: "gru_cell", 4 * units: "lstm_cell"}.get(width, "")


def _cell_numbers(cells: list[_Group], in_config_order: bool) -> dict[_Group, int]:
    """Counters order the cells of one class. Mixed classes need the config, or sizes that chain only one way."""
    if in_config_order or len({_COUNTER.sub("", cell.key) for cell in cells}) == 1:
        return {cell: number for number, cell in enumerate(cells)}
    shapes = {cell: [tensor.shape for tensor in _in_order(cell)[:2]] for cell in cells}
    if any(len(pair) != 2 or not all(pair) for pair in shapes.values()):
        return {}
    by_input = {kernel[0]: cell for cell, (kernel, _) in shapes.items()}
    following = {cell: by_input.get(recurrent[0]) for cell, (_, recurrent) in shapes.items()}
    chain = [cell for cell in cells if cell not in following.values()]
    if len(by_input) != len(cells) or len(chain) != 1:
        return {}
    while (cell := following[chain[-1]]) and cell not in chain:
        chain.append(cell)
    return {cell: number for number, cell in enumerate(chain)} if len(chain) == len(cells) else {}
