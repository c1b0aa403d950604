"""Find the checkpoint's tensor for each variable of a live model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tf2torch.checkpoint import Checkpoint, Node, SourceKind, Tensor
from tf2torch.checkpoint.aliases import escaped
from tf2torch.checkpoint.layouts import mirrored_axes
from tf2torch.checkpoint.lora import is_lora_factor, lora_factors
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import count, some
from tf2torch.importers.tensorflow.by_value import Live, has_value, link_by_value
from tf2torch.importers.tensorflow.cudnn import link_converted
from tf2torch.importers.tensorflow.keras_files import SUFFIXES, named_as
from tf2torch.importers.tensorflow.program import Program, link
from tf2torch.importers.tensorflow.runtime import short_message, tensorflow
from tf2torch.readers.storage import computed

STATE_NOTE = "The states of its stateful recurrent layers started as zeros."
THEANO_PADDING_NOTE = (
    "The model was run by TensorFlow, which may pad a strided `same` convolution on one side only. Theano "
    "padded both, as torch's `padding=kernel_size // 2` does, so compare with outputs that Theano gave."
)
_MAX_ROOT_DEPTH = 3


def is_keras(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "_flatten_layers")


def original_of(checkpoint: Checkpoint, tensor: Tensor) -> Tensor:
    """Some exports store a weight twice, and compute with the copy."""
    return checkpoint.tensors.get(tensor.owner, tensor) if tensor.role == "other" else tensor


def layer_settings(lookup: Callable[[str], Any]) -> dict[str, Any]:
    return {name: value for name in ("momentum", "epsilon") if isinstance(value := lookup(name), float)}


def link_variables(program: Program, checkpoint: Checkpoint, model: Any, variables: dict[str, Any]) -> None:
    """`variables` are TensorFlow's, by their node in the program."""
    owners, states = _survey(model)
    wanted = {}
    for name, variable in variables.items():
        if _key(variable) in states:
            program.notes.append(STATE_NOTE)
        else:
            wanted[name] = Live(variable, owners.get(_key(variable)))
    stored = checkpoint.raw or checkpoint  # a loaded model holds the raw values, not their averages
    if not lora_factors(stored):
        wanted = _without_merged_lora(program, wanted)
    walked = _link_by_structure(stored, model, wanted)
    links, notes = link_by_value(stored, wanted, walked)
    converted = link_converted(stored, wanted, links)
    if _unlinked_floats(wanted, links) and stored.source_kind in SUFFIXES and hasattr(model, "load_weights"):
        with _weights_loaded(model, stored):
            links, notes = link_by_value(stored, wanted, {})
            converted = link_converted(stored, wanted, links)
    if missing := _unlinked_floats(wanted, links):
        raise Tf2TorchError(
            f"Cannot find {count(len(missing), 'variable')} of the model in {checkpoint.location}, by place or by "
            f"value: {some(missing)}. Check that this is the model that was saved there; if so, load those weights "
            "into it before you pass it, or in the function that --tf-model names."
        )
    program.notes += notes
    for name, live in wanted.items():
        node = program.nodes[name]
        if name not in links:  # counters and random seeds
            values = np.asarray(live.variable.numpy())
            node.value = computed(name, values.shape, node.attrs["dtype"], values.copy)
            continue
        tensor = checkpoint.tensors.get(links[name].path, links[name])
        link(node, tensor)
        _convolve_as_theano(program, name, tensor, live.layer)
        if name in converted:
            node.value = computed(tensor.path, converted[name].shape, node.attrs["dtype"], converted[name].copy)
        program.layer_settings[tensor.path] = layer_settings(getattr(live.layer, "__dict__", {}).get)


def _without_merged_lora(program: Program, wanted: dict[str, Live]) -> dict[str, Live]:
    """Keras saves a kernel with its LoRA merged and stores no factors, so these must add nothing."""
    factors = [name for name, live in wanted.items() if is_lora_factor(live.label)]
    for name in factors:
        node, shape = program.nodes[name], tuple(wanted[name].variable.shape)
        node.value = computed(name, shape, node.attrs["dtype"], np.zeros(shape, node.attrs["dtype"].numpy).copy)
    return {name: live for name, live in wanted.items() if name not in factors}


def _key(variable: Any) -> int:
    """Keras wraps variables in several ways, but all share the handle."""
    return id(variable.handle)


def _is_variable(value: Any) -> bool:
    return hasattr(value, "assign") and hasattr(value, "handle")


