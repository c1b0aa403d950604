"""The `.h5` layout of Keras 1 and 2: one group for each layer, which lists its weights by name."""

import re
from collections import Counter

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.optimizer import StoredOptimizer
from tf2torch.common.errors import SourceError
from tf2torch.common.text import some
from tf2torch.readers.copies import mark_copy, same_bytes
from tf2torch.readers.keras.config import LayerConfig, parse_config
from tf2torch.readers.keras.faults import corrupt
from tf2torch.readers.keras.hdf5 import Contents
from tf2torch.readers.keras.slots import link_early_slots, link_named_slots, named_optimizer
from tf2torch.readers.keras.theano import mark_kernels
from tf2torch.readers.keras.weight_names import is_known_class
from tf2torch.readers.layer_names import add_wrapper_aliases, plain_names
from tf2torch.readers.manifests import parse_json
from tf2torch.readers.name_roles import role_of_model_variable

_OWN_WEIGHTS = "top_level_model_weights"
_OPTIMIZER = "optimizer_weights/"
_KERAS1_NAME = re.compile(
    r"([^/]+?)_([WUb](?:_[ifcozrh]|_carry)?|gamma|beta|running_mean|running_std|alphas|(?:depth|point)wise_kernel)"
)
_MODERN_NAMES = {
    "W": "kernel", "U": "recurrent_kernel", "b": "bias", "alphas": "alpha",
    "running_mean": "moving_mean", "running_std": "moving_variance",
}  # fmt: skip
_KERAS1_NOTE = (
    "This is a Keras 1 file: _W, _b and _running_std are listed as kernel, bias and moving_variance, with their "
    "values as stored."
)


def weights_group(contents: Contents) -> str | None:
    return next((key for key in ("", "model_weights") if contents.texts(key, "layer_names") is not None), None)


def name_tensors(contents: Contents, group: str) -> tuple[list[Tensor], list[str], list[StoredOptimizer]]:
    notes: list[str] = []
    configs = _layer_configs(contents, notes)
    keras1 = (contents.text(group, "keras_version") or contents.text("", "keras_version") or "1").startswith("1")
    weights: list[tuple[str, Tensor]] = []
    has_keras1_names = False  # other programs leave the version out too
    for layer in dict.fromkeys([*(contents.texts(group, "layer_names") or []), _OWN_WEIGHTS]):
        if tensor := contents.tensors.get("/".join(filter(None, layer.split("/")))):
            tensor.path = tensor.name = _bare(layer)  # transformers' shards list variables in place of layers
            weights.append((tensor.path, tensor))
            continue
        stored = _listed(contents, f"{group}/{layer}".strip("/"), required=layer != _OWN_WEIGHTS)
        names = [_modernise(name, configs.get(layer)) if keras1 else name for name, _ in stored]
        has_keras1_names |= names != [name for name, _ in stored]
        paths = names if layer == _OWN_WEIGHTS else _paths(layer, names, configs.get(layer))
        for (name, tensor), path in zip(stored, paths, strict=True):
            tensor.path = tensor.name = path
            tensor.aliases = (name,) if "/" in name and name != path else ()
            tensor.role = role_of_model_variable(tensor)
        weights += stored
    _keep_paths_apart([tensor for _, tensor in weights])
    notes += _set_aside_shared_copies(weights)

    listed = dict.fromkeys(tensor for _, tensor in weights)
    rest = [tensor for tensor in contents.tensors.values() if tensor not in listed]
    slots = {_bare(t.key.removeprefix(_OPTIMIZER)): t for t in rest if t.key.startswith(_OPTIMIZER)}
    for name, tensor in slots.items():
        tensor.path, tensor.role = _OPTIMIZER + name, "optimizer"
    with_copies = [(name, tensor) for name, tensor in weights if tensor.role == "weight" or tensor.owner]
    weights = [(name, tensor) for name, tensor in weights if tensor.role == "weight"]
    link_named_slots(slots, weights)
    oddities = [_KERAS1_NOTE] if has_keras1_names else []
    if (theano := _by_theano(contents, group, has_keras1_names)) or has_keras1_names:
        oddities += mark_kernels({t: _configs_around(t, configs) for _, t in with_copies}, has_keras1_names, theano)
    if oddities:
        notes.append(" ".join(oddities))
    add_wrapper_aliases([(tensor.path, tensor) for _, tensor in weights])
    if strays := [tensor.key for tensor in rest if tensor.role not in ("optimizer", "ema")]:
        notes.append(f"No layer lists {some(strays)}. These datasets keep their stored keys.")
    if not listed and not rest:
        raise SourceError(f"{contents.label} holds no weights. Build or train the model before saving it.")
    return [*listed, *rest], notes, [_optimizer(contents, slots, with_copies, configs)] if slots else []


def _by_theano(contents: Contents, group: str, keras1: bool) -> bool:
    """Keras 1 records no backend, but only TensorFlow ends a variable's name in `:0`."""
    if backend := contents.text(group, "backend") or contents.text("", "backend"):
        return backend == "theano"
    return keras1 and not any(key != _bare(key) for key in contents.tensors)


