"""List an HDF5 file's datasets as tensors, without following anything that leads out of the file."""

from __future__ import annotations

import io
import struct
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import h5py  # type: ignore[import-untyped, unused-ignore]
import numpy as np

from tf2torch.checkpoint import Storage, Tensor
from tf2torch.checkpoint.view import check_tensor_count
from tf2torch.common import boxes
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable
from tf2torch.readers.guards import check_expansion, explain_impostor
from tf2torch.readers.keras.faults import corrupt, cut_off, reading
from tf2torch.readers.storage import RawStorage, UnreadableStorage, opened

_HEAP_SIGNATURE = b"GCOL\x01"
_HEAP_RECORD = struct.Struct("<H6xQ")  # an object's number and size; the heap's header has its size there too


@dataclass(frozen=True)
class Region:
    """Where an HDF5 file lies: a whole file, or a member of a zip."""

    path: Path
    start: int
    size: int
    label: str


class Window(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, region: Region) -> None:
        self._file, self._region, self._position = file, region, 0

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(0, self._region.size - self._position)]
        self._file.seek(self._region.start + self._position)
        done = self._file.readinto(out)
        if bytes(out[: len(_HEAP_SIGNATURE)]) == _HEAP_SIGNATURE:
            self._check_heap(self._position)
        self._position += done
        return done

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._region.size)[whence]
        return self._position

    def _check_heap(self, start: int) -> None:
        """HDF5 loops forever on a heap of strings whose objects' sizes do not lead to its end."""
        at, end = start + _HEAP_RECORD.size, start + self._record(start)[1]
        while at + _HEAP_RECORD.size <= end:
            number, size = self._record(at)
            step = _HEAP_RECORD.size + -(-size // 8) * 8 if number else size  # object 0 is the free space
            if step < _HEAP_RECORD.size or at + step > end:
                raise corrupt(self._region.label, "the heap that holds its names is damaged")
            at += step

    def _record(self, at: int) -> tuple[int, int]:
        if at + _HEAP_RECORD.size > self._region.size:
            raise corrupt(self._region.label, "the heap that holds its names runs past its end")
        self._file.seek(self._region.start + at)
        number, size = _HEAP_RECORD.unpack(self._file.read(_HEAP_RECORD.size))
        return number, size


MAX_DEPTH = 100
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_BYTES = 96


@dataclass
class Contents:
    """Keys have no leading slash, and each tensor's path is still its key."""

    label: str
    groups: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def text(self, group: str, attribute: str) -> str:
        return "".join(self.texts(group, attribute) or [])

    def texts(self, group: str, attribute: str) -> list[str] | None:
        """Keras splits a long attribute into `NAME0`, `NAME1` and so on."""
        if group not in self.groups:
            return None
        with reading(self.label):
            stored = self.groups[group].attrs
            parts = [attribute] if attribute in stored else []
            while parts != [attribute] and f"{attribute}{len(parts)}" in stored:
                parts.append(f"{attribute}{len(parts)}")
            return [text for part in parts for text in _attribute(stored, part)] if parts else None


def scan_file(path: Path, stack: ExitStack) -> Contents:
    with reading(path):
        if impostor := explain_impostor(path):
            raise SourceError(impostor)
        return scan(Region(path.absolute(), 0, path.stat().st_size, str(path)), stack)


def scan(region: Region, stack: ExitStack) -> Contents:
    """The file stays open until `stack` closes, for the datasets that only h5py can decode."""
    with reading(region.label):
        window = Window(stack.enter_context(region.path.open("rb")), region)
        head = window.read(len(_SIGNATURE))
        if region.size < _SUPERBLOCK_BYTES and _SIGNATURE.startswith(head):
            raise cut_off(region.label)
        file = h5py.File(window, "r")
        stack.callback(file.close)
        return _walk(file["/"], region)


def _walk(root: Any, region: Region) -> Contents:
    contents, seen, pending = Contents(region.label), {root.id}, [("", root)]
    listed = 0
    while pending:
        key, group = pending.pop()
        contents.groups[key] = group
        listed += len(group)
        check_tensor_count(region.label, listed - len(seen) + 1)  # the groups among them do not count
        for name in group.id:
            child_key = f"{key}/{_text(name)}" if key else _text(name)
            if child_key.count("/") + child_key.count("\\") >= MAX_DEPTH:
                raise corrupt(region.label, f"its groups nest more than {MAX_DEPTH} deep")
            # A soft link can lead through an external one, and a name with a slash through either.
            if b"/" in name or group.id.links.get_info(name).type != h5py.h5l.TYPE_HARD:
                raise _not_followed(region, child_key, "a soft or external link")
            child = group[name]
            if isinstance(child, h5py.Dataset):
                contents.tensors[child_key] = _tensor(child, child_key, region)
            elif isinstance(child, h5py.Group):
                if child.id in seen:
                    raise corrupt(region.label, f"{child_key} is a link cycle, or a second link to a group")
                seen.add(child.id)
                pending.append((child_key, child))
    return contents


def _not_followed(region: Region, key: str, what: str) -> SourceError:
    return SourceError(
        f"{region.label}: {printable(key)} is {what}, which Keras never writes and which could read other "
        "files. It is not followed. Save the weights again as one self-contained file."
    )


def _tensor(dataset: Any, key: str, region: Region) -> Tensor:
    layout = dataset.id.get_create_plist()
    if layout.get_layout() == h5py.h5d.VIRTUAL:
        raise _not_followed(region, key, "a virtual dataset")
    if layout.get_external_count():
        raise _not_followed(region, key, "kept in external storage")
    dtype, shape = _dtype(dataset), dataset.shape
    if dtype is None or shape is None:
        reason = f"its HDF5 type, {dataset.dtype}, is not one that Keras stores weights in."
        return Tensor(key, shape or (), DTYPES["variant"], UnreadableStorage(reason), "other", key)
    storage = _storage(dataset, layout.get_layout(), dtype, key, region)
    return Tensor(key, shape, dtype, storage, "weight" if dtype.itemsize else "other", key)


def _dtype(dataset: Any) -> DType | None:
    stored, labels = dataset.dtype, dataset.attrs
    if h5py.check_string_dtype(stored):
        return DTYPES["string"]
    if stored.itemsize == 2 and stored.names is None and stored.subdtype is None:
        labelled = stored.kind in "iu" and "dtype" in labels and _attribute(labels, "dtype") == ["bfloat16"]
        if stored.kind == "V" or labelled:  # `.h5` files leave the label out
            return DTYPES["bfloat16"]
    return DTYPES.get(stored.name) if stored.kind in "biufc" else None


def _storage(dataset: Any, layout: int, dtype: DType, key: str, region: Region) -> Storage:
    shape, stored = dataset.shape, dataset.id.get_storage_size()
    claimed = prod(shape) * dataset.id.get_type().get_size()
    if layout == h5py.h5d.CHUNKED:
        label, packed = f"{region.label}: {printable(key)}", min(stored, region.size)
        check_expansion(label, packed, max(claimed, prod(dataset.chunks) * dataset.dtype.itemsize))
        chunks = prod(-(-size // step) for size, step in zip(shape, dataset.chunks, strict=True))
        written = dataset.id.get_num_chunks() == chunks
    else:
        written = claimed <= stored <= region.size
    if not written:  # h5py would make up zeros
        raise SourceError(
            f"{region.label}: {printable(key)} has shape {shape}, but its values are not all in the file. "
            "The save was interrupted or the file is corrupt. Save or fetch it again."
        )
    if layout == h5py.h5d.CONTIGUOUS and claimed and dtype.itemsize and _is_plain(dataset):
        offset = dataset.id.get_offset()
        if offset is None or offset + claimed > region.size:
            raise cut_off(region.label)
        return RawStorage(region.path, region.start + offset, shape, dtype, None, dataset.dtype.str[0] == ">")
    return _LibraryStorage(dataset, region.path, region.label)


def _is_plain(dataset: Any) -> bool:
    """HDF5 also allows numbers with padding or unusual bit fields, which h5py converts as it reads."""
    return bool(dataset.dtype.kind == "V" or dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype))


def _attribute(attributes: Any, name: str) -> list[str]:
    """The type is checked first: HDF5 crashes on reading a variable-length value whose type is damaged."""
    stored = attributes.get_id(name)
    if stored.shape is None or 0 in stored.shape:
        return []
    if stored.get_type().get_class() != h5py.h5t.STRING:
        raise ValueError(f"its attribute {name} is not text")
    return [_text(item) for item in np.ravel(attributes[name])]


def _text(value: object) -> str:
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)


@dataclass(slots=True)
class _LibraryStorage:
    """A chunked, compressed or compact dataset."""

    dataset: Any
    path: Path
    label: str

    def read(self, box: boxes.Box, out: Array) -> None:
        if not out.size:
            return
        if not self.dataset.id.valid:
            raise SourceError(f"{self.label} has been closed. Read its tensors before closing it.")
        with opened(self.path), reading(self.label):  # opening it shows whether the file has changed
            values = np.asarray(self.dataset[tuple(slice(*span) for span in box)])
            if out.dtype != object:
                values = values.astype(values.dtype.newbyteorder("="), copy=False).view(out.dtype)
            out[...] = values

    def verify(self) -> None:
        """HDF5 checks each chunk that has a checksum as it reads it."""
