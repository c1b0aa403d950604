"""Pickles name a class by its module, so the modules that once held our results and errors can still be imported."""

from __future__ import annotations

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "errors": "common.errors",
    "infer": None,  # only a parent
    "infer.proposal": "inference.proposal",
    "infer.result": "inference.result",
    "ranks": None,
    "ranks.team": "distributed.team",
    "reports": "verification.report",
    "summary": "api.summary",
    "tracing": None,
    "tracing.trace": "common.errors",  # for NothingToRun
}


class MovedModules:
    """An import finder and loader. It comes last, so Python asks it only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inside = name.partition(".")
        if package != "tf2torch" or inside not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if home := _MOVED[module.__name__.partition(".")[2]]:
            names = vars(import_module(f"tf2torch.{home}"))
            vars(module).update({name: value for name, value in names.items() if isinstance(value, type)})
