"""The constructors of a class's members. What differs between its instances becomes its parameters."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tf2torch.codegen.rendering.tree import Block, BlockClass, Chain, Tree, module_class
from tf2torch.codegen.syntax import Code, as_code, call, code, source
from tf2torch.codegen.translation import Member

# Torch's defaults, so that a convolution with a stride and one without can be the same member of a class.
_DEFAULTS: dict[str, dict[str, Any]] = {
    r"(Same)?Conv(Transpose)?\dd": {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "bias": True},
    r"SeparableConv\dd": {"stride": 1, "dilation": 1, "depth_multiplier": 1, "bias": True},
    "Linear": {"bias": True},
}
_POSITIONAL = {
    r".*Conv.*": ("in_channels", "channels", "kernel_size", "stride"),
    "Linear": ("in_features", "features"),
    "Embedding": ("num_embeddings", "features"),
    "GroupNorm": ("groups", "channels"),
    r"(Layer|RMS)Norm": ("features",),
    r".*Norm.*|PReLU": ("channels",),
    r".*Pool.*": ("kernel_size", "stride"),
    r".*Pad.*": ("padding",),
    r".*Dropout.*": ("dropout",),
    r".*(LSTM|GRU|RNN).*": ("in_features", "hidden_size"),
    r".*Attention": ("features", "heads"),
}
_WIDTH = re.compile(r"\w*(channels|features|size|groups)(_\d+)?")


@dataclass
class Construction:
    """A call, with a name for each argument. The first `positional` of them are passed by position."""

    function: Code
    arguments: dict[str, Code]
    positional: int
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def as_call(self) -> Code:
        items = list(self.arguments.items())
        keywords = {
            name: value
            for name, value in items[self.positional :]
            if name not in self.defaults or source(value) != repr(self.defaults[name])
        }
        return call(self.function, *(value for _, value in items[: self.positional]), **keywords)


@dataclass
class ClassPlan:
    name: str
    parameters: dict[str, list[Code]] = field(default_factory=dict)  # with each instance's value
    defaults: dict[str, Any] = field(default_factory=dict)
    constructors: list[Code] = field(default_factory=list)  # of its members, in terms of its parameters


def signature_of(member: Member) -> Hashable:
    """What members must share to be one attribute of a class."""
    if not isinstance(member.constructor, ast.Call):
        return member.kind, source(member.constructor)
    made = _construction(member)
    return member.kind, member.frozen, source(made.function), made.positional, tuple(made.arguments)


def _construction(member: Member) -> Construction:
    made, name = member.constructor, module_class(member)
    assert isinstance(made, ast.Call)
    known = next((names for pattern, names in _POSITIONAL.items() if re.fullmatch(pattern, name)), ())
    defaults = next((values for pattern, values in _DEFAULTS.items() if re.fullmatch(pattern, name)), {})
    names = [*known, *(f"size_{number}" for number in range(len(made.args)))]
    arguments = dict(zip(names, made.args, strict=False))
    keywords = {key: as_code(value) for key, value in defaults.items() if key not in arguments}
    keywords |= {str(keyword.arg): keyword.value for keyword in made.keywords}
    return Construction(made.func, arguments | keywords, len(arguments), defaults)


class Constructors:
    def __init__(self, tree: Tree, class_names: Mapping[BlockClass, str]) -> None:
        self._tree, self._class_names = tree, class_names
        self.plans: dict[BlockClass, ClassPlan] = {}  # each after the classes that it uses
        self.of_root = [self._constructor([member], ClassPlan("")) for member in tree.members_of(tree.root)]

    def _plan(self, cls: BlockClass) -> ClassPlan:
        if cls not in self.plans:
            plan = ClassPlan(self._class_names[cls])
            slots = zip(*(self._tree.children(block) for block in cls.instances), strict=True)
            plan.constructors = [self._constructor(slot, plan) for slot in slots]
            plan.parameters = dict(sorted(plan.parameters.items(), key=lambda item: item[0] in plan.defaults))
            self.plans[cls] = plan
        return self.plans[cls]

    def _constructor(self, slot: Sequence[Member], plan: ClassPlan) -> Code:
        """`slot` has the member of each instance."""
        first = slot[0]
        if isinstance(first, Chain):
            items = zip(*map(self._tree.children, slot), strict=True)
            listed = _with_repeats([self._constructor(item, plan) for item in items])
            if first.container == "nn.Sequential":
                return call(first.container, *listed)
            alone = listed[0].value if len(listed) == 1 and isinstance(listed[0], ast.Starred) else listed
            return call(first.container, alone)
        if not isinstance(first, Block) and not isinstance(first.constructor, ast.Call):
            return first.constructor
        made = [self._construction(member) for member in slot]
        arguments = {
            name: _in_parameters(name, [one.arguments[name] for one in made], plan, made[0].defaults)
            for name in made[0].arguments
        }
        return Construction(made[0].function, arguments, made[0].positional, made[0].defaults).as_call()

    def _construction(self, member: Member) -> Construction:
        if not isinstance(member, Block):
            return _construction(member)
        plan, at = self._plan(member.of), member.of.instances.index(member)
        arguments = {name: values[at] for name, values in plan.parameters.items()}
        positional = next((n for n, name in enumerate(arguments) if not _WIDTH.fullmatch(name)), len(arguments))
        return Construction(
            code(plan.name), arguments, min(positional, len(arguments) - len(plan.defaults)), plan.defaults
        )


def _in_parameters(name: str, values: list[Code], plan: ClassPlan, defaults: Mapping[str, Any]) -> Code:
    """An argument as a literal, or in terms of a parameter, which is added if none serves."""
    texts = list(map(source, values))
    if len(set(texts)) == 1:
        return values[0]
    for other, known in plan.parameters.items():
        is_kin = other.startswith(name) or (_WIDTH.fullmatch(name) and _WIDTH.fullmatch(other))
        if is_kin and texts == list(map(source, known)):
            return code(other)
    for other, known in plan.parameters.items():
        if derived := _derived(name, _integers(values), other, _integers(known)):
            return derived
    choices = [name, *(["out_" + name] if name in ("channels", "features") else [])]
    choices += [f"{name}_{number}" for number in range(2, len(plan.parameters) + 3)]
    chosen = next(choice for choice in choices if choice not in plan.parameters)
    plan.parameters[chosen] = values
    if name in defaults and repr(defaults[name]) in texts:
        plan.defaults[chosen] = defaults[name]
    return code(chosen)


def _derived(name: str, wanted: list[int], other: str, known: list[int]) -> Code | None:
    if not wanted or not known or 0 in known:
        return None
    pairs = list(zip(wanted, known, strict=True))
    if name.startswith("padding") and other.startswith("kernel_size"):
        return code(f"{other} // 2") if all(a == b // 2 for a, b in pairs) else None
    if not all(re.search("channels|features|groups", one) for one in (name, other)) or 0 in wanted:
        return None
    if all(a == b * (wanted[0] // known[0]) for a, b in pairs):
        return code(f"factor * {other}", factor=wanted[0] // known[0])
    if all(b == a * (known[0] // wanted[0]) for a, b in pairs):
        return code(f"{other} // factor", factor=known[0] // wanted[0])
    return None


def _integers(values: Sequence[Code]) -> list[int]:
    """Empty unless they all are."""
    numbers = [value.value for value in values if isinstance(value, ast.Constant) and type(value.value) is int]
    return numbers if len(numbers) == len(values) else []


def _with_repeats(calls: list[Code]) -> list[Code]:
    """Write calls that are equal, or whose numbers grow in equal steps, as one generator."""
    written, start = [], 0
    while start < len(calls):
        stop, item = start + 1, None
        while stop < len(calls) and (longer := _progression(calls[start : stop + 1])):
            stop, item = stop + 1, longer
        uses_index = item is not None and source(item) != source(calls[start])
        if item is None or (uses_index and stop - start < 3):
            written.append(calls[start])
            start += 1
            continue
        index = code("i" if uses_index else "_")
        generator = code("(item for index in range(number))", item=item, index=index, number=stop - start)
        written.append(ast.Starred(generator, ast.Load()))
        start = stop
    return written


def _progression(calls: Sequence[Code]) -> Code | None:
    """The call number `i`."""
    made = [one for one in calls if isinstance(one, ast.Call)]
    if len({(source(one.func), *map(source, one.keywords)) for one in made}) > 1:
        return None
    arguments = []
    for column in zip(*(one.args for one in made), strict=True):
        numbers = _integers(column)
        if len(set(map(source, column))) == 1:
            arguments.append(column[0])
        elif numbers and all(n == numbers[0] + i * (numbers[1] - numbers[0]) for i, n in enumerate(numbers)):
            sign, step = "+" if numbers[1] > numbers[0] else "-", abs(numbers[1] - numbers[0])
            arguments.append(code(f"first {sign} step * i", first=numbers[0], step=step))
        else:
            return None
    return ast.Call(made[0].func, arguments, made[0].keywords)
