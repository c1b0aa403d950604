"""Move trained weights from TensorFlow to PyTorch.

    weights = tf2torch.read("ckpt/").as_dict()
    tf2torch.migrate("ckpt/", "centernet.yaml", "centernet.safetensors")
    tf2torch.load_into(model, "ckpt/", "centernet.yaml")

The names in `__all__`, `tf2torch.nn` and `tf2torch.models` are public. Every other module is internal.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tf2torch.common.errors import CheckError, MappingError, SourceError, Tf2TorchError
from tf2torch.common.moved_modules import MovedModules

if TYPE_CHECKING:
    from tf2torch.api.infer_mapping import infer_mapping
    from tf2torch.api.load_into import load_into
    from tf2torch.api.load_optimizer import load_optimizer
    from tf2torch.api.migrate import migrate
    from tf2torch.api.port import port
    from tf2torch.api.read import read
    from tf2torch.api.record import record
    from tf2torch.api.summary import Summary
    from tf2torch.api.verify import verify
    from tf2torch.checkpoint import Checkpoint
    from tf2torch.inference.result import Inference
    from tf2torch.optimizers.hooks import resume_exactly
    from tf2torch.verification.report import Report

__version__ = "0.1.0"
__all__ = [
    "CheckError",
    "Checkpoint",
    "Inference",
    "MappingError",
    "Report",
    "SourceError",
    "Summary",
    "Tf2TorchError",
    "infer_mapping",
    "load_into",
    "load_optimizer",
    "migrate",
    "port",
    "read",
    "record",
    "resume_exactly",
    "verify",
]

sys.meta_path.append(MovedModules())

# Imported on first use, so that each command pays only for what it runs.
_HOMES = {
    "Checkpoint": "checkpoint",
    "Inference": "inference.result",
    "infer_mapping": "api.infer_mapping",
    "Report": "verification.report",
    "verify": "api.verify",
    "Summary": "api.summary",
    "load_into": "api.load_into",
    "load_optimizer": "api.load_optimizer",
    "resume_exactly": "optimizers.hooks",
    "migrate": "api.migrate",
    "port": "api.port",
    "read": "api.read",
    "record": "api.record",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tf2torch' has no attribute {name!r}")
    return getattr(import_module(f"tf2torch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
