"""Import an optional dependency, or say how to install it."""

import os
from importlib import import_module
from types import ModuleType

from tf2torch.common.errors import Tf2TorchError

_EXTRAS = {"torch": "torch", "tensorflow": "tf", "tf_keras": "tf"}


def require(module: str, purpose: str) -> ModuleType:
    if _EXTRAS.get(module) == "tf":
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        return import_module(module)
    except ImportError as error:
        package = module.replace("_", "-")
        if error.name != module:
            raise Tf2TorchError(f"{purpose} needs {package}, which fails to import: {error}") from error
        extra = f" (the extra tf2torch[{_EXTRAS[module]}])" if module in _EXTRAS else ""
        raise Tf2TorchError(f"{purpose} needs {package}{extra}. Run: pip install {package}") from error
