"""safetensors files. The library reads only whole tensors of a framework's types, so this reads the header."""

from math import prod
from pathlib import Path
from typing import Any

from fastcrc.crc32 import iscsi as crc32c

from tf2torch.checkpoint import Checkpoint, SourceKind, Tensor
from tf2torch.checkpoint.view import check_tensor_count
from tf2torch.common.dtypes import DTYPES, SAFETENSORS_NAMES, DType
from tf2torch.common.errors import SourceError
from tf2torch.readers.guards import check_rank
from tf2torch.readers.manifests import check_json_size, parse_json
from tf2torch.readers.migration_record import check_against_record, recorded_checksums
from tf2torch.readers.storage import RawStorage, UnreadableStorage

_DTYPES = {stored: DTYPES[name] for name, stored in SAFETENSORS_NAMES.items()}


def open_safetensors(path: Path, checksums: dict[str, int] | None = None) -> Checkpoint:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise SourceError(f"{path} is cut off or corrupt: its header claims {start:,} bytes. Fetch it again.")
        check_json_size(f"The header of {path}", start - 8)
        text = file.read(start - 8)
    check_tensor_count(path, text.count(b'"data_offsets"'))  # parsing so many would take gigabytes
    header = parse_json(text, path)
    header.pop("__metadata__", None)
    check_tensor_count(path, len(header))
    is_alone = checksums is None
    checksums = recorded_checksums(path) if checksums is None else checksums

    tensors, spans = [], []
    for key, entry in header.items():
        if not _is_sound(entry):
            raise SourceError(f"{path} is corrupt: the header's entry for {key} makes no sense. Fetch it again.")
        shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
        check_rank(f"{key} in {path}", len(shape))
        spans.append((begin, end))
        if dtype := _DTYPES.get(entry["dtype"]):
            if end - begin != prod(shape) * dtype.itemsize:
                raise SourceError(f"{path} is corrupt: {key} has shape {shape} but {end - begin:,} bytes.")
            checksum = (crc32c, checksums[key]) if key in checksums else None
            tensors.append(
                Tensor(key, shape, dtype, RawStorage(path.absolute(), start + begin, shape, dtype, checksum))
            )
        else:
            unread = UnreadableStorage(f"tf2torch cannot read the type {entry['dtype']}.")
            tensors.append(Tensor(key, shape, DType(entry["dtype"], "opaque", 0), unread))

    end = 0
    for begin, stop in sorted(spans):
        if begin != end:
            raise SourceError(f"{path} is corrupt: its tensors overlap or leave gaps. Fetch it again.")
        end = stop
    if start + end > size:
        raise SourceError(f"{path} is cut off: it has {size:,} of {start + end:,} bytes. Fetch it again.")
    if is_alone:
        check_against_record({path: tensors})
    return Checkpoint(path, SourceKind.SAFETENSORS, tensors, separator=".")


def _is_sound(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            return all(type(size) is int and 0 <= size < 2**63 for size in shape) and 0 <= begin <= end
    return False
