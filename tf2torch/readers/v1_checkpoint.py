"""V1 checkpoints: one table, or several named `PREFIX-00000-of-00002`, with the values inside."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tf2torch.checkpoint import Checkpoint, SourceKind, Storage, Tensor
from tf2torch.checkpoint.view import check_tensor_count
from tf2torch.common.boxes import Box, Shape, extents
from tf2torch.common.dtypes import Array, DType
from tf2torch.common.errors import SourceError
from tf2torch.readers import protos, table, tensor_proto
from tf2torch.readers.bundle.index import slice_box, slice_key, slice_spans
from tf2torch.readers.guards import check_expansion, explain_impostor
from tf2torch.readers.name_roles import assign_roles_by_name
from tf2torch.readers.storage import DecodeOnceStorage, SlicedStorage, UnreadableStorage, opened
from tf2torch.readers.wire import in_memory

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})", re.DOTALL)
_ROUTE_TO_VALUES = (2, 3)  # SavedTensorSlices.data.data


def open_v1_checkpoint(path: Path) -> Checkpoint:
    files = _shard_files(path)
    types: dict[bytes, tuple[Shape, DType]] = {}
    pieces: dict[bytes, list[tuple[Box, Storage]]] = {}
    for file in files:
        _require_table(file)
        with _decoding(file):
            shard = _Shard(file.absolute())
            metas = shard.header()
        check_tensor_count(path, len(types) + sum(meta.name not in types for meta in metas))
        with _decoding(file):
            for meta in metas:
                shape, dtype = protos.shape_of(meta.shape), protos.dtype_of(meta.dtype)
                if types.setdefault(meta.name, (shape, dtype)) != (shape, dtype):
                    raise SourceError(f"{protos.text(meta.name)} is stored with two shapes or types")
                pieces.setdefault(meta.name, []).extend(shard.piece(meta.name, s, shape, dtype) for s in meta.slices)

    claimed = sum(tensor_proto.memory_size(shape, dtype) for shape, dtype in types.values())
    check_expansion(str(path), sum(file.stat().st_size for file in files), claimed)
    tensors = [
        Tensor(protos.text(name), shape, dtype, SlicedStorage(shape, pieces[name]))
        for name, (shape, dtype) in sorted(types.items())
    ]
    return Checkpoint(path, SourceKind.V1_CHECKPOINT, tensors, files=files, notes=assign_roles_by_name(tensors))


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise SourceError(f"{path} is corrupt: {error}. Fetch or copy it again.") from None


def _shard_files(path: Path) -> list[Path]:
    found = _SHARD.fullmatch(path.name)
    if not found or int(found[2]) >= int(found[3]):
        return [path]
    files = [path.with_name(f"{found[1]}-{shard:05d}-of-{found[3]}") for shard in range(int(found[3]))]
    for file in files:
        if not file.is_file():
            raise SourceError(f"{file} is missing. Copy all {len(files)} shards of the checkpoint into one folder.")
    return files


def _require_table(path: Path) -> None:
    try:
        if not table.is_table(path):
            raise SourceError(
                explain_impostor(path)
                or f"{path} is cut off (truncated) or corrupt: it does not end as a V1 checkpoint does. "
                "Fetch or copy it again."
            )
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}.") from None


class _Shard:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = table.block_index(path)

    def header(self) -> Any:
        header = protos.parse("V1Header", self._record(b""))
        if not header.HasField("meta"):
            raise SourceError("it does not list its tensors as a V1 checkpoint does")
        return header.meta.tensors

    def piece(self, name: bytes, piece: Any, shape: Shape, dtype: DType) -> tuple[Box, Storage]:
        spans = slice_spans(piece)
        box = slice_box(spans, shape)
        if dtype.kind == "opaque":
            return box, UnreadableStorage(f"{dtype} values are TensorFlow's internal state, not an array.")
        return box, DecodeOnceStorage(partial(self._decode, slice_key(name, spans), extents(box), dtype))

    def _decode(self, key: bytes, shape: Shape, dtype: DType) -> Array:
        with opened(self._path), _decoding(self._path):  # a file that has changed is not to be called corrupt
            proto = in_memory(self._record(key)).only(*_ROUTE_TO_VALUES) or in_memory(b"")
        return tensor_proto.decode(proto, shape, dtype, repeat=False)

    def _record(self, wanted: bytes) -> bytes:
        at = bisect_left(self._blocks, wanted, key=lambda block: block[0])
        if at < len(self._blocks):
            for key, value in table.block_entries(self._path, self._blocks[at][1]):
                if key == wanted:
                    return value
        raise SourceError("one of its records is missing")
