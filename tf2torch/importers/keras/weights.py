"""Give each layer its tensors, under Keras 3's names for them."""

from __future__ import annotations

import re
from contextlib import ExitStack
from typing import NamedTuple

from tf2torch.checkpoint import Checkpoint, Node, SourceKind, Tensor
from tf2torch.checkpoint.aliases import unescape
from tf2torch.checkpoint.namespace import is_bookkeeping
from tf2torch.common.text import printable, some
from tf2torch.importers.keras.definitions import Definition
from tf2torch.readers.keras.architecture import named_as_in_archive
from tf2torch.readers.keras.hdf5 import scan_file

_PROJECTION = re.compile(r"(?:^|/)_?(query|key|value|gate|attention_output|output)(?:_dense)?(?:_\d+)?/(\w+)$")
_DIRECTION = re.compile(r"(?:^|/)(forward|backward)_[^/]*/")
_GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}
# A weight that each of these classes always has. Keras 1 has one for each gate in its place.
_MAIN_WEIGHT = {
    r"(Einsum|Ternary)?Dense|(Depthwise)?Conv[123]D(Transpose)?|LocallyConnected[12]D": "kernel",
    r"(SimpleRNN|GRU|LSTM)(Cell)?|ConvLSTM[123]D": "recurrent_kernel",
    r"SeparableConv[12]D": "pointwise_kernel",
    r"(Reversible)?Embedding": "embeddings",
    r"BatchNormalization": "moving_mean",
    r"RMSNormalization": "scale",
    r"PReLU": "alpha",
    r"MultiHeadAttention|GroupQueryAttention": "query/kernel",
}
# All the weights of the classes whose names people also give to their own.
_ALL_WEIGHTS = {
    "Attention": {"scale", "concat_score_weight"},
    "AdditiveAttention": {"scale"},
    "LayerNormalization": {"gamma", "beta"},
    "GroupNormalization": {"gamma", "beta"},
    "Normalization": {"mean", "variance", "count"},
}
_BY_POSITION = {
    ("TernaryDense", "0"): "kernel",
    ("TernaryDense", "1"): "bias",
}


class _Stored(NamedTuple):
    path: str  # below the layer that is being filled
    tensor: Tensor

    def after(self, position: int) -> _Stored:
        return _Stored(self.path[position:], self.tensor)


def link_weights(model: Definition, checkpoint: Checkpoint) -> list[str]:
    """Returns notes on what could not be linked."""
    stored = _stored_weights(model, checkpoint)
    if checkpoint.source_kind in (SourceKind.KERAS_ARCHIVE, SourceKind.KERAS_WEIGHTS):
        stored = _place_namesakes(model, stored)
    _fill_model(model, stored, is_outermost=True)
    layers = [layer for layer in model.walk() if not layer.members]
    _share_between_models(layers)
    for layer in layers:
        own = _ALL_WEIGHTS.get(layer.kind)
        if own and not layer.is_proven_stock and not own.issuperset(layer.weights):
            layer.mark_custom()

    _link_learned(layers, checkpoint)

    notes, placed = [], {tensor for layer in layers for tensor in layer.weights.values()}
    if strays := [t.path for t in checkpoint.tensors.values() if t.role == "weight" and t not in placed]:
        notes.append(f"No layer of the config could be matched with these weights: {printable(some(strays))}.")
    if unfit := [layer.name for layer in layers if not _fits(layer)]:
        notes.append(f"The stored weights are not those that these layers need: {printable(some(unfit))}.")
    return notes


def _link_learned(layers: list[Definition], checkpoint: Checkpoint) -> None:
    """A Keras file ties what preprocessing learned to the layer's config, and a SavedModel only to its name."""
    learned = [tensor for tensor in checkpoint.tensors.values() if tensor.role == "preprocessing"]
    for layer in (layer for layer in layers if learned and not layer.is_custom_class):
        if checkpoint.source_kind is not SourceKind.SAVED_MODEL:
            own = [t for t in learned if t.settings is layer.stored] or [
                t for t in learned if t.settings == layer.stored
            ]
        elif sum(other.name == layer.name for other in layers) == 1:
            own = [tensor for tensor in learned if tensor.path.rpartition("/")[0] == layer.name]
        else:
            continue
        named = {tensor.path.rpartition("/")[2]: tensor for tensor in own}
        if len(named) == len(own):
            layer.weights = layer.weights | named


