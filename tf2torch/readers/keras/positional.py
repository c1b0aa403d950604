"""Keras 3's layout, which tf-keras shares: `layers/dense_1/vars/0` becomes `fc/kernel`.

A group is named after the attribute that holds its layer or, in a list, after its class and a counter.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from tf2torch.checkpoint import Role, Tensor
from tf2torch.checkpoint.keras_names import COUNTER
from tf2torch.checkpoint.optimizer import StoredOptimizer, class_by_name
from tf2torch.common.errors import SourceError
from tf2torch.common.text import natural_key, some
from tf2torch.readers.copies import mark_copy, same_bytes
from tf2torch.readers.keras.config import LayerConfig, as_dict, parse_config
from tf2torch.readers.keras.groups import (
    DEPENDENCIES,
    VARIABLE,
    Group,
    class_and_number,
    merge_groups,
    pair_with_configs,
)
from tf2torch.readers.keras.hdf5 import Contents
from tf2torch.readers.keras.preprocessing import StoredPlace, list_learned
from tf2torch.readers.keras.slot_order import Place, TrainedLayer, possible_orders
from tf2torch.readers.keras.slots import link_numbered_slots, numbered_optimizer
from tf2torch.readers.keras.weight_names import (
    NOT_TRAINED,
    could_be_swapped,
    is_known_class,
    looks_swapped,
    names_by_shape,
    weight_names,
)
from tf2torch.readers.layer_names import add_wrapper_aliases
from tf2torch.recipes.spellings import RENORM

_LAYER_LISTS = ("layers", DEPENDENCIES)
_METRIC_LISTS = ("metrics", "_metrics", "_compile_metrics")
_RECURRENT = re.compile(r"simple_rnn|gru|lstm|conv_lstm(?=[123]d)")
_ATTENTION = ("multi_head_attention", "grouped_query_attention", "group_query_attention")
_PROJECTIONS = {"query_dense": "query", "key_dense": "key", "value_dense": "value", "output_dense": "attention_output"}
_BUILD_ORDER = (*_PROJECTIONS, "forward_layer", "backward_layer")
_PLAIN_HOLDERS = (*_ATTENTION, "bidirectional", "time_distributed", "rnn", "stacked_rnn_cells")


class _Layer(NamedTuple):
    group: Group
    route: tuple[str, ...]
    by_attribute: tuple[str, ...]  # the route with attributes in place of the names of the layers that they hold
    kind: str = ""
    config: LayerConfig | None = None
    trainable: bool = True
    place: Place = ()
    maker: LayerConfig | None = None  # for a cell or a projection: the built-in layer that made it
    by_key: tuple[str, ...] = ()  # the route with stored keys in place of names from the config
    also_by_position: bool = False  # its name suggests another class, so stored mappings know its weights as vars/N


def is_positional(contents: Contents) -> bool:
    return "vars" in contents.groups or any(map(VARIABLE.fullmatch, contents.tensors))


def name_tensors(
    label: object,
    parts: Sequence[Contents],
    model: dict[str, Any] | None = None,
    version: str = "",
    assets: Mapping[str, Callable[[], bytes]] | None = None,
) -> tuple[list[Tensor], list[str], list[StoredOptimizer]]:
    """The tensors of one file or of all shards, what the user should know about their names, and the optimizers.

    With the `assets` of an archive, what its preprocessing learned is listed too.
    """
    root = merge_groups(parts)
    tensors = [tensor for part in parts for tensor in part.tensors.values()]
    namer, config = _Namer(version or ("3." if root.name else "")), parse_config(model)
    namer.visit(_Layer(root, (), (), config.kind if config else "", config))
    notes = namer.notes() + _keep_paths_apart(tensors)
    if assets is not None:
        learned, remarks = list_learned(model, tensors, namer.places, assets)
        tensors, notes = tensors + learned, notes + remarks
    if not tensors:
        raise SourceError(f"{label} holds no weights. Build or train the model before saving it.")
    optimizers = []
    for name, group in namer.optimizers.items():
        compiled = as_dict(as_dict(model).get("compile_config")).get("optimizer") if name == "optimizer" else None
        inner = group.children.get("inner_optimizer", group)
        stored = numbered_optimizer(name, inner.name, inner.in_order(), compiled, namer.keras3)
        stored.scales_loss, stored.pairing = inner is not group, partial(possible_orders, namer.trained_layers)
        notes += link_numbered_slots(stored, namer.trained if namer.order_is_known else None)
        optimizers.append(stored)
    add_wrapper_aliases([(tensor.path, tensor) for tensor in tensors if tensor.role == "weight"])
    return sorted(tensors, key=lambda tensor: namer.order.get(tensor, len(tensors))), notes, optimizers


def _keep_paths_apart(tensors: list[Tensor]) -> list[str]:
    """Only a functional model's layers are sure to have unique names."""
    uses = Counter(tensor.path for tensor in tensors)
    scopes = {tensor.path.rpartition("/")[0] for tensor in tensors if uses[tensor.path] > 1}
    holders: dict[str, set[str]] = {}
    for tensor in tensors:
        if tensor.role == "weight":
            holders.setdefault(_scope(tensor.path), set()).add(tensor.key.rpartition("vars/")[0])
    # A wrapper may share a scope with the layer that it holds. Two layers side by side would pass for one.
    mixed = {
        scope for scope, places in holders.items() if any(not b.startswith(a) for a, b in pairwise(sorted(places)))
    }
    for tensor in tensors:
        scope, _, weight = tensor.path.rpartition("/")
        if (scope in scopes or _scope(tensor.path) in mixed) and tensor.path != tensor.key:
            holder = tensor.key.rpartition("vars/")[0]
            tensor.path, tensor.aliases = tensor.key if weight.isdigit() else holder + weight, ()
        else:  # an attribute may be spelled as another layer is named
            own = _scope(tensor.path)
            tensor.aliases = tuple(a for a in tensor.aliases if _scope(a) == own or _scope(a) not in holders)
    shared = sorted({scope.removesuffix("/vars") for scope in scopes} | mixed)
    return [f"Several layers are named {some(shared)}, so they keep their stored places."] if shared else []


