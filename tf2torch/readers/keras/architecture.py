"""Find the `.json` from `model.to_json` that describes a file of weights, and each weight's layer in a config."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tf2torch.checkpoint import Tensor
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable, some
from tf2torch.readers.keras import named, positional
from tf2torch.readers.keras.config import LayerConfig, parse_config
from tf2torch.readers.keras.faults import reading
from tf2torch.readers.keras.hdf5 import Contents
from tf2torch.readers.keras.weight_names import is_known_class
from tf2torch.readers.manifests import check_json_size, parse_json

_TOP_LAYER = re.compile(r"(?:layers|_layer_checkpoint_dependencies)[/\\]([^/\\]+)")
_COUNTER = re.compile(r"(_\d+)+$")
_RECURRENT = re.compile(r"simple_rnn|gru|lstm|conv_lstm[123]d|cu_dnn(gru|lstm)")
_ALWAYS_WEIGHTED = re.compile(r"dense|(depthwise_|separable_)?conv[123]d(_transpose)?|embedding|batch_normalization")
_GATES = {"lstm": 4, "cu_dnnlstm": 4, "lstm_cell": 4, "gru": 3, "cu_dnngru": 3, "gru_cell": 3, "simple_rnn": 1}
_HEAD = 4096


class StoredLayers(NamedTuple):
    """A file's top layers, in order, those without weights too."""

    weights: dict[str, list[Tensor]]
    by_class: Contents | None = None  # the file, if it calls them `dense`, `dense_1` and so on
    own_names: frozenset[str] = frozenset()  # where such a file stores their own names as well


def stored_layers(contents: Contents) -> StoredLayers:
    layers: dict[str, list[Tensor]] = {}
    if (group := named.weights_group(contents)) is not None:
        for layer in contents.texts(group, "layer_names") or []:
            place = f"{group}/{layer}".strip("/")
            names = contents.texts(place, "weight_names") or []
            keys = ("/".join(filter(None, f"{place}/{name}".split("/"))) for name in names)
            layers[layer] = [contents.tensors[key] for key in keys if key in contents.tensors]
        return StoredLayers(layers)
    own_names = set()
    for key in contents.groups:
        if top := _TOP_LAYER.match(key):
            layers.setdefault(top[1], [])
            if key[top.end() + 1 :] == "vars":
                own_names.add(contents.text(key, "name"))
    for key, tensor in contents.tensors.items():
        if top := _TOP_LAYER.match(key):
            layers.setdefault(top[1], []).append(tensor)
    return StoredLayers(layers, contents, frozenset(own_names - {""}))


def named_as_in_archive(contents: Contents, config: dict[str, Any]) -> list[Tensor]:
    """Copies of a `.weights.h5` file's tensors. Its own paths stay as they are, whatever lies beside it."""
    copies = {key: replace(tensor, path=key) for key, tensor in contents.tensors.items()}
    version = str(config.get("keras_version", ""))
    return positional.name_tensors(contents.label, [replace(contents, tensors=copies)], config, version)[0]


def read_architecture(path: Path) -> dict[str, Any]:
    with reading(path):
        check_json_size(path, path.stat().st_size)
        config = parse_json(path.read_bytes(), path)
    model = parse_config(config)
    if not model or not model.members:
        raise SourceError(f"{path} lists no layers of a Keras model. Name a file that `model.to_json` wrote.")
    if "module" in config:
        config.setdefault("keras_version", "3.x")  # earlier versions state theirs
    return config


def find_architecture(weights: Path, stored: StoredLayers) -> tuple[Path | None, list[str]]:
    """The one file beside the weights that describes them, and why any others were passed over."""
    fitting, notes = {}, []
    for path in sorted(filter(_may_be_architecture, weights.parent.glob("*.[jJ][sS][oO][nN]"))):
        try:
            config = read_architecture(path)
        except SourceError as error:
            notes.append(f"{path.name} was not used: {error}")
            continue
        if fault := misfit(config, stored):
            notes.append(f"{path.name} does not describe {weights.name}, and was not used: {fault}.")
        elif not lists_same_layers(config, stored):
            notes.append(
                f"{path.name} fits the shapes in {weights.name} but lists other layers, and was not used. "
                "If it is their architecture, pass it as --tf-model."
            )
        else:
            fitting[path] = json.dumps(config, sort_keys=True)
    if not fitting:
        return None, notes
    if len(set(fitting.values())) == 1:
        return next(iter(fitting)), []
    if len(namesakes := [path for path in fitting if _are_namesakes(path, weights)]) == 1:
        return namesakes[0], []
    names = some(path.name for path in fitting)
    return None, [f"Several architectures fit {weights.name}, so none was used: {names}. Pass one as --tf-model."]


