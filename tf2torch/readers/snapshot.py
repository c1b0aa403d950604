"""Keep a Checkpoint to the version of its files that was opened.

Tensors are read long after their offsets were, and a training run may save over the source in between.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from tf2torch.checkpoint import Checkpoint, Storage
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError

_CLOCK_TICK_NS = 10_000_000  # a file's times can lag the clock by this much


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int  # gives away a copy that restores the modification time


Snapshot = dict[Path, Stamp]
_expected: ContextVar[Snapshot | None] = ContextVar("expected", default=None)


def stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def changed_error(path: object) -> SourceError:
    return SourceError(
        f"{path} has changed since it was opened: it was replaced, rewritten or cut off. "
        "Try again when nothing is writing to it, or work on a copy."
    )


def require_unchanged(path: Path, file: FileIO) -> None:
    """Call it after reading: a write sets a file's times before it sets its bytes."""
    snapshot = _expected.get()
    if snapshot is not None:
        found = stamp(os.fstat(file.fileno()))
        if snapshot.setdefault(path.absolute(), found) != found:
            raise changed_error(path)


def open_pinned(open_checkpoint: Callable[[], Checkpoint]) -> Checkpoint:
    """Open a source so that reading a tensor fails if a file that holds it has changed."""
    began = time.time_ns() - _CLOCK_TICK_NS
    checkpoint = open_checkpoint()  # only this tells which files the source has
    snapshot = Snapshot()
    for path in checkpoint.files:
        with suppress(OSError):  # readers also list files that may or may not lie beside a source
            snapshot[path.absolute()] = stamp(path.stat())
    if any(max(found.modified, found.changed) >= began for found in snapshot.values()):
        checkpoint.close()  # its listing may be of an earlier version than the snapshot
        checkpoint = open_checkpoint()
    for tensor in checkpoint.tensors.values():
        tensor.storage = PinnedStorage(tensor.storage, snapshot)
    return checkpoint


@dataclass(slots=True)
class PinnedStorage:
    """Only the files that a read opens are compared, so a thousand shards cost no more than one."""

    inner: Storage
    snapshot: Snapshot

    @property
    def checksum(self) -> Any:
        return getattr(self.inner, "checksum", None)

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Within this, each file that is read is compared with the snapshot."""
        token = _expected.set(self.snapshot)
        try:
            yield
        finally:
            _expected.reset(token)

    def read(self, box: Box, out: Array) -> None:
        with self.expecting():
            self.inner.read(box, out)

    def verify(self) -> None:
        with self.expecting():
            self.inner.verify()
