"""List the optimizers of any source. What takes further files is read only here, when it is asked for."""

import json
from contextlib import suppress
from copy import copy

from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.optimizer import StoredOptimizer
from tf2torch.common.errors import SourceError
from tf2torch.readers.named_optimizers import find_named_optimizers
from tf2torch.readers.wire import map_file


def find_optimizers(checkpoint: Checkpoint) -> list[StoredOptimizer]:
    if checkpoint.optimizers is None:
        return find_named_optimizers(checkpoint)
    found = [copy(stored) for stored in checkpoint.optimizers]
    for stored in found:
        if stored.name == "optimizer" and not stored.config:
            stored.configure(_saved_model_config(checkpoint))
    return found


def _saved_model_config(checkpoint: Checkpoint) -> object:
    """It only adds settings, and those that are missing get reported."""
    for file in checkpoint.files:
        with suppress(SourceError, ValueError, LookupError, TypeError, RecursionError):
            for entry in map_file(file).every(1) if file.name == "keras_metadata.pb" else ():
                if (route := entry.only(3)) and route.copy() == b"root" and (text := entry.only(5)):
                    return json.loads(text.copy())["training_config"]["optimizer_config"]
    return None