def _optimizer(
    contents: Contents, slots: dict[str, Tensor], weights: list[tuple[str, Tensor]], configs: dict[str, LayerConfig]
) -> StoredOptimizer:
    stored = named_optimizer(slots, _optimizer_config(contents))
    if stored.config and not stored.slots and stored.scalars.keys().isdisjoint(("iter", "iteration")):
        listed = [slots.get(_bare(name)) for name in contents.texts(_OPTIMIZER[:-1], "weight_names") or []]
        if set(listed) == set(slots.values()):
            frozen = {tensor for _, tensor in weights if _is_frozen(tensor, configs)}
            version = contents.text("", "keras_version") or "1"
            link_early_slots(stored, list(filter(None, listed)), weights, frozen, version)
    return stored


def _is_frozen(weight: Tensor, configs: dict[str, LayerConfig]) -> bool:
    return any(config.options.get("trainable") is False for config in _configs_around(weight, configs))


def _configs_around(weight: Tensor, configs: dict[str, LayerConfig]) -> list[LayerConfig]:
    """Those of the models, wrappers and the layer that hold it, from the outside in."""
    found = []
    for name in weight.path.split("/")[:-1]:
        if config := configs.get(name):
            found += [config, *filter(None, [config.wrapped.get("layer")])]
            configs = {member.name: member for member in found[-1].members}
    return found


def _optimizer_config(contents: Contents) -> object:
    try:
        return parse_json(contents.text("", "training_config") or "{}", "training_config").get("optimizer_config")
    except SourceError:
        return None


def _layer_configs(contents: Contents, notes: list[str]) -> dict[str, LayerConfig]:
    text = contents.text("", "model_config")
    try:
        model = parse_config(parse_json(text, "model_config")) if text else None
    except SourceError:
        notes.append("The model's config cannot be read, so paths come from the weights' names alone.")
        return {}
    return {layer.name: layer for layer in model.members} if model else {}


def _bare(name: str) -> str:
    return re.sub(r":\d+$", "", name)


def _listed(contents: Contents, group: str, required: bool) -> list[tuple[str, Tensor]]:
    if required and group not in contents.groups:
        raise corrupt(contents.label, f"it lists the layer {group}, but does not hold it")
    listed = []
    for name in contents.texts(group, "weight_names") or []:
        key = "/".join(filter(None, f"{group}/{name}".split("/")))
        if key not in contents.tensors:
            raise corrupt(contents.label, f"it lists the weight {key}, but does not hold it")
        listed.append((_bare(name), contents.tensors[key]))
    return listed


def _modernise(name: str, config: LayerConfig | None) -> str:
    found = _KERAS1_NAME.fullmatch(name)
    if not found:
        return name
    layer, weight = found.groups()
    if weight == "W" and re.fullmatch(r"embedding(_\d+)?", config.kind if config else layer):
        return f"{layer}/embeddings"
    return f"{layer}/{_MODERN_NAMES.get(weight, weight)}"


def _paths(layer: str, names: list[str], config: LayerConfig | None) -> list[str]:
    inner = _without_own_scope(layer, names, config)
    wrapped = config.wrapped.get("layer") if config and config.kind == "time_distributed" else None
    if wrapped and wrapped.name:
        inner = _without_own_scope(wrapped.name, inner, wrapped)
    return plain_names([f"{layer}/{name}" for name in inner])


def _without_own_scope(layer: str, names: list[str], config: LayerConfig | None) -> list[str]:
    """Cut each name after the layer's scope, which TensorFlow may have numbered or put inside a model's."""
    if config and is_known_class(config.kind) and len({name.rpartition("/")[0] for name in names}) == 1:
        return [name.rpartition("/")[2] for name in names]  # whatever it was called when it was built
    members = {member.name for member in config.members} if config and config.is_model else set()
    own = re.compile(rf"(?:.*?/)??{re.escape(layer)}(?:_\d+)*/")
    scopes = [found[0] if (found := own.match(name)) else "" for name in names]
    if len(set(scopes)) > 1:  # `block_1` and `block_2` inside `block` are layers of their own
        scopes = [scope if f"/{scope}".endswith(f"/{layer}/") else "" for scope in scopes]
    return [
        name if scope[:-1] in members and name.count("/") == 1 else name.removeprefix(scope)
        for name, scope in zip(names, scopes, strict=True)
    ]


def _keep_paths_apart(weights: list[Tensor]) -> None:
    uses = Counter(tensor.path for tensor in set(weights))
    for tensor in weights:
        if uses[tensor.path] > 1:
            tensor.path = tensor.key


def _set_aside_shared_copies(weights: list[tuple[str, Tensor]]) -> list[str]:
    """A layer that nested models share is written once for each of them, under one variable name."""
    layers: dict[str, dict[str, dict[str, Tensor]]] = {}
    for name, tensor in weights:
        if scope := name.rpartition("/")[0]:
            layers.setdefault(scope, {}).setdefault(tensor.path.rpartition("/")[0], {})[name] = tensor
    copies = []
    for places in layers.values():
        first, *others = sorted(places, key=lambda place: place.count("/"))
        original = places[first]
        for place in others:
            copy = places[place]
            if copy.keys() == original.keys() and all(same_bytes(copy[name], original[name]) for name in copy):
                copies.append(f"{place} (as {first})")
                for name, tensor in copy.items():
                    mark_copy(tensor, original[name])
    if not copies:
        return []
    return [
        f"Stored twice with the same variable names and bytes, as a shared layer is: {some(copies)}. "
        "The copies have the role `other` and need no rule."
    ]