def _stored_weights(model: Definition, checkpoint: Checkpoint) -> list[_Stored]:
    """With paths that spell the config's layer names, as far as the container allows."""
    if checkpoint.source_kind is SourceKind.SAVED_MODEL:
        root = next(checkpoint.namespaces())
        stored = _from_objects(model, root, {root})
    elif checkpoint.source_kind is SourceKind.KERAS_WEIGHTS and checkpoint.architecture:
        # Its own paths need not hold the layers' names.
        by_key = {tensor.key: tensor.path for tensor in (checkpoint.raw or checkpoint).tensors.values()}
        with ExitStack() as stack:
            named = named_as_in_archive(scan_file(checkpoint.files[0], stack), checkpoint.architecture)
        stored = [_Stored(copy.path, checkpoint.tensors[by_key[copy.key]]) for copy in named]
    else:
        stored = [_Stored(re.sub(r"^model_weights/|:\d+$", "", path), t) for path, t in checkpoint.tensors.items()]
    # A layer that nested models share may be stored once for each, and the copies name the original as their owner.
    originals = ((path, checkpoint.tensors.get(t.owner, t) if t.role == "other" else t) for path, t in stored)
    return [_Stored(path, tensor) for path, tensor in originals if tensor.role == "weight"]


def _from_objects(layer: Definition, node: Node, above: set[Node]) -> list[_Stored]:
    """A SavedModel's object graph numbers a model's layers, and has all else under its attributes' names."""
    if layer.members:
        members = layer.members
        if f"layer-{len(members) - 1}" not in node.children and members[0].kind == "InputLayer":
            members = members[1:]  # a Sequential does not count an input that it made itself
        children = [(member.name, member, node.children.get(f"layer-{at}")) for at, member in enumerate(members)]
    elif layer.kind == "TimeDistributed" and layer.wrapped:
        children = [("layer", layer.wrapped[0], node.children.get("layer"))]
    else:
        found, pending, seen = [], [("", node)], set(above)
        for route, holder in pending:
            if holder.tensor:
                found.append(_Stored(route[1:], holder.tensor))
            for name, child in holder.children.items():
                is_own = name.startswith("layer_with_weights") or name == "layers" or not is_bookkeeping(name)
                is_alias = name == "layer" and layer.kind == "Bidirectional"
                if is_own and not is_alias and name != "states" and child not in seen:
                    seen.add(child)
                    pending.append((f"{route}/{unescape(name)}", child))
        return found
    return [
        _Stored(f"{name}/{path}", tensor)
        for name, inner, child in children
        if child
        for path, tensor in _from_objects(inner, child, above | {child})
    ]


def _place_namesakes(model: Definition, stored: list[_Stored]) -> list[_Stored]:
    """Layers with one name keep their stored places as paths, but their tensors know their settings."""
    layers = {id(layer.stored): layer for layer in _leaf_layers(model)}
    rest, held = [], dict[Definition, list[_Stored]]()
    for item in stored:
        if item.path.startswith("layers/") and (layer := layers.get(id(item.tensor.settings))):
            held.setdefault(layer, []).append(item)
        else:
            rest.append(item)
    for layer, items in held.items():
        _fill(layer, items)
    return rest


def _leaf_layers(model: Definition) -> list[Definition]:
    return [leaf for member in model.members for leaf in (_leaf_layers(member) if member.members else [member])]


def _fill_model(model: Definition, stored: list[_Stored], is_outermost: bool = False) -> None:
    """By name. Where that leaves weights over, by order, as Keras loads them: a rebuilt model has other counters."""
    held, rest = _by_name(model, stored, "")
    if rest:
        held = _by_order(model, stored, is_outermost) or _with_numbered_scopes(model, held, rest)
    for layer, items in held.items():
        _fill(layer, items)


def _by_name(
    model: Definition, stored: list[_Stored], suffix: str
) -> tuple[dict[Definition, list[_Stored]], list[_Stored]]:
    # A weight's name may skip the models between the outermost and its layer, or start with scopes around them.
    members = {leaf.name: member for member in model.members if member.members for leaf in _leaf_layers(member)}
    members |= {member.name: member for member in model.members}
    held: dict[Definition, list[_Stored]] = {}
    rest = []
    for item in stored:
        cuts = [0, *(slash.end() for slash in re.finditer("/", item.path))]
        spans = ((start, end) for start in cuts for end in reversed(cuts) if start < end)  # a name may hold slashes
        for start, end in spans:
            name = re.sub(f"{suffix}$", "", item.path[start : end - 1], count=1)
            if member := members.get(name):
                held.setdefault(member, []).append(item.after(end if member.name == name else start))
                break
        else:
            rest.append(item)
    return held, rest


def _with_numbered_scopes(
    model: Definition, held: dict[Definition, list[_Stored]], rest: list[_Stored]
) -> dict[Definition, list[_Stored]]:
    """TensorFlow 1 numbers a scope whose name is taken, so the layer `fc` may have `fc_1/kernel`."""
    return _by_name(model, rest, r"_\d+")[0] | held