def _scope(path: str) -> str:
    return path.rpartition("/")[0].removesuffix("/vars")


class _Namer:
    def __init__(self, version: str) -> None:
        self.version, self.keras3 = version, version.startswith("3")
        self.order: dict[Tensor, int] = {}
        self.trained: list[Tensor] = []
        self.trained_layers: list[TrainedLayer] = []
        self.optimizers: dict[str, Group] = {}
        self.places: list[StoredPlace] = []
        self.order_is_known = True  # whether `trained` is the model's own list of trainable variables
        self._unnamed_layers: list[str] = []
        self._unnamed_weights: list[str] = []
        self._counted_twice: list[str] = []
        self._presumed_built_in: list[str] = []
        self._swapped: list[str] = []
        self._aliased: list[str] = []
        self._quantized: list[str] = []

    def notes(self) -> list[str]:
        subjects = {
            "The file stores no layer names for {}: these paths are the layer's class with a counter, or the "
            "attribute that held it. `dense_1` is the second Dense, whatever it was named. "
            "`tf2torch tree` shows what to write.": self._unnamed_layers,
            "The file stores no layer names for {}: these paths are the layer's class with a counter. TensorFlow "
            "2.12 and 2.13 count a layer with weights twice, so `dense_2` is the second Dense and `dense_4` the "
            "third, whatever they were named. `tf2torch tree` shows what to write.": self._counted_twice,
            "The file stores no weight names, and those of {} cannot be told for sure. They keep their positions "
            "(vars/0, vars/1, …): trainable weights first, then in order of creation. `tf2torch tree` shows what "
            "to write.": self._unnamed_weights,
            "The values of {} do not fit the order of Keras' own layer of that name, so the class is taken to be "
            "your own. Its code shows which position is which weight: write a rule for each.": self._swapped,
            "The file does not prove that the class of {} is Keras' own, and only their order tells its weights "
            "apart. They are named in Keras' order. If the class is your own, check the order in its code, and "
            "take the weights by their stored keys (…/vars/0), which `tf2torch tree` lists.": self._presumed_built_in,
            "The class of {} is not stored. Going by shape, their weights also answer to kernel (or embeddings) "
            "and bias; check that your rule names the right kind of layer.": self._aliased,
            "{}: quantised, and listed as stored. Apply the scales in the mapping, or save the model before "
            "quantising it.": self._quantized,
        }
        return [text.format(some(layers)) for text, layers in subjects.items() if layers]

    def visit(self, layer: _Layer) -> None:
        if layer.config and isinstance(trainable := layer.config.options.get("trainable"), bool):
            # Keras 3 asks each variable, so a layer can be unfrozen inside a frozen model. tf-keras asks each holder.
            layer = layer._replace(trainable=trainable and (self.keras3 or layer.trainable))
        options = layer.config.options if layer.config else None
        self.places.append(StoredPlace(layer.group.place, "/".join(layer.route), layer.group.name, options))
        if "idf_weights" in layer.group.variables:
            self._name_idf_weights(layer)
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

    def _name_idf_weights(self, layer: _Layer) -> None:
        """TextVectorization stores them again in the lookup layer that it holds."""
        tensor, inner = layer.group.variables.pop("idf_weights"), layer.group.children.get("_lookup_layer")
        tensor.path, tensor.role = "/".join((*layer.route, "idf_weights")), "preprocessing"
        tensor.aliases = ("/".join((*layer.route, "vars/idf_weights")),)
        if inner and (copy := inner.variables.get("idf_weights")) and same_bytes(copy, tensor):
            mark_copy(inner.variables.pop("idf_weights"), tensor)
            copy.path = "/".join((*layer.route, "_lookup_layer/vars/idf_weights"))

    def _visit_attribute(self, owner: _Layer, group: Group) -> None:
        key, config = group.key, owner.config
        wrapped = config.wrapped if config else {}
        segment, kind, inner, maker = group.name or key, "", None, None
        built_in = not config or config.built_in
        if not owner.kind:  # a layer of unknown class shows what it is by the attributes that Keras gave it
            owner = owner._replace(kind=_kind_by_attributes(owner.group))
        if built_in and owner.kind in _ATTENTION and key.lstrip("_") in _PROJECTIONS:
            segment, maker = _PROJECTIONS[key.lstrip("_")], config
            kind = "einsum_dense" if config or all(len(t.shape) > 1 for t in group.in_order()[:1]) else ""
        elif built_in and owner.kind == "bidirectional" and key in ("forward_layer", "backward_layer"):
            segment, inner = key, wrapped.get(key.removeprefix("forward_")) or wrapped.get("layer")
            kind = "rnn"
            if owner.also_by_position and group.name:
                segment = group.name
        elif built_in and owner.kind in ("time_distributed", "spectral_normalization") and key == "layer":
            segment, inner = "" if owner.kind == "time_distributed" else key, wrapped.get(key)
        elif key == "cell" and (recurrent := _RECURRENT.match(owner.kind)) and built_in:
            segment, kind, maker = "", f"{recurrent[0]}_cell", config
            if not config and (own := _kind_by_default_name(group.name)) and _could_be(own, group):
                kind = own  # an LSTM may be called `gru`
        elif key == "cell" and owner.kind == "rnn":
            segment, inner = "", wrapped.get(key)
        elif group.holds_weights:
            self.order_is_known = False
            if not group.name:
                self._unnamed_layers.append("/".join((*owner.route, key)))
        also_by_position = owner.also_by_position
        if inner:
            kind = inner.kind
        elif not kind and (kind := _kind_by_default_name(group.name)) and not _could_be(kind, group):
            kind, also_by_position = "", True
        route = (*owner.route, segment) if segment else owner.route
        by_attribute = (*owner.by_attribute, key if segment == group.name and not inner else segment)
        position, _ = _build_order(key)
        is_ordered = built_in and owner.kind in _PLAIN_HOLDERS and position < len(_BUILD_ORDER)
        place = (*owner.place, (owner.group, position)) if is_ordered else owner.place
        routes = route, tuple(filter(None, by_attribute))
        by_key = (*owner.by_key, segment) if segment else owner.by_key
        self.visit(_Layer(group, *routes, kind, inner, owner.trainable, place, maker, by_key, also_by_position))

    def _visit_list(self, owner: _Layer, holder: Group) -> None:
        is_cells, is_layers = holder.key == "cells" and owner.group.key == "cell", holder.key in _LAYER_LISTS
        members = owner.config.members if owner.config and (is_cells or is_layers) else []
        configs = pair_with_configs(holder, owner.config, self.version) if owner.config and members else {}
        names = {member.name for member in members} | {group.name for group in holder.children.values()}
        if is_layers:
            names |= {child.name or key for key, child in owner.group.children.items() if child.holds_weights}
        numbered = {class_and_number(key) for key in holder.children}
        counted_twice = holder.key == DEPENDENCIES and any(n and (kind, n - 1) not in numbered for kind, n in numbered)
        positions = {config: position for position, config in enumerate(members)}
        groups = sorted(holder.children.values(), key=lambda group: natural_key(group.key))
        groups.sort(key=lambda group: positions[configs[group]] if group in configs else len(members))
        cell_numbers = _cell_numbers(groups, len(configs) == len(groups)) if is_cells else {}
        above = () if is_layers else (holder.key,)
        for position, group in enumerate(groups):
            # A config orders all the layers. Without it, counters order those of one class.
            chain = holder if len(configs) == len(groups) else (holder, COUNTER.sub("", group.key), group in configs)
            place = (*owner.place, (chain, position))
            config, holds_weights = configs.get(group), group.holds_weights
            if holds_weights and not (config and config.built_in and _order_is_built_in(config)):
                self.order_is_known = False
            name = group.name or (config.name if config else "")
            if not group.is_layer:
                routes = (*owner.route, *above), (*owner.by_attribute, *above)
                self._visit_list(_Layer(holder, *routes, place=place, by_key=routes[0]), group)
                continue
            if group in cell_numbers:
                segments: tuple[str, ...] = ("cells", str(cell_numbers[group]))
            elif name:
                segments = ("cells", name) if is_cells else (name,)
            else:
                # A counter must not pass for the name of another layer.
                segments = (*above, f"unnamed_{group.key}" if group.key in names else group.key)
                if holds_weights:
                    unnamed = self._counted_twice if counted_twice else self._unnamed_layers
                    unnamed.append("/".join((*owner.route, *segments)))
            routes = (*owner.route, *segments), (*owner.by_attribute, *segments)
            kind, number = class_and_number(group.key)
            # Stored mappings may know a layer with an irregular counter only by its key.
            is_irregular = (counted_twice and number) or owner.by_key != owner.route or (config and config.kind != kind)
            by_key = (*owner.by_key, *((*above, group.key) if is_irregular and group.key not in names else segments))
            self.visit(_Layer(group, *routes, kind, config, owner.trainable, place, by_key=by_key))

    def _name_variables(self, layer: _Layer) -> None:
        tensors, config, scope = layer.group.in_order(), layer.config or layer.maker, "/".join(layer.route)
        kind = layer.kind or (_cell_kind(tensors) if layer.group.key == "cell" else "")
        names = self._checked_names(kind, config, tensors, scope) if tensors else None
        if any(tensor.dtype.name in ("int8", "uint8") for tensor in tensors) and is_known_class(kind):
            self._quantized.append(scope)
        if names:
            spellings = [_spellings(name, kind, self.keras3) for name in names]
            if layer.also_by_position or RENORM[0] in names:
                spellings = [(*spelled, f"vars/{at}") for at, spelled in enumerate(spellings)]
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
            in_cell = (*layer.by_key, "cell") if layer.group.key == "cell" else layer.by_key
            routes = dict.fromkeys((layer.route, layer.by_attribute, layer.by_key, in_cell))
            tensor.aliases = tuple("/".join((*route, other)) for route in routes for other in (name, *others))[1:]
            if layer.trainable and name not in NOT_TRAINED:
                self.trained.append(tensor)
        if self.trained[first:]:
            self.trained_layers.append(TrainedLayer(layer.place, self.trained[first:], may_end_early=not names))

    def _checked_names(
        self, kind: str, config: LayerConfig | None, tensors: list[Tensor], scope: str
    ) -> list[str] | None:
        if config and not config.built_in:
            return None
        names = weight_names(kind, config.options if config else {}, tensors)
        if names and not (config and config.has_module) and could_be_swapped(tensors):
            if looks_swapped(dict(zip(names, tensors, strict=True))):
                self._swapped.append(scope)
                return None
            self._presumed_built_in.append(scope)
        return names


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