def _unlinked_floats(wanted: dict[str, Live], links: dict[str, Tensor]) -> list[str]:
    return [live.label for name, live in wanted.items() if name not in links and live.variable.dtype.is_floating]


def _survey(model: Any) -> tuple[dict[int, Any], set[int]]:
    """The layer that owns each variable, and the variables that are recurrent states."""
    tf, owners, states = tensorflow(), {}, set()
    layers = list(model._flatten_layers()) if is_keras(model) else tf.train.TrackableView(model).descendants()
    for layer in layers:
        held = getattr(layer, "__dict__", {})
        lists = ("_trainable_weights", "_non_trainable_weights", "_trainable_variables", "_non_trainable_variables")
        for value in (*held.values(), *(item for name in lists for item in held.get(name) or ())):
            if _is_variable(value):
                owners[_key(value)] = layer
        if getattr(layer, "stateful", False):
            states |= {_key(s) for s in tf.nest.flatten(getattr(layer, "states", None)) if _is_variable(s)}
    return owners, states


def _link_by_structure(checkpoint: Checkpoint, model: Any, wanted: dict[str, Live]) -> dict[str, Tensor]:
    """Walk both object graphs as a restore would, from whichever object the model was saved under."""
    if checkpoint.source_kind not in (SourceKind.TF2_CHECKPOINT, SourceKind.SAVED_MODEL):
        return {}
    names = {_key(live.variable): name for name, live in wanted.items()}
    known_children: dict[int, dict[str, Any]] = {}

    def walk(root: Node) -> dict[str, Tensor]:
        links, pending, seen = {}, [(model, root)], {id(model)}
        for value, node in pending:
            if _is_variable(value):
                if node.tensor and _key(value) in names and node.tensor.shape == tuple(value.shape):
                    links[names[_key(value)]] = original_of(checkpoint, node.tensor)
                continue
            if id(value) not in known_children:
                known_children[id(value)] = tensorflow().train.TrackableView.children(value)
            for name, child in known_children[id(value)].items():
                if id(child) not in seen and (twin := node.children.get(escaped(name))):
                    seen.add(id(child))
                    pending.append((child, twin))
        return links

    level = roots = [next(checkpoint.namespaces())]
    for _ in range(_MAX_ROOT_DEPTH):
        level = [child for node in level for child in node.children.values() if child.children]
        roots = list(dict.fromkeys(roots + level))
        level = list(dict.fromkeys(level))
    found = {root: walk(root) for root in roots}
    most = max(map(len, found.values()))
    best = list({frozenset(links.items()): root for root, links in found.items() if len(links) == most}.values())
    if len(best) > 1:
        best = [r for r in best if all(has_value(wanted[n], t) for n, t in found[r].items())] or best
    if len(best) > 1 and most == len(wanted):
        places = ["/".join(root.route()) or "the root" for root in best]
        raise Tf2TorchError(
            f"The model fits several objects in {checkpoint.location}: {some(places)}. "
            "Restore the one that you mean into the model before you pass it."
        )
    return found[best[0]] if len(best) == 1 else {}


@contextmanager
def _weights_loaded(model: Any, checkpoint: Checkpoint) -> Iterator[None]:
    """Only Keras knows which variable each entry of its weights files belongs to."""
    in_optimizer = getattr(getattr(model, "optimizer", None), "variables", [])
    variables = [*model.variables, *(in_optimizer() if callable(in_optimizer) else in_optimizer)]
    snapshot = [variable.numpy() for variable in variables]
    try:
        try:
            with named_as(checkpoint) as path:
                model.load_weights(path)
        except Exception as error:
            raise Tf2TorchError(
                f"The weights in {checkpoint.location} do not load into the model: {short_message(error)}\n"
                "Build it as it was when they were saved, or load them yourself in the function that --tf-model names."
            ) from error
        yield
    finally:
        for variable, value in zip(variables, snapshot, strict=True):
            variable.assign(value)


def _convolve_as_theano(program: Program, node: str, tensor: Tensor, layer: Any) -> None:
    """Today's Keras loads Theano's kernels still mirrored, so it would compute something else."""
    axes = mirrored_axes(tensor.layout)
    if not axes or not hasattr(layer, "dilation_rate"):  # a locally connected layer is no convolution
        return
    program.nodes[node].value = computed(tensor.path, tensor.shape, tensor.dtype, lambda: np.flip(tensor.read(), axes))
    if getattr(layer, "padding", "") == "same" and max(getattr(layer, "strides", (1,))) > 1:
        program.notes.append(THEANO_PADDING_NOTE)
