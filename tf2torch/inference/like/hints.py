"""What the user's hints allow, favour and vouch for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tf2torch.checkpoint import Tensor
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import nearest
from tf2torch.inference.like.fingerprints import Port, Source, module_of

_MAX_MODULES_OF_A_LAYER = 4  # attention's projections


@dataclass(frozen=True)
class Hint:
    text: str
    tensors: frozenset[Tensor]
    target: str
    keys: frozenset[str]
    is_pair: bool  # it names one tensor or layer on each side, and not a subtree


class Hints:
    def __init__(self, given: Sequence[tuple[str, str]], source: Source, port: Port) -> None:
        self.all = [_resolve(path, target, source, port) for path, target in given]
        self.pairs = [hint for hint in self.all if hint.is_pair]
        self._of_tensor: dict[Tensor, list[Hint]] = {}
        self._fixed: dict[str, set[Tensor]] = {}
        for hint in sorted(self.all, key=lambda hint: len(hint.tensors)):
            for tensor in hint.tensors:
                narrowest = self._of_tensor.setdefault(tensor, [])
                if not narrowest or narrowest[0].tensors == hint.tensors:
                    narrowest.append(hint)
            for key in hint.keys if hint.is_pair else ():
                self._fixed.setdefault(key, set()).update(hint.tensors)

    def favour(self, tensors: Collection[Tensor], key: str) -> bool:
        return any(key in hint.keys for tensor in tensors for hint in self._of_tensor.get(tensor, ()))

    def allow(self, tensors: Collection[Tensor], key: str) -> bool:
        """A subtree stays within its counterpart. A pair's tensors may also be tied to keys elsewhere."""
        if tensors and key in self._fixed and self._fixed[key].isdisjoint(tensors):
            return False
        return all(
            any(hint.is_pair or key in hint.keys for hint in self._of_tensor[tensor])
            for tensor in tensors
            if tensor in self._of_tensor
        )

    def named_for(self, key: str) -> set[Tensor]:
        return self._fixed.get(key, set())

    def vouch(self, tensors: Collection[Tensor], key: str) -> bool:
        return bool(tensors) and self.named_for(key).issuperset(tensors)


def _resolve(path: str, target: str, source: Source, port: Port) -> Hint:
    text, separator = f"{path}={target}", source.checkpoint.separator
    node = source.find("" if path == "." else path.rstrip(separator))
    tensors = frozenset(tensor for tensor in (node.tensors() if node else ()) if tensor in source.layer_of)
    if not tensors:
        close = _nearest(path, [*(layer.scope for layer in source.layers), *source.spellings.values()])
        raise Tf2TorchError(f"The hint {text} names no weight of the source. {close}")
    target = target.rstrip(".")
    keys = frozenset(key for key in port.fingerprints if not target or key == target or key.startswith(f"{target}."))
    if not keys:
        close = _nearest(target, [*port.modules, *port.tensors])
        raise Tf2TorchError(f"The hint {text} names no tensor or module of the port. {close}")
    is_one_layer = len({source.layer_of[tensor] for tensor in tensors}) == 1
    modules = {module_of(key) for key in keys}
    return Hint(
        text, tensors, target, keys, is_one_layer and len(modules) <= min(len(tensors), _MAX_MODULES_OF_A_LAYER)
    )


def _nearest(name: str, names: list[str]) -> str:
    close = nearest(name, names[:5000])
    return f"Nearest: {', '.join(close)}." if close else "`tf2torch tree` lists them."