def _training_role(group: Group) -> Role | None:
    if group.key in _METRIC_LISTS and (not group.is_layer or group.key == "_compile_metrics"):
        return "state"
    steps = group.variables.get("0")
    if steps and steps.dtype.kind == "int" and not steps.shape:
        titles = (group.key, group.name)
        return "optimizer" if any("optimizer" in title.lower() for title in titles) or class_by_name(titles) else None
    return None


def _kind_by_default_name(name: str) -> str:
    """A layer that nobody named is called after its class."""
    kind = COUNTER.sub("", name)
    return kind if is_known_class(kind) or kind in _PLAIN_HOLDERS or _RECURRENT.fullmatch(kind) else ""


def _could_be(kind: str, group: Group) -> bool:
    """Anybody may call a layer `attention` or `embedding`, so what it holds has to agree."""
    shown = _kind_by_attributes(group)
    if not is_known_class(kind):
        family = "rnn" if _RECURRENT.match(kind) else _ATTENTION[0] if kind in _ATTENTION else kind
        return shown == family if shown else not group.variables
    tensors = group.in_order()
    if not tensors:
        return not shown
    is_quantized = any(tensor.dtype.kind == "int" and tensor.shape for tensor in tensors)
    return is_quantized or bool(weight_names(kind, {}, tensors))


