"""`--hint FROM=TO`: what lies under FROM may pair only with what lies under TO."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import nearest
from tf2torch.inference.layers import SourceLayer, TargetLayer

Hint = tuple[str, str]


def parse_hints(given: str | Iterable[str] | Mapping[str, str]) -> list[Hint]:
    texts = [f"{a}={b}" for a, b in given.items()] if isinstance(given, Mapping) else given
    hints = []
    for text in [texts] if isinstance(texts, str) else texts:
        source, _, target = (side.strip().strip("/.") for side in str(text).rpartition("="))
        if not source or not target:
            raise Tf2TorchError(f"The hint {text} is not of the form FROM=TO, as in head/dense_1=heads.size.")
        hints.append((source, target))
    return hints


def mark_hinted(
    hints: Sequence[Hint], checkpoint: Checkpoint, origins: Sequence[SourceLayer], destinations: Sequence[TargetLayer]
) -> None:
    for number, (source, target) in enumerate(hints):
        nodes = (namespace.find(checkpoint.split(source)) for namespace in checkpoint.namespaces())
        held = next((set(tensors) for node in nodes if node and (tensors := node.tensors())), set())
        below = f"{source}{checkpoint.separator}"
        theirs = [layer for layer in origins if f"{layer.name}{checkpoint.separator}".startswith(below)]
        theirs = theirs or [layer for layer in origins if not held.isdisjoint(layer.tensors.values())]
        ours = [layer for layer in destinations if any(f"{key}.".startswith(f"{target}.") for key in layer.members)]
        if not theirs:
            raise _names_nothing(source, target, source, "source", (layer.name for layer in origins))
        if not ours:
            raise _names_nothing(source, target, target, "torch model", (layer.owner for layer in destinations))
        for layer in (*theirs, *ours):
            layer.hints += (number,)


def _names_nothing(source: str, target: str, wrong: str, side: str, names: Iterable[str]) -> Tf2TorchError:
    close = nearest(wrong, list(names)[:5000])
    advice = f"Nearest: {', '.join(close)}" if close else "`tf2torch tree` lists the names."
    return Tf2TorchError(f"In the hint {source}={target}, the {side} has no weights at {wrong}. {advice}")
