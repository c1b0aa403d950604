"""Recipes: one record for each kind of layer, which is the one home of what differs between the frameworks.

The records load on first use, since a reader that only needs `spellings` must not wait for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf2torch.recipes.layer import Misfit, StoredLayer, Supplied
    from tf2torch.recipes.registry import RECIPES

__all__ = ["RECIPES", "Misfit", "StoredLayer", "Supplied"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'registry' if name == 'RECIPES' else 'layer'}"), name)
