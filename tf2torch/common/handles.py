"""Files are opened for each read or write: threads then share no position, and any number of shards works."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from io import FileIO
from pathlib import Path

_KEPT = 16


class _Local(threading.local):
    files: dict[tuple[Path, str], FileIO] | None = None


_local = _Local()


def handle(path: Path, mode: str = "r") -> AbstractContextManager[FileIO]:
    """Seek before using it."""
    files = _local.files
    if files is None:
        return FileIO(path, mode)
    file = files.get((path, mode))
    if file is None:
        if len(files) == _KEPT:
            files.pop(next(iter(files))).close()
        file = files[path, mode] = FileIO(path, mode)
    return nullcontext(file)


@contextmanager
def kept_open() -> Iterator[None]:
    """Within this, the thread reuses its latest handles. Opening a file costs more than moving a small tensor."""
    files = _local.files = dict[tuple[Path, str], FileIO]()
    try:
        yield
    finally:
        _local.files = None
        for file in files.values():
            file.close()