def _are_namesakes(first: Path, second: Path) -> bool:
    """As `cnn_architecture.json` and `cnn_weights.h5` are."""
    words = (re.findall(r"[^\W_]+", path.stem.lower()) for path in (first, second))
    one, other = (
        [w for w in each if w not in ("weights", "architecture", "arch", "config", "model")] for each in words
    )
    return one == other


def misfit(config: dict[str, Any], stored: StoredLayers) -> str:
    """Why these weights cannot be this model's. Empty if they can."""
    members = _members(config)
    weighted = [name for name, tensors in stored.weights.items() if tensors]
    expected = [layer for layer in members if _has_weights(layer)]
    if stored.by_class:
        kinds = Counter(_COUNTER.sub("", name) for name in weighted)
        needed = Counter(layer.kind for layer in _unshared(members) if _has_weights(layer))
        is_paired = needed <= kinds <= Counter(layer.kind for layer in members)
    else:
        paired = list(_pairs(members, stored).values())
        is_paired = len(paired) == len(weighted) and set(expected) <= set(paired)
        if is_paired and paired != sorted(paired, key=members.index):
            return "it lists the layers in another order"
    if not is_paired:
        names = some(layer.name for layer in expected) or "none"
        return printable(f"its layers with weights are {names}, and those stored {some(weighted)}")
    held: dict[LayerConfig, list[Tensor]] = {}
    for tensor, layer in layers_of(config, stored):
        held.setdefault(layer, []).append(tensor)
    # The reader of numbered variables gives a layer its config only if their sizes agree.
    placed = {layer.name for layer in held}
    if stored.by_class:
        for layer in _descendants(members):
            if _is_checked(layer) and layer.name not in placed:
                return printable(f"the settings of its layer {layer.name} do not give the stored shapes")
    for layer, tensors in held.items():
        if _is_checked(layer) and not _sizes_fit(layer, tensors):
            shapes = some(str(tensor.shape) for tensor in tensors)
            return printable(f"the settings of its layer {layer.name} do not give the stored shapes, {shapes}")
    return ""


def layers_of(config: dict[str, Any], stored: StoredLayers) -> Iterator[tuple[Tensor, LayerConfig]]:
    """Each weight with the innermost layer that the config has for it, where that can be told."""
    if stored.by_class:
        layers = {id(layer.options): layer for layer in _descendants(_members(config))}
        for copy in named_as_in_archive(stored.by_class, config):
            if layer := layers.get(id(copy.settings)):
                yield stored.by_class.tensors[copy.key], layer
        return
    for name, top in _pairs(_members(config), stored).items():
        for tensor in stored.weights[name]:
            if layer := _innermost(top, f"/{tensor.key}".partition(f"/{name}/")[2].split("/")[:-1]):
                yield tensor, layer


def _may_be_architecture(path: Path) -> bool:
    try:
        if path.name.startswith(".") or not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_HEAD)
    except OSError:
        return False
    return b'"class_name"' in head and b'"config"' in head and b'"modelTopology"' not in head


def _members(config: dict[str, Any]) -> list[LayerConfig]:
    model = parse_config(config)
    return model.members if model else []


def _descendants(layers: Iterable[LayerConfig]) -> Iterator[LayerConfig]:
    for layer in layers:
        yield layer
        yield from _descendants([*layer.members, *layer.wrapped.values()])


def _unshared(members: list[LayerConfig]) -> list[LayerConfig]:
    """A layer with a namesake in a nested model may be stored there alone."""
    names = Counter(layer.name for layer in _descendants(members))
    return [layer for layer in members if names[layer.name] == 1]


