"""A file in which every tensor's place is known up front, so that threads can fill it in any order."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from tf2torch.common import boxes
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import CheckError
from tf2torch.common.handles import handle
from tf2torch.common.text import some
from tf2torch.plan import Target

_CHUNK = 512 * 1024


class LaidOutFile:
    """A format sets `offsets` and `size`, and writes all that is not tensor data in `write_frame`."""

    size: int

    def __init__(self, targets: Sequence[Target], name: str, dtypes: Collection[str]) -> None:
        refused = [f"{t.key} ({t.value.dtype})" for t in targets if t.value.dtype.name not in dtypes]
        if refused:
            raise CheckError(f"{name} cannot hold {some(refused)}. Add a `cast` op, or `ignore` its source.")
        self.values = {target.key: target.value for target in targets}
        self.offsets: dict[str, int] = {}

    def write_frame(self) -> None:
        raise NotImplementedError

    @contextmanager
    def writing(self, path: Path) -> Iterator[LaidOutFile]:
        self._path = path
        with FileIO(path, "w") as file:
            _reserve(file, self.size)
        yield self
        self.write_frame()

    def write(self, key: str, box: boxes.Box, values: Array) -> None:
        data, shape = _stored(values).reshape(-1).view("u1").data, self.values[key].shape
        if values.shape == shape:
            self.write_runs(key, [(0, data)])
            return
        length, starts = boxes.run_length(shape, box) * values.itemsize, boxes.run_starts(shape, box)
        self.write_runs(
            key, [(at * values.itemsize, data[n * length : (n + 1) * length]) for n, at in enumerate(starts)]
        )

    def write_runs(self, key: str, runs: Sequence[tuple[int, memoryview]]) -> None:
        """Each run comes with its offset within the tensor."""
        self.write_at([(self.offsets[key] + start, data) for start, data in runs])

    def finish(self, key: str) -> None:
        pass

    def write_whole(self, tensors: Mapping[str, Array]) -> None:
        self.write_at(joined(self.whole_piece(key, _stored(values).tobytes()) for key, values in tensors.items()))

    def whole_piece(self, key: str, data: bytes) -> tuple[int, bytes]:
        """Where to write what, for a tensor that arrives in one piece."""
        return self.offsets[key], data

    def write_at(self, pieces: Iterable[tuple[int, bytes | memoryview]]) -> None:
        with handle(self._path, "r+") as file:
            for offset, data in pieces:
                file.seek(offset)
                rest = memoryview(data)
                while len(rest):
                    rest = rest[file.write(rest) :]

    def written(self, key: str, start: int = 0) -> Iterator[memoryview]:
        """A finished tensor's bytes, for a checksum. Tiles arrive in any order, so they are read back."""
        left = self.values[key].nbytes - start
        buffer = memoryview(bytearray(min(left, _CHUNK)))
        with FileIO(self._path) as file:
            file.seek(self.offsets[key] + start)
            while left and (done := file.readinto(buffer[:left])):
                left -= done
                yield buffer[:done]


def joined(pieces: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    """Merge small pieces that follow one another in the file, so that they take one write."""
    run: list[bytes] = []
    start = end = 0
    for offset, data in pieces:
        if offset != end or end - start > _CHUNK:
            if run:
                yield start, b"".join(run)
            run, start = [], offset
        run.append(data)
        end = offset + len(data)
    if run:
        yield start, b"".join(run)


def _stored(values: Array) -> Array:
    return values.byteswap() if sys.byteorder == "big" else values


def _reserve(file: FileIO, size: int) -> None:
    """Find a full disk now, not minutes from now. Writing into reserved blocks is faster too."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
    file.truncate(size)
