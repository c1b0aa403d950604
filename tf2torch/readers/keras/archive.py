"""`.keras`: `model.weights.h5`, `config.json` and `metadata.json`, in a zip or in a folder."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fastcrc.crc32 import iso_hdlc as crc32

from tf2torch.checkpoint import Checkpoint, SourceKind
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable, some
from tf2torch.readers.guards import check_expansion, explain_impostor
from tf2torch.readers.keras.faults import corrupt, cut_off, reading
from tf2torch.readers.keras.hdf5 import Contents, Region, scan, scan_file
from tf2torch.readers.keras.positional import name_tensors
from tf2torch.readers.keras.sharded import scan_shards
from tf2torch.readers.manifests import check_json_size, parse_json, read_json
from tf2torch.readers.shared_checksum import CoveredStorage, SharedChecksum
from tf2torch.readers.zips import data_offset

_WEIGHTS, _SHARD_INDEX = "model.weights.h5", "model.weights.json"
_CONFIG, _METADATA = "config.json", "metadata.json"


class _Parts(NamedTuple):
    weights: list[Contents]
    records: dict[str, dict[str, Any]]
    files: list[Path]
    assets: dict[str, Callable[[], bytes]]  # by their paths below assets/
    notes: list[str]


def open_keras_archive(path: Path) -> Checkpoint:
    with ExitStack() as stack:
        with reading(path):
            parts = _folder_parts(path, stack) if path.is_dir() else _zip_parts(path, stack)
        version = str(parts.records.get(_METADATA, {}).get("keras_version", ""))
        tensors, notes, optimizers = name_tensors(
            path, parts.weights, parts.records.get(_CONFIG), version, parts.assets
        )
        checkpoint = Checkpoint(
            path, SourceKind.KERAS_ARCHIVE, tensors, files=parts.files, notes=parts.notes + notes, optimizers=optimizers
        )
        if config := parts.records.get(_CONFIG):
            checkpoint.architecture = {**config, "keras_version": version}
        checkpoint.cleanups.append(stack.pop_all().close)
        return checkpoint


def _folder_parts(folder: Path, stack: ExitStack) -> _Parts:
    notes: list[str] = []
    if (folder / _WEIGHTS).is_file():
        shards = {folder / _WEIGHTS: scan_file(folder / _WEIGHTS, stack)}
    elif (folder / _SHARD_INDEX).is_file():
        shards, notes = scan_shards(folder / _SHARD_INDEX, stack)
    else:
        raise _no_weights(folder, sorted(entry.name for entry in folder.iterdir()))
    records = {name: read_json(folder / name) for name in (_CONFIG, _METADATA) if (folder / name).is_file()}
    files = sorted(file for file in folder.glob("assets/**/*") if file.is_file())
    assets = {file.relative_to(folder / "assets").as_posix(): partial(_read_asset, file) for file in files}
    files += [folder / name for name in records]
    return _Parts(list(shards.values()), records, [*shards, *files], dict(assets), notes)


def _read_asset(path: Path, member: zipfile.ZipInfo | None = None) -> bytes:
    with reading(path):
        if member is None:
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive, open_member(path, archive, member) as asset:
            return asset.read(member.file_size)


def _zip_parts(path: Path, stack: ExitStack) -> _Parts:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                raise cut_off(path)
        raise SourceError(explain_impostor(path) or f"{path} is not a zip, as a .keras file is. Fetch it again.")
    with zipfile.ZipFile(path) as archive:
        members = {member.filename: member for member in archive.infolist() if not member.filename.endswith("/")}
        # Zipping the unpacked folder again puts everything one level down.
        found = [member for member in archive.infolist() if member.filename.rpartition("/")[2] == _WEIGHTS]
        if len(found) != 1:
            raise _no_weights(path, list(members))
        folder, records = found[0].filename.removesuffix(_WEIGHTS), {}
        for name in (_CONFIG, _METADATA):
            if member := members.get(folder + name):
                check_json_size(f"{name} in {path}", member.file_size)
                with open_member(path, archive, member) as record:
                    records[name] = parse_json(record.read(member.file_size), f"{name} in {path}")
        below = f"{folder}assets/"
        assets: dict[str, Callable[[], bytes]] = {
            name.removeprefix(below): partial(_read_asset, path, member)
            for name, member in members.items()
            if name.startswith(below)
        }
        return _Parts([scan_member(path, archive, found[0], stack)], records, [path], assets, [])


def _no_weights(path: Path, names: list[str]) -> SourceError:
    return SourceError(
        f"{path} does not hold exactly one {_WEIGHTS} (it holds {printable(some(names)) or 'nothing'}). "
        'Save the model again with `model.save("NAME.keras")`.'
    )


def open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> zipfile.ZipExtFile:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # zipfile bounds how much one read expands only for deflate.
        raise corrupt(path, f"{member.filename} is neither stored nor deflated; if it is sound, unzip it instead")
    check_expansion(str(path), min(member.compress_size, path.stat().st_size), member.file_size)
    opened = archive.open(member)
    assert isinstance(opened, zipfile.ZipExtFile)
    return opened


def scan_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, stack: ExitStack) -> Contents:
    with open_member(path, archive, member) as source:  # opening it checks its local header
        if member.compress_type != zipfile.ZIP_STORED:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tf2torch-"))) / "weights.h5"
            with copy.open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 20)  # checks the CRC
            return scan(Region(copy, 0, copy.stat().st_size, str(path)), stack)

    start = data_offset(path, member)
    contents = scan(Region(path.absolute(), start, member.file_size, str(path)), stack)
    shared = SharedChecksum(path.absolute(), start, member.file_size, crc32, member.CRC)  # HDF5 has none of its own
    for tensor in contents.tensors.values():
        tensor.storage = CoveredStorage(tensor.storage, shared)
    return contents