def _pairs(members: list[LayerConfig], stored: StoredLayers) -> dict[str, LayerConfig]:
    """By name, or else in order as Keras loads them: a model that was built twice has other counters."""
    weighted = [name for name, tensors in stored.weights.items() if tensors]
    by_name = {layer.name: layer for layer in members}
    pairs = {name: by_name[name] for name in weighted if name in by_name}
    expected = [layer for layer in members if _has_weights(layer)]
    if len(pairs) < len(weighted) == len(expected):
        return dict(zip(weighted, expected, strict=True))
    return pairs


def lists_same_layers(config: dict[str, Any], stored: StoredLayers) -> bool:
    """Layers without weights count too, since another activation makes another model."""
    members = _members(config)
    inputs = {layer.name for layer in members if layer.kind == "input_layer"}

    def plain(names: Iterable[str]) -> Counter[str]:
        return Counter(_COUNTER.sub("", name) for name in names if name not in inputs and "input" not in name)

    names = plain(layer.name for layer in members)
    if not stored.by_class:
        return names == plain(stored.weights)
    once = plain(layer.kind for layer in _unshared(members))
    return once <= plain(stored.weights) <= plain(layer.kind for layer in members) and plain(stored.own_names) <= names


def _has_weights(layer: LayerConfig) -> bool:
    if inner := [*layer.members, *layer.wrapped.values()]:
        return any(map(_has_weights, inner))
    if layer.kind in ("attention", "additive_attention", "normalization"):  # it depends on their settings
        return False
    if layer.kind in ("layer_normalization", "group_normalization"):
        return layer.options.get("scale") is not False or layer.options.get("center") is not False
    return is_known_class(layer.kind) or layer.kind == "multi_head_attention" or bool(_RECURRENT.fullmatch(layer.kind))


def _innermost(layer: LayerConfig, scopes: list[str]) -> LayerConfig | None:
    if layer.wrapped:
        is_backward = any(scope.startswith("backward") for scope in scopes)
        inner = layer.wrapped.get("backward_layer") if is_backward else None
        inner = inner or layer.wrapped.get("layer") or layer.wrapped.get("cell")
        return _innermost(inner, scopes) if inner else None
    if not layer.members:
        return layer
    members = {member.name: member for member in layer.members}
    for at, scope in enumerate(scopes):
        if scope in members:
            return _innermost(members[scope], scopes[at + 1 :])
    # A weight's name skips the models between the outermost and its layer.
    found = [one for member in layer.members if member.is_model and (one := _innermost(member, scopes))]
    return found[0] if len(found) == 1 else None


def _is_checked(layer: LayerConfig) -> bool:
    return layer.built_in and (bool(_ALWAYS_WEIGHTED.fullmatch(layer.kind)) or layer.kind in _GATES)


def _sizes_fit(layer: LayerConfig, tensors: list[Tensor]) -> bool:
    kind, options, kernel = layer.kind, layer.options, tensors[0].shape
    if tensors[0].dtype.kind != "float":  # quantised, and perhaps packed
        return True
    if kind == "batch_normalization":
        affine = [name for name in ("scale", "center") if options.get(name) is not False]
        return bool(options.get("renorm")) or len(tensors) == 2 + len(affine)
    if kind == "embedding":
        return kernel == (options.get("input_dim"), options.get("output_dim"))
    units, window = options.get("units"), options.get("kernel_size")
    if kind in _GATES:
        return not isinstance(units, int) or any(tensor.shape == (units, units * _GATES[kind]) for tensor in tensors)
    if "use_bias" in options and options["use_bias"] != any(len(tensor.shape) == 1 for tensor in tensors):
        return False
    if isinstance(window, list) and list(kernel[:-2]) != window:
        return False
    width = units if kind == "dense" else options.get("filters")
    if not isinstance(width, int) or kind.startswith("depthwise"):
        return True
    axis = -2 if kind.endswith("transpose") else -1
    return any(len(tensor.shape) > 1 and tensor.shape[axis] == width for tensor in tensors)
