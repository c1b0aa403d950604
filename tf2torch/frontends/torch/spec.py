"""Build the model that a SPEC names: `package.module:name`, `file.py:name` or `hf:NAME_OR_DIR`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.common.text import did_you_mean

if TYPE_CHECKING:
    from torch import nn

Arguments = Mapping[str, Any] | Sequence[Any] | None


def build_model(spec: str, arguments: Arguments = None, *, shapes_only: bool = False) -> nn.Module:
    torch = require("torch", "--model")
    positional, named = ((), arguments) if isinstance(arguments, Mapping) else (arguments or (), {})
    if spec.startswith("hf:"):
        found: Any = _transformers_factory(spec, named)
        positional, named = (), {}
    else:
        found = find_object(spec)
    model = None
    if isinstance(found, torch.nn.Module) or not callable(found):
        if arguments:
            raise Tf2TorchError(f"{spec} is not a class or a function, so --model-args has no use.")
        model = found
    elif shapes_only:
        # On the meta device a model of any size is free. Not every constructor works there.
        with suppress(Exception), torch.device("meta"), redirect_stdout(sys.stderr):
            model = found(*positional, **named)
    if model is None and callable(found):
        with users_code(f"Calling {spec}", " Give its arguments with --model-args JSON."):
            model = found(*positional, **named)
    if not isinstance(model, torch.nn.Module):
        raise Tf2TorchError(f"{spec} gives a {type(model).__name__}, not a torch.nn.Module.")
    built: nn.Module = model
    return built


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


def _transformers_factory(spec: str, settings: Mapping[str, Any]) -> Any:
    transformers = require("transformers", "--model hf:")
    with users_code(f"Reading the config of {spec}"):
        config = transformers.AutoConfig.from_pretrained(spec[3:], trust_remote_code=False, **settings)
        written, _ = transformers.PretrainedConfig.get_config_dict(spec[3:])
    # transformers 5 reads every T5 as tied, and unties it only on finding different values in the weights.
    if {**written, **settings}.get("tie_word_embeddings") is False:
        config.tie_word_embeddings = False
    if not config.architectures:
        print(f"The config of {spec} names no `architectures`, so the model has no head.", file=sys.stderr)
        return partial(transformers.AutoModel.from_config, config, trust_remote_code=False)
    if not hasattr(transformers, config.architectures[0]):
        raise Tf2TorchError(
            f"transformers has no class {config.architectures[0]}, which the config of {spec} names. "
            """Choose one with --model-args '{"architectures": ["BertModel"]}'."""
        )
    return partial(getattr(transformers, config.architectures[0]), config)
