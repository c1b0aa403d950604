"""A Plan says how each output tensor is made, and is built from shapes alone."""

from __future__ import annotations

from dataclasses import dataclass, field

from tf2torch.checkpoint import Tensor
from tf2torch.plan.expr import Expr


@dataclass(slots=True)
class Remarks:
    """What a recipe has to say about a layer, besides its tensors."""

    notes: list[str] = field(default_factory=list)
    settings: dict[str, tuple[object, str]] = field(default_factory=dict)  # what the module must have, and the fix
    absorbed: list[Tensor] = field(default_factory=list)  # folded in, so they must not be written as well


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes much longer to make
class Target:
    key: str
    value: Expr
    where: str = ""  # the rule's file and line
    steps: tuple[str, ...] = ()  # the recipe and ops, as the mapping words them
    layer: str = ""  # the recipe, if one made it
    source: str = ""  # the path that the rule matched
    supplied: bool = False  # a neutral value that a recipe adds because torch usually wants it
    remarks: Remarks | None = None
    plain: Expr | None = None  # the weight that torch computes, if this is only a part of it, as in weight norm

    @property
    def origin(self) -> str:
        return ", ".join(tensor.path for tensor in self.value.sources()) or "a constant"


@dataclass
class Plan:
    targets: dict[str, Target] = field(default_factory=dict)
    mapped: list[Tensor] = field(default_factory=list)
    ignored: list[Tensor] = field(default_factory=list)
    set_aside: list[Tensor] = field(default_factory=list)  # not weights, and not asked for
    layout: str = ""
    target: str = ""  # the torch model that loads the result, and the settings that must match
    ties: list[tuple[str, str]] = field(default_factory=list)  # keys whose values must prove equal
    notes: list[str] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(target.value.nbytes for target in self.targets.values())
