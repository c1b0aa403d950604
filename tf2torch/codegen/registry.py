"""The converters, each with the settings that it knows. Any other setting is refused."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tf2torch.graph import Layer, Node

if TYPE_CHECKING:
    from tf2torch.codegen.builder import Builder
    from tf2torch.codegen.values import Term

_Convert = TypeVar("_Convert", bound="Callable[[Builder, Any], Term | Sequence[Term]]")

# These do not change what a layer computes, or the builder sees to them. Keras saves LoRA merged.
_OF_ANY_LAYER = re.compile(r"name|trainable|dtype|batch_shape|lora_(rank|alpha)|\w+_(regularizer|constraint)")
# Types, counts of operands and hints for devices.
_OF_ANY_OP = re.compile(r"_\w+|TI?[a-z_]*|N|U|use_cudnn_on_gpu|grad_[abxy]|trainable|\w+_(regularizer|constraint)")


class Unsupported(Exception):
    """A node cannot be translated. The message completes "conv1 (Conv2D): ", and has no full stop."""


@dataclass(frozen=True)
class Converter:
    convert: Callable[[Builder, Any], Term | Sequence[Term]]
    settings: frozenset[str]
    only: Mapping[str, Any]  # settings that it translates at this value alone
    arguments: frozenset[str] = frozenset()  # the keywords of a layer's call
    keeps_mask: bool = False  # its outputs have the mask of its first input

    def check(self, node: Node) -> None:
        common = _OF_ANY_LAYER if isinstance(node, Layer) else _OF_ANY_OP
        unknown = {
            name: value
            for name, value in node.attrs.items()
            if not self.settings & {name, "*"} and not common.fullmatch(name) and not self._is_default(name, value)
        }
        if isinstance(node, Layer):
            unknown |= {
                name: value
                for name, value in node.kwargs.items()
                if name not in self.arguments and value is not None and not self._is_default(name, value)
            }
        if unknown:
            listed = ", ".join(f"{name}={value!r:.40}" for name, value in unknown.items())
            raise Unsupported(f"there is no translation of {listed}")

    def _is_default(self, name: str, value: Any) -> bool:
        return name in self.only and bool(self.only[name] == value)


CUSTOM = "*"  # the kind under which the converter of custom layers is registered
LAYERS: dict[str, Converter] = {}
OPS: dict[str, Converter] = {}


def layer(
    kinds: str,
    settings: str = "",
    *,
    only: Mapping[str, Any] | None = None,
    arguments: str = "",
    keeps_mask: bool = False,
) -> Callable[[_Convert], _Convert]:
    """Register a converter of Keras layers. Names are parted by spaces, and `#` in a kind stands for 1, 2 and 3.

    The setting `*` takes all of them, for a layer that does nothing at inference.
    """

    def register(convert: _Convert) -> _Convert:
        known = frozenset(settings.split()), only or {}, frozenset(arguments.split())
        _register(LAYERS, kinds, Converter(convert, *known, keeps_mask))
        return convert

    return register


def op(kinds: str, attrs: str = "", *, only: Mapping[str, Any] | None = None) -> Callable[[_Convert], _Convert]:
    """Register a converter of TensorFlow ops."""

    def register(convert: _Convert) -> _Convert:
        _register(OPS, kinds, Converter(convert, frozenset(attrs.split()), only or {}))
        return convert

    return register


def converter_of(node: Node, takes_strings: bool = False) -> Converter:
    """A kind that numbers have too is registered for strings as `strings.KIND`."""
    if isinstance(node, Layer) and node.is_custom:
        return LAYERS[CUSTOM]
    if "_from_" in str(node.attrs.get("dtype")):
        raise Unsupported("its weights are quantised. Port the float model")
    table = LAYERS if isinstance(node, Layer) else OPS
    found = table.get(f"strings.{node.kind}" if takes_strings else node.kind) or table.get(node.kind)
    if found is None:
        raise Unsupported(f"there is no translation of this {'layer' if isinstance(node, Layer) else 'op'}")
    found.check(node)
    return found


def _register(table: dict[str, Converter], kinds: str, converter: Converter) -> None:
    for kind in dict.fromkeys(name.replace("#", rank) for name in kinds.split() for rank in "123"):
        assert kind not in table, f"{kind} has two converters"
        table[kind] = converter
