"""Name layers as a person would: after their weights, or else after the scope of their ops."""

import re
from collections import Counter
from collections.abc import Container, Iterable
from os.path import commonprefix

from tf2torch.graph.core import Graph, Layer

# Scopes that TensorFlow's own functions and containers add.
_INTERNAL = re.compile(
    r"(batchnorm|moments|Tensordot|convolution|Conv\dD|conv\dd|conv\w*_transpose|separable_conv2d|depthwise|einsum"
    r"|Gelu|dropout|Repeat|resize|(Max|Avg)Pool\d[dD]|clip_by_value|embedding_lookup|while|\w*_cell|gates|candidate)(_\d+)?"
)
_MEANINGLESS = re.compile(r"(layer(_with_weights)?-\d+|_?(trainable_)?variables|\d+|(Stateful)?PartitionedCall\w*)?")


def name_layers(graph: Graph, layers: list[Layer]) -> None:
    """Calls of one kind with the same weights get the same origin, and all other layers different ones."""
    shared: dict[object, list[Layer]] = {}
    for layer in layers:
        shared.setdefault((layer.kind, *layer.weights.values()) if layer.weights else layer, []).append(layer)
    paths = {calls[0]: _path(calls[0]) for calls in shared.values()}
    taken = {node.origin for node in graph.nodes.values() if isinstance(node, Layer)}
    counts = Counter([*taken, *(path[-1] for path in paths.values())])
    numbers: Counter[str] = Counter()
    aliases: dict[str, str] = {}

    def unused(base: str, used: Container[str]) -> str:
        name = base
        while name in used:
            numbers[base] += 1
            name = f"{base}_{numbers[base]}"
        return name

    for calls in sorted(shared.values(), key=lambda calls: not calls[0].weights):
        *scope, name = path = paths[calls[0]]
        origin = unused(name if counts[name] == 1 else "/".join(path), taken)
        taken.add(origin)
        for layer in calls:
            outputs = graph.nodes.pop(layer.name).outputs
            layer.name, layer.origin, layer.scope = unused(origin, graph.nodes), origin, "/".join(scope)
            aliases |= dict(zip(outputs, graph.add(layer).outputs, strict=True))
    graph.redirect(aliases)


def _path(layer: Layer) -> list[str]:
    of_ops = _scope([layer.name.rpartition("#")[0]])
    named = (weight for weight in layer.weights.values() if "ReadVariableOp" not in weight.path)  # not by freezing
    of_weights = _scope(weight.name or weight.path for weight in named)
    if of_weights and of_weights[-1] in of_ops:
        return of_ops[: of_ops.index(of_weights[-1]) + 1]
    return of_weights or of_ops or [re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", layer.kind).lower()]


def _scope(names: Iterable[str]) -> list[str]:
    parts = list(commonprefix([name.split("/")[:-1] for name in names]))  # noqa: RUF071
    while len(parts) > 1 and _INTERNAL.fullmatch(parts[-1]) and not _is_own_name(parts):
        parts.pop()
    return [] if not parts or _MEANINGLESS.fullmatch(parts[-1]) else parts


def _is_own_name(parts: list[str]) -> bool:
    """Keras names its layers like some of TensorFlow's scopes, but those lie inside a layer of their kind."""
    return bool(re.match("conv\\d|separable|dropout", parts[-1])) and not re.search(r"conv\dd(_|$)|dropout", parts[-2])
