"""Open a source from a temporary folder that lives as long as its Checkpoint."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import SourceError


def open_staged(label: str, stage_and_open: Callable[[Path], Checkpoint]) -> Checkpoint:
    """In messages, `label` stands for the temporary folder."""
    temporary = tempfile.TemporaryDirectory(prefix="tf2torch-")
    folder = Path(temporary.name)

    def relabel(text: str) -> str:
        return text.replace(str(folder), label)

    try:
        checkpoint = stage_and_open(folder)
    except BaseException as error:
        temporary.cleanup()
        if isinstance(error, SourceError):
            raise SourceError(relabel(str(error))) from None
        if isinstance(error, OSError):
            raise SourceError(
                f"Cannot copy {label} into {folder.parent}: {error.strerror or error}. "
                "Set TMPDIR to a folder with enough room, or unpack it yourself."
            ) from None
        raise
    checkpoint.cleanups.insert(0, temporary.cleanup)
    checkpoint.location = relabel(checkpoint.location)
    checkpoint.notes = [relabel(note) for note in checkpoint.notes]
    checkpoint.damage = [relabel(fault) for fault in checkpoint.damage]
    return checkpoint
