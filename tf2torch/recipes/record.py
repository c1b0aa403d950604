"""The record of one kind of layer. It names torch's classes, and so needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from tf2torch.common.boxes import Shape
from tf2torch.common.specs import Spec
from tf2torch.plan import build
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import StoredLayer, Weights

Family = Literal["plain", "batch_norm", "recurrent", "preprocessing"]
Options = dict[str, Any]  # a rule's `with`
Settings = Mapping[str, Any]  # a layer's config, as Keras 3 spells it
Shapes = Mapping[str, Shape]  # of the tensors that a recipe writes, by torch's names


class Axes(NamedTuple):
    """The main weight's axes in each framework: `i` for inputs, `o` for outputs, and `...` for the window."""

    tensorflow: str
    torch: str

    def pattern(self, rank: int) -> str:
        """The `rearrange` pattern from TensorFlow's layout to torch's, for up to three spatial axes."""
        window = list("dhw"[5 - rank :])
        return " -> ".join(" ".join(_spelled(side, window)) for side in self)

    def order(self, rank: int) -> tuple[int, ...]:
        """For each of torch's axes, the one of TensorFlow's that it is."""
        return _order(self, rank)

    def to_torch(self, kernel: Expr) -> Expr:
        return build.permute(kernel, self.order(kernel.ndim))

    @property
    def output_axis(self) -> int:
        """Where torch keeps the outputs."""
        return self.torch.split().index("o")


@cache
def _order(axes: Axes, rank: int) -> tuple[int, ...]:
    stored, wanted = (_spelled(side, [str(axis) for axis in range(rank - 2)]) for side in axes)
    return tuple(map(stored.index, wanted))


def _spelled(side: str, window: list[str]) -> list[str]:
    return [axis for name in side.split() for axis in (window if name == "..." else [name])]


class Sublayer(NamedTuple):
    role: str
    module: str  # torch's usual name for it
    scopes: tuple[str, ...] = ()  # its spellings in the source, unless its weights lie in the layer itself


class Constructor(NamedTuple):
    """A call that makes a torch module, such as `nn.Linear(3, 4, bias=False)`."""

    module: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Recipe(NamedTuple):
    name: str
    convert: Callable[..., Weights]  # takes the stored layer, and the rule's `with` as keyword arguments
    # The Keras classes that it serves, parted by spaces, and their variables in stored order.
    # `NAME?SETTING` is there only if the setting is true.
    keras: Mapping[str, tuple[str, ...]]
    spellings: tuple[str, ...] = ()  # of its own weights
    axes: Axes | None = None  # None unless it has a kernel
    sublayers: tuple[Sublayer, ...] = ()
    family: Family = "plain"  # only layers of one family are paired

    modules: tuple[str, ...] = ()  # the torch classes that hold it
    also_in: tuple[str, ...] = ()  # those that are meant for another kind, and can hold it too
    channels_first: bool = False  # its modules take the channels on axis 1
    is_one_op: bool = False  # its modules apply their weights and do nothing else

    options: Mapping[str, Spec] = MappingProxyType({})
    variants: Sequence[Options] = ({},)  # the options that inference tries
    variants_for: Callable[[StoredLayer, Any], Sequence[Options]] | None = None  # where the torch module narrows them
    # Where several recipes write the same values, these choose the one that says more.
    named: str = ""  # a pattern that the lower-case names of its layers and classes tend to contain
    shown_by: Callable[[StoredLayer, Any], bool] | None = None  # takes the torch module too, or None

    # Makes the module for a layer. Raises Misfit where no one module computes it. Activations are not its part.
    build: Callable[[Settings, Shapes], Constructor] | None = None


RECORDS: dict[str, Recipe] = {}  # readers take it from `registry`, which fills it


def recipe(name: str, **fields: Any) -> Callable[[Callable[..., Weights]], Callable[..., Weights]]:
    """Register a conversion, with the other fields of its `Recipe`."""

    def register(convert: Callable[..., Weights]) -> Callable[..., Weights]:
        RECORDS[name] = Recipe(name, convert, **fields)
        return convert

    return register


def torch_classes(cls: type) -> set[str]:
    """Its bases in torch.nn and tf2torch.nn, spelled as `nn.Linear` or `tf2torch.nn.PReLU`."""
    bases = ((".".join(base.__module__.split(".")[:2]), base.__name__) for base in cls.__mro__)
    return {f"{home.removeprefix('torch.')}.{name}" for home, name in bases if home in ("torch.nn", "tf2torch.nn")}


def is_a(module: object, classes: Sequence[str]) -> bool:
    return not torch_classes(type(module)).isdisjoint(classes)
