"""Import and run the user's own code, and report its failures without a traceback."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import did_you_mean


def find_object(spec: str) -> Any:
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise Tf2TorchError(f"{spec} does not name a model. Write package.module:name or file.py:name.")
    with users_code(f"Importing {location}"):
        module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [known for known in vars(module) if not known.startswith("_")]
        raise Tf2TorchError(f"{location} has no `{name}`. {did_you_mean(name, names)}") from None


@contextmanager
def users_code(doing: str, hint_for_type_error: str = "") -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results
            yield
    except Tf2TorchError:
        raise
    except (Exception, SystemExit) as error:
        hint = hint_for_type_error if isinstance(error, TypeError) else ""
        raise Tf2TorchError(f"{doing} failed with {type(error).__name__}: {str(error).rstrip('.')}.{hint}") from error


def _import_module(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")  # as under `python -m`, which an installed command does not get
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = Path(os.path.expanduser(path))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Tf2TorchError(f"{path} does not exist.")
    sys.path.insert(0, str(path.resolve().parent))  # as when the file is run: it may import its neighbours
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
