"""The verb `read`: open a source's tensors."""

import os

from tf2torch.api.keywords import log, public
from tf2torch.checkpoint import Checkpoint
from tf2torch.readers import open_source


@public
def read(source: str | os.PathLike[str] = ".") -> Checkpoint:
    """Open weights in any format. Tensors are read when they are asked for.

    Args:
        source: A file, a folder, a checkpoint's prefix, an archive or a URL.

    Returns:
        A mapping from paths to NumPy arrays, which is also a context manager. Its `notes` say what was chosen.

    Raises:
        SourceError: The source is missing, damaged or of no known format.

    Example:
        >>> with tf2torch.read("model.keras") as checkpoint:
        ...     checkpoint.as_dict()["hidden"]["kernel"].shape
        (3, 4)
    """
    checkpoint = open_source(source)
    log([*checkpoint.notes, *checkpoint.damage], source)
    return checkpoint
