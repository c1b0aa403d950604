"""The converters. `layers` has a file for each family of Keras' layers, and `ops` one for each of TensorFlow's ops."""

from functools import cache
from importlib import import_module
from pkgutil import walk_packages


@cache
def register_all() -> None:
    for module in walk_packages(__path__, f"{__name__}."):
        import_module(module.name)
