"""Find the tensors in whatever was passed to `torch.save`."""

from __future__ import annotations

from typing import Any

from tf2torch.checkpoint import Role
from tf2torch.readers.pickles.arrays import array_of, is_scalar
from tf2torch.readers.pickles.inert import Call, Name
from tf2torch.readers.pickles.walk import Item, Route, Walk, is_torch_tensor

_WRAPPERS = ("state_dict", "model_state_dict", "model", "module", "net")
_TRAINER_STATE = frozenset({"callbacks", "loops", "lr_schedulers", "hyper_parameters", "rng_state", "scaler"})
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class Contents(Walk):
    def __init__(self, root: Any, steps: int) -> None:
        super().__init__(steps)
        self.visit(root, ())
        self.wrapper = self._find_wrapper(root)

    def _find_wrapper(self, root: Any) -> str | None:
        """The entry that holds the state dict, where the file is a dict around one."""
        tops = {item.route[0] for item in self.items if item.route and item.role == "weight"}
        if not isinstance(root, dict) or any(len(item.route) == 1 for item in self.items if item.role == "weight"):
            return "state_dict" if isinstance(root, dict) and isinstance(root.get("state_dict"), dict) else None
        return next(iter(tops)) if len(tops) == 1 else next((name for name in _WRAPPERS if name in tops), None)

    def visit_container(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...], route: Route, role: Role) -> None:
        if not isinstance(value, dict):
            super().visit_container(value, route, role)
            return
        if "param_groups" in value:
            role = "optimizer"
        for key, inner in value.items():
            is_state = not route and key in _TRAINER_STATE and "state_dict" in value
            self.visit(inner, (*route, str(key)), "state" if is_state else role)

    def visit_call(self, call: Call, route: Route, role: Role) -> None:
        match call:
            case Call(name, (Call() as data, *_)) if name.startswith("torch._utils._rebuild_parameter"):
                self.visit(data, route, role)
            case Call("torch._tensor._rebuild_from_type_v2", (Name(inner), _, tuple(arguments), _)):
                self.visit(Call(inner, arguments), route, role)
            case _ if is_torch_tensor(call):
                self.items.append(Item(route, call, role))
            case _ if not is_scalar(call) and (array := array_of(call)):  # scalars here are scores and counts
                found = len(self.items)
                self.visit_array(array, route, role)
                if len(self.items) == found:  # it holds only Python's own objects
                    self.items.append(Item(route, array, role))
            case Call(state={"_parameters": dict(), "_modules": dict()} as state):
                self.foreign[call.name] = None
                self._visit_module(state, route, role)
            case _:
                super().visit_call(call, route, role)

    def _visit_module(self, state: dict[Any, Any], route: Route, role: Role) -> None:
        transient = state.get("_non_persistent_buffers_set")
        names = transient.arguments[0] if isinstance(transient, Call) and transient.arguments else transient
        names = names if isinstance(names, list) else []
        self.spend(len(names))
        unsaved = {name for name in names if isinstance(name, str)}
        for part in (state.get(name) for name in _MODULE_PARTS):
            if isinstance(part, dict):
                for key, inner in part.items():
                    self.visit(inner, (*route, str(key)), "state" if key in unsaved else role)
