"""What transformers knows about one of its torch models: its class, and the names in its published files."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.common.user_code import users_code

if TYPE_CHECKING:
    from torch import nn


def is_transformers_model(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def classes_for(model_type: str) -> list[str]:
    """The names of the torch classes that take such a config."""
    transformers = _transformers()
    if model_type not in transformers.CONFIG_MAPPING:
        raise Tf2TorchError(
            f"transformers {transformers.__version__} has no architecture `{model_type}`. "
            "Install a version that has it, or pass --model with a torch model of your own."
        )
    package = sys.modules[transformers.CONFIG_MAPPING[model_type].__module__.rpartition(".")[0]]
    names = [name for name in package.__all__ if re.search(r"Model|For[A-Z]|Encoder|Reader|Backbone", name)]
    kinds = {name: getattr(package, name) for name in names if "pretrained" not in name.lower()}
    return [name for name, kind in kinds.items() if isinstance(kind, type) and hasattr(kind, "from_pretrained")]


def build_empty(name: str, settings: Mapping[str, Any]) -> nn.Module:
    """The model of this class and config. Only its buffers have values, so that any size is cheap."""
    transformers = _transformers()
    with users_code(f"Building transformers' {name} from config.json"), _parameters_on_meta():
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(deepcopy(dict(settings)))
        keep_untied(config, settings)
        model: nn.Module = getattr(transformers, name)(config)
    return model


def keep_untied(config: Any, settings: Mapping[str, Any]) -> None:
    """transformers 5 reads every T5 as tied, and unties it only on finding different values in the weights."""
    if settings.get("tie_word_embeddings") is False:
        config.tie_word_embeddings = False


def published_keys(model: nn.Module) -> dict[str, str]:
    """Each tensor's key in the files of `save_pretrained`. Those stay as they were when modules are renamed."""
    import torch

    tensors = model.state_dict()
    marks = {
        key: torch.empty(tensor.shape, device="meta") for key, tensor in tensors.items() if torch.is_tensor(tensor)
    }
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # transformers 4
        return {key: key for key in marks}
    # A tensor that is only renamed keeps its identity. One that is cut or joined has no key of its own.
    published = {id(mark): key for key, mark in revert_weight_conversion(model, dict(marks)).items()}
    return {key: published.get(id(mark), key) for key, mark in marks.items()}


def key_loader(model: Any) -> Callable[[str], str | None]:
    """Return a function that finds the tensor to which `from_pretrained` would give a published key."""
    tensors = set(model.state_dict())
    prefix, renamings = f"{model.base_model_prefix}.", []
    with suppress(ImportError):  # transformers 4 renames nothing
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]

    def find(published: str) -> str | None:
        renamed = published
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        spellings = (form for key in (renamed, published) for form in (key, key.removeprefix(prefix), prefix + key))
        return next((key for key in spellings if key in tensors), None)

    return find


def _transformers() -> Any:
    require("torch", "A transformers folder without --mapping")
    return require("transformers", "A transformers folder without --mapping")


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    from torch import nn

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield
