"""The verb `read`: open a source's tensors."""

import os

from tf2torch.api.keywords import log, public
from tf2torch.checkpoint import Checkpoint
from tf2torch.readers import open_source


@public
def read(source: str | os.PathLike[str] = ".") -> Checkpoint:
    """Open weights in any format: a file, a folder, a checkpoint's prefix, an archive or a URL.

    Tensors are read when they are asked for. Choices and warnings are logged, and kept in `notes`.
    """
    checkpoint = open_source(source)
    log([*checkpoint.notes, *checkpoint.damage], source)
    return checkpoint