def _by_order(model: Definition, stored: list[_Stored], is_outermost: bool) -> dict[Definition, list[_Stored]]:
    scopes: dict[str, list[_Stored]] = {}
    for item in stored:
        scope = item.path.partition("/")[0]
        scopes.setdefault(scope, []).append(item.after(len(scope) + 1))
    scopes = {scope: items for scope, items in scopes.items() if items[0].path}  # not the model's own weights
    layers = [layer for layer in (model.members if is_outermost else _leaf_layers(model)) if _has_weights(layer)]
    if not is_outermost:  # a nested model lists its frozen weights last
        layers.sort(key=lambda layer: not layer.settings["trainable"])
    if len(layers) != len(scopes) or {layer.name for layer in layers} == scopes.keys():
        return {}
    return dict(zip(layers, scopes.values(), strict=True))


def _has_weights(layer: Definition) -> bool:
    def is_weighted(inner: Definition) -> bool:
        if inner.kind in ("LayerNormalization", "GroupNormalization"):
            return bool(inner.settings.get("center") or inner.settings.get("scale"))
        return bool(_main_weight(inner))

    return any(map(is_weighted, layer.walk()))


def _main_weight(layer: Definition) -> str:
    if layer.is_custom_class or layer.is_op:
        return ""
    return next((name for pattern, name in _MAIN_WEIGHT.items() if re.fullmatch(pattern, layer.kind)), "")


def _fill(layer: Definition, stored: list[_Stored]) -> None:
    settings, shares = layer.settings, dict[str, Definition]()
    if layer.members:
        _fill_model(layer, stored)
        shares = {f"{member.name}/": member for member in layer.members}
    elif layer.is_custom_class:
        layer.weights = dict(stored)
    elif layer.kind == "Bidirectional":
        shares = {"forward_layer/": settings["layer"], "backward_layer/": settings["backward_layer"]}
        for prefix, inner in shares.items():
            found = ((item, _DIRECTION.search(item.path)) for item in stored)
            _fill(inner, [item.after(match.end()) for item, match in found if match and prefix.startswith(match[1])])
    elif layer.kind == "StackedRNNCells":
        shares = {f"cells/{at}/": cell for at, cell in enumerate(settings["cells"])}
        for prefix, cell in shares.items():
            _fill(cell, [_Stored(path.partition(prefix)[2], tensor) for path, tensor in stored if prefix in path])
    elif layer.kind in ("TimeDistributed", "RNN"):
        shares = {"": layer.wrapped[0]}
        _fill(shares[""], [_Stored(re.sub(r"^(layer|cell)/", "", path), tensor) for path, tensor in stored])
    else:
        names = [_keras3_name(layer.kind, item.path) for item in stored]
        is_unique = len(set(names)) == len(names)
        layer.weights = {name if is_unique else path: t for name, (path, t) in zip(names, stored, strict=True)}
        for inner in layer.wrapped:
            own = ("alpha",) if inner.kind == "PReLU" else (_main_weight(inner), "bias")
            if _main_weight(inner):
                inner.weights = {name: t for name, (_, t) in zip(names, stored, strict=True) if name in own}
    for prefix, inner in shares.items():
        layer.weights |= {prefix + name: tensor for name, tensor in inner.weights.items()}


def _keras3_name(kind: str, path: str) -> str:
    if kind.endswith("Attention") and (found := _PROJECTION.search(path)):
        return f"{'attention_output' if found[1] == 'output' else found[1]}/{found[2]}"
    scope, _, name = path.rpartition("/")
    if scope.endswith("vars"):  # the reader left it under its position
        return _BY_POSITION.get((kind, name), f"vars/{name}")
    name = name.lstrip("_")
    if name == "depthwise_kernel" and kind.startswith("Depthwise"):
        return "kernel"
    if kind == "Normalization":
        return name.removeprefix("adapt_")
    return "vector_u" if name == "sn_u" else name


def _share_between_models(layers: list[Definition]) -> None:
    """Keras 3 stores the weights of a layer that nested models share at only one of its places."""
    filled: dict[tuple[str, str], list[Definition]] = {}
    for layer in layers:
        if layer.weights:
            filled.setdefault((layer.name, layer.kind), []).append(layer)
    for layer in layers:
        twins = filled.get((layer.name, layer.kind), [])
        if not layer.weights and len({frozenset(twin.weights.values()) for twin in twins}) == 1:
            for own, twin in zip(layer.walk(), twins[0].walk(), strict=False):
                own.weights = twin.weights


def _fits(layer: Definition) -> bool:
    main, settings = _main_weight(layer), layer.settings
    if not main or (layer.version < (2, 0) and any(name.startswith("U_") for name in layer.weights)):
        return True
    if main not in layer.weights:
        return False
    shape = layer.weights[main].shape
    if layer.kind == "Dense":
        return shape[-1:] == (settings["units"],) and ("bias" in layer.weights) == settings["use_bias"]
    if layer.kind in _GATES:
        return shape == (settings["units"], settings["units"] * _GATES[layer.kind])
    return True