def _kind_by_attributes(group: Group) -> str:
    held = {key.lstrip("_") for key, child in group.children.items() if child.holds_weights}
    if held - {"gate_dense"} == set(_PROJECTIONS):
        return _ATTENTION[0]
    return "bidirectional" if held == {"forward_layer", "backward_layer"} else "rnn" if held == {"cell"} else ""


def _cell_kind(tensors: list[Tensor]) -> str:
    """For a cell whose class is not stored: only if the shapes leave no doubt about which kernel is which."""
    kernels = [tensor.shape for tensor in tensors[:2]]
    if len(kernels) < 2 or any(len(shape) != 2 for shape in kernels) or kernels[0] == kernels[1]:
        return ""
    units, width = kernels[1]
    return {units: "simple_rnn_cell", 3 * units: "gru_cell", 4 * units: "lstm_cell"}.get(width, "")


def _cell_numbers(cells: list[Group], in_config_order: bool) -> dict[Group, int]:
    """Counters order the cells of one class. Mixed classes need the config, or sizes that chain only one way."""
    if in_config_order or len({COUNTER.sub("", cell.key) for cell in cells}) == 1:
        return {cell: number for number, cell in enumerate(cells)}
    shapes = {cell: [tensor.shape for tensor in cell.in_order()[:2]] for cell in cells}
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
