"""One checksum over many tensors, as a zip keeps for the HDF5 file inside a `.keras`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from tf2torch.checkpoint import Storage
from tf2torch.common import crcs
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array
from tf2torch.readers.storage import RawStorage, checksum_error, opened, read_summed, sum_range

_WORTH_JOINING = 256 * 1024  # fewer bytes are quicker to read again

_postponed: ContextVar[PostponedChecks | None] = ContextVar("postponed", default=None)


class SharedChecksum:
    def __init__(self, path: Path, start: int, size: int, crc: crcs.Crc, expected: int) -> None:
        self._path, self._start, self._end = path, start, start + size
        self._crc, self._expected = crc, expected
        self._lock = Lock()
        self._summed: dict[int, tuple[int, int]] = {}  # from an offset to the size and the CRC of what was read there
        self.passed = False

    def read(self, offset: int, out: memoryview) -> None:
        """Read bytes that it covers, which `verify` then need not read again."""
        with opened(self._path) as file:
            found = read_summed(file, offset, out, self._crc)
        with self._lock:
            self._summed[offset] = len(out), found

    def verify(self) -> None:
        with self._lock:
            if self.passed:
                return
            summed, self._summed = self._summed, {}
            at, total = self._start, 0
            with opened(self._path) as file:
                for offset, (size, found) in sorted(summed.items()):
                    if at <= offset <= self._end - size:
                        total = sum_range(file, at, offset - at, self._crc, total)
                        at, total = offset + size, crcs.joined(self._crc, total, found, size)
                if sum_range(file, at, self._end - at, self._crc, total) != self._expected:
                    raise checksum_error(self._path)
            self.passed = True


class PostponedChecks:
    """Lets tensors be read before their shared checksum is known to match, which saves a pass over the file.

    Nothing may be kept of what was read until `verify` has passed.
    """

    def __init__(self) -> None:
        self.owed: dict[SharedChecksum, Context] = {}  # the context says which version of the file is meant

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Applies to this thread."""
        token = _postponed.set(self)
        try:
            yield
        finally:
            _postponed.reset(token)

    def verify(self) -> None:
        for checksum, context in self.owed.items():
            context.run(checksum.verify)


@dataclass(slots=True)
class CoveredStorage:
    """The first read of any tensor checks all that the checksum covers, unless that is postponed."""

    inner: Storage
    shared: SharedChecksum

    def read(self, box: Box, out: Array) -> None:
        inner, postponed = self.inner, _postponed.get()
        if postponed is None or self.shared.passed or not isinstance(inner, RawStorage):
            self.shared.verify()
        else:
            postponed.owed[self.shared] = copy_context()
            if out.shape == inner.shape and out.nbytes >= _WORTH_JOINING and not (inner.big_endian or inner.checksum):
                self.shared.read(inner.offset, out.reshape(-1).view("u1").data)
                return
        inner.read(box, out)

    def verify(self) -> None:
        self.shared.verify()
        self.inner.verify()
