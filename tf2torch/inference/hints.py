"""A hint FROM=TO says that the source's weights under FROM belong to the torch keys under TO."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import nearest
from tf2torch.inference.layers import SourceLayer, TargetLayer

_MAX_NAMES_COMPARED = 5000


class Hint(NamedTuple):
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}={self.target}"

    def resolve(
        self, checkpoint: Checkpoint, weights: Collection[tuple[str, Tensor]], keys: Collection[str], holder: str
    ) -> tuple[frozenset[Tensor], frozenset[str]]:
        """Those of the weights and keys that the hint names. Raises Tf2TorchError if a side names none.

        `weights` pairs each weight with its layer's name, and `holder` says what has the keys.
        """
        nodes = (namespace.find(checkpoint.split(self.source)) for namespace in checkpoint.namespaces())
        at_path = next((set(held) for node in nodes if node and (held := node.tensors())), set())
        tensors = {tensor for _, tensor in weights if tensor in at_path}
        tensors = tensors or {tensor for name, tensor in weights if _is_under(name, self.source, checkpoint.separator)}
        if not tensors:
            raise self._names_nothing(self.source, "source", [name for name, _ in weights])
        named_keys = [key for key in keys if _is_under(key, self.target, ".")]
        if not named_keys:
            raise self._names_nothing(self.target, holder, [*(key.rpartition(".")[0] for key in keys), *keys])
        return frozenset(tensors), frozenset(named_keys)

    def _names_nothing(self, wrong: str, side: str, names: list[str]) -> Tf2TorchError:
        close = nearest(wrong, list(dict.fromkeys(names))[:_MAX_NAMES_COMPARED])
        advice = f"Nearest: {', '.join(close)}" if close else "`tf2torch tree` lists the names."
        return Tf2TorchError(f"In the hint {self}, the {side} has no weights at {wrong}. {advice}")


def parse_hints(given: str | Iterable[str] | Mapping[str, str]) -> list[Hint]:
    texts = [f"{a}={b}" for a, b in given.items()] if isinstance(given, Mapping) else given
    hints = []
    for text in [texts] if isinstance(texts, str) else texts:
        source, _, target = (side.strip().strip("/.") for side in str(text).rpartition("="))
        if not source or not target:
            raise Tf2TorchError(f"The hint {text} is not of the form FROM=TO, as in head/dense_1=heads.size.")
        hints.append(Hint(source, target))
    return hints


def mark_hinted(
    hints: Sequence[Hint], checkpoint: Checkpoint, sources: Sequence[SourceLayer], targets: Sequence[TargetLayer]
) -> None:
    """Give each layer the numbers of the hints that name it. Only layers with the same numbers can pair."""
    weights = [(layer.name, tensor) for layer in sources for tensor in layer.tensors.values()]
    all_keys = [key for layer in targets for key in layer.members]
    for number, hint in enumerate(hints):
        tensors, keys = hint.resolve(checkpoint, weights, all_keys, "torch model")
        # The name that `map` shows for a layer wins over a path that is spelled the same.
        theirs = [layer for layer in sources if _is_under(layer.name, hint.source, checkpoint.separator)]
        theirs = theirs or [layer for layer in sources if not tensors.isdisjoint(layer.tensors.values())]
        for layer in (*theirs, *(layer for layer in targets if not keys.isdisjoint(layer.members))):
            layer.hints += (number,)


def _is_under(name: str, scope: str, separator: str) -> bool:
    return (name + separator).startswith(scope + separator)
