"""Read many small tensors at once. A call to the system costs more than moving one of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import FileIO
from operator import itemgetter

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError
from tf2torch.readers.snapshot import PinnedStorage
from tf2torch.readers.storage import RawStorage, checksum_error, opened, read_exactly

_GAP = 4096  # a smaller gap between two tensors is read along with them

_Place = tuple[int, int, Tensor, RawStorage]  # with the offsets at which it starts and ends


def read_together(tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
    """Each tensor's values, checked as `Tensor.read` checks them."""
    tensors = list(tensors)
    files: dict[tuple[int, int], list[_Place]] = defaultdict(list)
    for tensor in tensors:
        pinned = tensor.storage
        if type(pinned) is PinnedStorage and type(raw := pinned.inner) is RawStorage and not raw.big_endian:
            files[id(raw.path), id(pinned.snapshot)].append((raw.offset, raw.offset + tensor.nbytes, tensor, raw))
    arrays: dict[Tensor, Array] = {}
    for places in files.values():
        with suppress(SourceError):  # they are then read one by one, so that the error names its tensor
            arrays.update(_read_file(sorted(places, key=itemgetter(0))))
    arrays.update({tensor: tensor.read() for tensor in tensors if tensor not in arrays})
    return arrays


def _read_file(places: list[_Place]) -> list[tuple[Tensor, Array]]:
    _, _, first, raw = places[0]
    assert isinstance(first.storage, PinnedStorage)
    with first.storage.expecting(), opened(raw.path) as file:
        return [found for run in _neighbours(places) for found in _read_run(file, *run)]


def _neighbours(places: list[_Place]) -> Iterator[tuple[list[_Place], int]]:
    """Runs of places, and where each run ends."""
    first, reach = 0, places[0][0]
    for at, (start, end, _, _) in enumerate(places):
        if start > reach + _GAP:
            yield places[first:at], reach
            first = at
        if end > reach:
            reach = end
    yield places[first:], reach


def _read_run(file: FileIO, places: list[_Place], reach: int) -> Iterator[tuple[Tensor, Array]]:
    base = places[0][0]
    data = memoryview(bytearray(reach - base))
    read_exactly(file, base, data)
    for start, end, tensor, raw in places:
        own = data[start - base : end - base]
        if raw.checksum and raw.checksum[0](own, 0) != raw.checksum[1]:
            raise checksum_error(raw.path)
        yield tensor, np.ndarray(tensor.shape, tensor.dtype.numpy, own)
