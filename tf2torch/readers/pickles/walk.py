"""Visit all that a pickle holds, within bounds. Each format says what counts as a tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

from tf2torch.checkpoint import Role
from tf2torch.readers.pickles.arrays import StoredArray
from tf2torch.readers.pickles.faults import Malformed
from tf2torch.readers.pickles.inert import Call, Persistent

MAX_NESTING = 100
_HARMLESS = ("builtins.set", "__builtin__.set", "torch.Size", "torch.device", "_codecs.encode")

Route = tuple[str, ...]


class Item(NamedTuple):
    route: Route
    value: Call | StoredArray  # a call is something that torch would rebuild into a tensor
    role: Role


def is_torch_tensor(call: Call) -> bool:
    return "._rebuild_" in call.name or (bool(call.arguments) and isinstance(call.arguments[0], Persistent))


class Walk:
    def __init__(self, steps: int) -> None:
        self.items: list[Item] = []
        self.foreign: dict[str, None] = {}  # classes and functions that the file names
        self._visits_left = 10_000 + 8 * steps  # a pickle can share one list exponentially often
        self._active: set[int] = set()

    def visit(self, value: Any, route: Route, role: Role = "weight") -> None:
        self.spend(1)
        if not isinstance(value, dict | list | tuple | Call) or id(value) in self._active:
            return
        self._active.add(id(value))
        if isinstance(value, Call):
            self.visit_call(value, route, role)
        else:
            self.visit_container(value, route, role)
        self._active.remove(id(value))

    def spend(self, visits: int) -> None:
        self._visits_left -= visits
        if self._visits_left < 0 or len(self._active) > MAX_NESTING:
            raise Malformed(f"its pickle nests over {MAX_NESTING} deep, or repeats itself without measure")

    def visit_container(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...], route: Route, role: Role) -> None:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            self.visit(inner, (*route, str(key)), role)

    def visit_call(self, call: Call, route: Route, role: Role) -> None:
        if call.name not in _HARMLESS:
            self.foreign[call.name] = None
        for part in (call.items, call.state):
            Walk.visit(self, part, route, role)
        Walk.visit(self, call.arguments, (*route, "arguments"), role)

    def visit_array(self, array: StoredArray, route: Route, role: Role) -> None:
        if array.element.is_object:
            self.visit(array.objects(), route, role)
        else:
            self.items.append(Item(route, array, role))
