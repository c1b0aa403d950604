"""Copy the few parts of `tf2torch.nn` that a model uses, so that it runs without tf2torch."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from tf2torch.codegen.rendering.formatting import formatted
from tf2torch.codegen.syntax import names_in
from tf2torch.graph.core import post_order

LAYERS_MODULE = "tf_layers"
LAYERS_FILE = f"{LAYERS_MODULE}.py"


class _Definition(NamedTuple):
    text: str
    needs: list[str]
    is_import: bool = False


def layers_file(names: Iterable[str]) -> str:
    definitions, seen = _definitions(), set[str]()

    def needs(name: str) -> list[str]:
        return [other for other in definitions[name].needs if other in definitions]

    used = [definitions[name] for root in sorted(names) for name in post_order(root, needs, seen)]
    imports = [definition.text for definition in used if definition.is_import]
    rest = [definition.text for definition in used if not definition.is_import]
    header = (
        '"""What TensorFlow computes differently from torch\'s own layers."""\n\nfrom __future__ import annotations\n'
    )
    return formatted("\n".join([header, *imports, "", *rest]) + "\n", sort_imports=True)


def vendored_names() -> list[str]:
    return list(_definitions())


@cache
def _definitions() -> dict[str, _Definition]:
    """By name. The files of `nn` are joined into one, so a name must mean the same in all of them."""
    found: dict[str, _Definition] = {}
    paths = (path for path in (files("tf2torch") / "nn").iterdir() if path.name.endswith(".py"))
    for path in paths:
        if path.name != "__init__.py":
            text = path.read_text(encoding="utf-8")
            for statement in ast.parse(text).body:
                for name, definition in _defined_by(statement, text.splitlines()).items():
                    assert found.setdefault(name, definition) == definition, f"tf2torch.nn has two meanings of {name}"
    return found


def _defined_by(statement: ast.stmt, lines: list[str]) -> dict[str, _Definition]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        home = statement.module or "" if isinstance(statement, ast.ImportFrom) else ""
        if home.startswith(("tf2torch", "__future__")):
            return {}
        start = f"from {home} import" if home else "import"
        return {
            alias.asname or alias.name: _Definition(f"{start} {ast.unparse(alias)}", [], True)
            for alias in statement.names
        }
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        name, first = statement.name, min(node.lineno for node in (statement, *statement.decorator_list))
    elif isinstance(statement, ast.Assign | ast.AnnAssign):
        name, first = next(names_in(statement)), statement.lineno
    else:
        return {}
    return {name: _Definition("\n".join(lines[first - 1 : statement.end_lineno]), list(names_in(statement)))}
