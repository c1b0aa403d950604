"""Build the model that a SPEC names: `package.module:name`, `file.py:name` or `hf:NAME_OR_DIR`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.common.user_code import find_object, users_code
from tf2torch.frontends.torch.pretrained import keep_untied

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


def _transformers_factory(spec: str, settings: Mapping[str, Any]) -> Any:
    transformers = require("transformers", "--model hf:")
    with users_code(f"Reading the config of {spec}"):
        config = transformers.AutoConfig.from_pretrained(spec[3:], trust_remote_code=False, **settings)
        written, _ = transformers.PretrainedConfig.get_config_dict(spec[3:])
    keep_untied(config, {**written, **settings})
    if not config.architectures:
        print(f"The config of {spec} names no `architectures`, so the model has no head.", file=sys.stderr)
        return partial(transformers.AutoModel.from_config, config, trust_remote_code=False)
    if not hasattr(transformers, config.architectures[0]):
        raise Tf2TorchError(
            f"transformers has no class {config.architectures[0]}, which the config of {spec} names. "
            """Choose one with --model-args '{"architectures": ["BertModel"]}'."""
        )
    return partial(getattr(transformers, config.architectures[0]), config)
