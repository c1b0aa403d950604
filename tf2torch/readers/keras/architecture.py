"""Find the `.json` from `model.to_json` that describes a file of weights, and each weight's layer in a config."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tf2torch.checkpoint import Tensor
from tf2torch.errors import SourceError
from tf2torch.readers.keras.config import LayerConfig, parse_config
from tf2torch.readers.keras.faults import check_json_size, parse_object, reading
from tf2torch.readers.keras.weight_names import is_known_class
from tf2torch.text import printable, some

_COUNTER = re.compile(r"(_\d+)+$")
_RECURRENT = re.compile(r"simple_rnn|gru|lstm|conv_lstm[123]d|cu_dnn(gru|lstm)")
_ALWAYS_WEIGHTED = re.compile(r"dense|(depthwise_|separable_)?conv[123]d(_transpose)?|embedding|batch_normalization")
_GATES = {"lstm": 4, "cu_dnnlstm": 4, "lstm_cell": 4, "gru": 3, "cu_dnngru": 3, "gru_cell": 3, "simple_rnn": 1}
_HEAD = 4096


class StoredLayers(NamedTuple):
    """A file's top layers, in order, those without weights too."""

    weights: dict[str, list[Tensor]]
    by_class: bool = False  # they are called `dense`, `dense_1` and so on, whatever their own names
    own_names: frozenset[str] = frozenset()  # where such a file stores those as well


def read_architecture(path: Path) -> dict[str, Any]:
    with reading(path):
        check_json_size(path, path.stat().st_size)
        config = parse_object(path, path.read_bytes())
    model = parse_config(config)
    if not model or not model.members:
        raise SourceError(f"{path} lists no layers of a Keras model. Name a file that `model.to_json` wrote.")
    if "module" in config:
        config.setdefault("keras_version", "3")  # earlier versions state theirs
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
    members = _members(parse_config(config), stored.by_class)
    weighted = [name for name, tensors in stored.weights.items() if tensors]
    pairs = _pairs(members, stored)
    if pairs is None:
        expected = [name for name, layer in members.items() if _has_weights(layer)]
        return printable(f"its layers with weights are {some(expected) or 'none'}, and those stored {some(weighted)}")
    paired = set(pairs.values())
    unpaired = (layer for layer in members.values() if layer not in paired and not layer.repeated)
    if lacking := [layer.name for layer in unpaired if _has_weights(layer)]:
        return printable(f"no weights are stored for its layer {some(lacking)}")
    if not stored.by_class and list(pairs.values()) != [layer for layer in members.values() if layer in paired]:
        return "it lists the layers in another order"
    held: dict[LayerConfig, list[Tensor]] = {}
    for tensor, layer in layers_of(config, stored):
        held.setdefault(layer, []).append(tensor)
    for layer, tensors in held.items():
        if layer.built_in and not _sizes_fit(layer, tensors):
            shapes = some(str(tensor.shape) for tensor in tensors)
            return printable(f"the settings of its layer {layer.name} do not give the stored shapes, {shapes}")
    return ""


def layers_of(config: dict[str, Any], stored: StoredLayers) -> Iterator[tuple[Tensor, LayerConfig]]:
    """Each weight with the innermost layer that the config has for it, where that can be told."""
    for name, top in (_pairs(_members(parse_config(config), stored.by_class), stored) or {}).items():
        for tensor in stored.weights[name]:
            scopes = ("/" + tensor.key.replace("\\", "/")).partition(f"/{name}/")[2].split("/")[:-1]
            if layer := _innermost(top, scopes, stored.by_class):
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


def _members(model: LayerConfig | None, by_class: bool) -> dict[str, LayerConfig]:
    """A model's layers, under the names that its file of weights gives them."""
    members, seen = {}, Counter[str]()
    for layer in model.members if model else ():
        numbered = f"{layer.kind}_{seen[layer.kind]}" if seen[layer.kind] else layer.kind
        members[numbered if by_class else layer.name] = layer
        seen[layer.kind] += 1
    return members


def _pairs(members: dict[str, LayerConfig], stored: StoredLayers) -> dict[str, LayerConfig] | None:
    """By name, or else in order as Keras loads them: a model that was built twice has other counters."""
    weighted = [name for name, tensors in stored.weights.items() if tensors]
    expected = [layer for layer in members.values() if _has_weights(layer)]
    if members.keys() >= set(weighted) and set(expected) <= {members[name] for name in weighted}:
        return {name: members[name] for name in weighted}
    if not stored.by_class and len(expected) == len(weighted):
        return dict(zip(weighted, expected, strict=True))
    return {name: members[name] for name in weighted} if members.keys() >= set(weighted) else None


def lists_same_layers(config: dict[str, Any], stored: StoredLayers) -> bool:
    """Layers without weights count too, since another activation makes another model."""
    members = _members(parse_config(config), stored.by_class)
    inputs = {_COUNTER.sub("", name) for name, layer in members.items() if layer.kind == "input_layer"}

    def plain(names: Iterable[str]) -> list[str]:
        bare = (_COUNTER.sub("", name) for name in names)
        return sorted(name for name in bare if name not in inputs and "input" not in name)

    own_names = {_COUNTER.sub("", layer.name) for layer in members.values()}
    return plain(members) == plain(stored.weights) and own_names >= set(plain(stored.own_names))


def _has_weights(layer: LayerConfig) -> bool:
    if inner := [*layer.members, *layer.wrapped.values()]:
        return any(map(_has_weights, inner))
    if layer.kind in ("attention", "additive_attention", "normalization"):  # it depends on their settings
        return False
    if layer.kind in ("layer_normalization", "group_normalization"):
        return layer.options.get("scale") is not False or layer.options.get("center") is not False
    return is_known_class(layer.kind) or layer.kind == "multi_head_attention" or bool(_RECURRENT.fullmatch(layer.kind))


def _innermost(layer: LayerConfig, scopes: list[str], by_class: bool) -> LayerConfig | None:
    if layer.wrapped:
        is_backward = any(scope.startswith("backward") for scope in scopes)
        inner = layer.wrapped.get("backward_layer") if is_backward else None
        inner = inner or layer.wrapped.get("layer") or layer.wrapped.get("cell")
        return _innermost(inner, scopes, by_class) if inner else None
    if not layer.members:
        return layer
    members = _members(layer, by_class)
    for at, scope in enumerate(scopes):
        if scope in members:
            return _innermost(members[scope], scopes[at + 1 :], by_class)
    # In `.h5` files, a weight's name skips the models between the outermost and its layer.
    nested = (_innermost(member, scopes, by_class) for member in layer.members if member.is_model and not by_class)
    found = [one for one in nested if one]
    return found[0] if len(found) == 1 else None


def _sizes_fit(layer: LayerConfig, tensors: list[Tensor]) -> bool:
    kind, options, kernel = layer.kind, layer.options, tensors[0].shape
    if not (_ALWAYS_WEIGHTED.fullmatch(kind) or kind in _GATES) or tensors[0].dtype.kind != "float":
        return True
    if kind == "batch_normalization":
        return len(tensors) == 2 + (options.get("scale") is not False) + (options.get("center") is not False)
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
