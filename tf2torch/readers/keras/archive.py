"""`.keras`: `model.weights.h5`, `config.json` and `metadata.json`, in a zip or in a folder."""

import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable, some
from tf2torch.readers.impostors import explain_impostor
from tf2torch.readers.keras.faults import cut_off, parse_object, reading
from tf2torch.readers.keras.hdf5 import Contents, scan_file
from tf2torch.readers.keras.positional import name_tensors
from tf2torch.readers.keras.sharded import read_json, scan_shards
from tf2torch.readers.keras.zip_member import open_member, scan_member
from tf2torch.readers.manifests import check_json_size

_WEIGHTS, _SHARD_INDEX = "model.weights.h5", "model.weights.json"
_CONFIG, _METADATA = "config.json", "metadata.json"


class _Parts(NamedTuple):
    weights: list[Contents]
    records: dict[str, dict[str, Any]]
    files: list[Path]
    assets: list[str]
    notes: list[str]


def open_keras_archive(path: Path) -> Checkpoint:
    with ExitStack() as stack:
        with reading(path):
            parts = _folder_parts(path, stack) if path.is_dir() else _zip_parts(path, stack)
        version = str(parts.records.get(_METADATA, {}).get("keras_version", ""))
        tensors, notes, optimizers = name_tensors(path, parts.weights, parts.records.get(_CONFIG), version)
        if parts.assets:
            notes.append(f"Its assets are not tensors, and are not migrated: {some(parts.assets)}.")
        checkpoint = Checkpoint(
            path, "Keras archive", tensors, files=parts.files, notes=parts.notes + notes, optimizers=optimizers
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
    assets = sorted(file.relative_to(folder).as_posix() for file in folder.glob("assets/**/*") if file.is_file())
    return _Parts(list(shards.values()), records, [*shards, *(folder / name for name in records)], assets, notes)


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
                    records[name] = parse_object(f"{name} in {path}", record.read(member.file_size))
        assets = [name for name in members if name.startswith(f"{folder}assets/")]
        return _Parts([scan_member(path, archive, found[0], stack)], records, [path], assets, [])


def _no_weights(path: Path, names: list[str]) -> SourceError:
    return SourceError(
        f"{path} does not hold exactly one {_WEIGHTS} (it holds {printable(some(names)) or 'nothing'}). "
        'Save the model again with `model.save("NAME.keras")`.'
    )
