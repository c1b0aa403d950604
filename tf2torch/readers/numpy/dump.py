"""Read one .npy, .npz or pickle file as far as its arrays' names and shapes."""

from __future__ import annotations

import ast
import re
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from tf2torch.checkpoint import Storage
from tf2torch.checkpoint.view import check_tensor_count
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import DType
from tf2torch.common.errors import SourceError
from tf2torch.readers.guards import check_expansion, explain_impostor
from tf2torch.readers.numpy.contents import Contents
from tf2torch.readers.pickles import inert
from tf2torch.readers.pickles.arrays import UNSUPPORTED, InRegion, StoredArray, element_type
from tf2torch.readers.pickles.faults import Malformed, parsing
from tf2torch.readers.pickles.walk import Route
from tf2torch.readers.regions import Member, Region, WholeFile, Zip, reading
from tf2torch.readers.storage import UnreadableStorage
from tf2torch.readers.zips import open_zip

MAGIC = b"\x93NUMPY"
_MAX_HEADER = 1 << 16


def read_header(file: IO[bytes]) -> StoredArray:
    """The array whose values follow. Its `data` is yet to be set."""
    lead = file.read(8)
    if lead[:6] != MAGIC or lead[6:7] not in (b"\1", b"\2", b"\3"):
        raise Malformed("an array does not start as versions 1 to 3 of the .npy format do")
    size = int.from_bytes(file.read(2 if lead[6] == 1 else 4), "little")
    text = file.read(min(size, _MAX_HEADER)).decode("latin-1")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd escapes
            header = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text).strip())  # Python 2 writes `(3L, 2L)`
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        header = None
    match header:
        case {"descr": str() | list() as code, "fortran_order": bool(fortran), "shape": tuple(shape)} if (
            len(text) == size
        ):
            element = element_type(code if isinstance(code, str) else "structured")
            return StoredArray.in_order(element, shape, None, fortran)
    raise Malformed("an array's header cannot be decoded")


_PADDING = b" \t\r\n\0"
_TORCH_TENSOR = "it is a torch tensor in a plain pickle. Load it if you trust it, and save it with `torch.save`."


class Entry(NamedTuple):
    route: Route
    shape: Shape
    dtype: DType
    storage: Storage


@dataclass
class Dump:
    entries: list[Entry] = field(default_factory=list)
    skipped: list[Route] = field(default_factory=list)
    foreign: dict[str, None] = field(default_factory=dict)  # the classes and functions that pickles name
    has_networks: bool = False

    def add(self, other: Dump, prefix: Iterable[str]) -> None:
        self.entries += [entry._replace(route=(*prefix, *entry.route)) for entry in other.entries]
        self.skipped += [(*prefix, *route) for route in other.skipped]
        self.foreign |= other.foreign
        self.has_networks |= other.has_networks


def read_dump(path: Path, stack: ExitStack) -> Dump:
    if impostor := explain_impostor(path):
        raise SourceError(impostor)
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    holder = Zip(path, stack.enter_context(open_zip(path)), stack) if is_zip else None
    if holder:
        check_expansion(str(path), path.stat().st_size, sum(member.file_size for member in holder.archive.infolist()))
        check_tensor_count(path, len(holder.archive.infolist()))
    with parsing(path):
        return _read_npz(holder) if holder else _read_records(WholeFile(path))


def _read_npz(holder: Zip) -> Dump:
    dump = Dump()
    for member in holder.archive.infolist():
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
            dump.add(_read_member(holder, member), [member.filename.removesuffix(".npy")])
        elif not member.filename.endswith("/"):
            dump.skipped.append((member.filename,))
    return dump


def _read_member(holder: Zip, member: zipfile.ZipInfo) -> Dump:
    region = Member(holder, member)
    with holder.open(member) as file:
        array = read_header(file)
        array.data = InRegion(region, file.tell())
    if array.element.is_object or (array.element.itemsize and array.data.offset + array.nbytes != region.size):
        return _read_records(region)
    return Dump([_entry((), array, None)])  # without unpacking it


def _read_records(region: Region) -> Dump:
    """Saving several times to one open file leaves one record after another. They are numbered."""
    records: list[Dump] = []
    with reading(region) as (file, end):
        while not records or not _is_at_end(file, end):
            records.append(_read_record(region, file, end))
    if len(records) == 1:
        return records[0]
    dump = Dump()
    for number, record in enumerate(records):
        dump.add(record, [str(number)])
    return dump


def _is_at_end(file: IO[bytes], end: int) -> bool:
    left = end - (start := file.tell())
    is_padding = left <= 512 and not file.read(max(left, 0)).strip(_PADDING)
    file.seek(start)
    return is_padding


def _read_record(region: Region, file: IO[bytes], end: int) -> Dump:
    path, start = region.place()
    is_npy = file.read(1) == MAGIC[:1]
    file.seek(-1, 1)
    if not is_npy or (array := read_header(file)).element.is_object:
        return _unpickled(*inert.load(file, end), path)
    array.data = InRegion(region, file.tell() - start)
    if file.tell() + array.nbytes > end:
        raise Malformed("it ends before its values do")
    file.seek(file.tell() + array.nbytes if array.element.itemsize else end)
    return Dump([_entry((), array, None)])


def _unpickled(root: Any, steps: int, pickle: Path) -> Dump:
    contents = Contents(steps)
    contents.visit(root, ())
    check_tensor_count(pickle, len(contents.items))
    entries = [_entry(item.route, item.value, pickle) for item in contents.items]
    return Dump(entries, contents.skipped, contents.foreign, contents.has_networks)


def _entry(route: Route, value: StoredArray | inert.Call, pickle: Path | None) -> Entry:
    if isinstance(value, StoredArray):
        return Entry(route, value.shape, value.element.dtype, value.storage(pickle))
    return Entry(route, (), UNSUPPORTED, UnreadableStorage(_TORCH_TENSOR))
