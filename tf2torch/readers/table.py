"""The sorted key-value table that holds a checkpoint's index."""

from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from fastcrc.crc32 import iscsi as crc32c

from tf2torch.common.errors import SourceError
from tf2torch.readers.storage import opened, read_exactly
from tf2torch.readers.wire import varint

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_SIZE = 48
_TRAILER_SIZE = 5
_SNAPPY_MAX_RATIO = 32  # the format cannot do better than 64 bytes from 3
_MAX_KEY_SIZE = 1 << 16

Handle = tuple[int, int]


def unmask(masked: int) -> int:
    """The CRC-32C behind TensorFlow's rotated and offset form of it."""
    rotated = (masked - 0xA282EAD8) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def is_table(path: Path) -> bool:
    if path.stat().st_size < _FOOTER_SIZE:
        return False
    with path.open("rb") as file:
        file.seek(-len(MAGIC), 2)
        return file.read() == MAGIC


def entries(path: Path) -> Iterator[tuple[bytes, bytes]]:
    for handle in block_handles(path):
        yield from block_entries(path, handle)


def block_handles(path: Path) -> list[Handle]:
    return [handle for _, handle in block_index(path)]


def block_index(path: Path) -> list[tuple[bytes, Handle]]:
    """Each block, after a key that sorts at or above all of its own and below those of the next."""
    with opened(path) as file:
        footer = _read(file, path.stat().st_size - _FOOTER_SIZE, _FOOTER_SIZE)
    _, at = _read_handle(footer, 0)  # the metaindex, which is empty
    index, _ = _read_handle(footer, at)
    blocks = [(key, _read_handle(value, 0)[0]) for key, value in block_entries(path, index)]
    handles = [handle for _, handle in blocks]
    if any(a[0] + a[1] > b[0] for a, b in zip(handles, handles[1:], strict=False)):  # noqa: RUF007
        raise SourceError("its blocks overlap")
    return blocks


def block_entries(path: Path, handle: Handle) -> Iterator[tuple[bytes, bytes]]:
    block = _read_block(path, handle)
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    if end < 0:
        raise SourceError("a block is shorter than its own restart list")
    key, at = b"", 0
    while at < end:
        shared, fresh, length = block[at], block[at + 1], block[at + 2]  # the restart list follows, so they exist
        if shared | fresh | length < 0x80:
            at += 3
        else:
            shared, at = varint(block, at, len(block))
            fresh, at = varint(block, at, len(block))
            length, at = varint(block, at, len(block))
        if shared > len(key) or at + fresh + length > end or shared + fresh > _MAX_KEY_SIZE:
            raise SourceError("an entry runs past the end of its block")
        key = key[:shared] + block[at : at + fresh]
        at += fresh + length
        yield key, block[at - length : at]


def _read_handle(data: bytes, at: int) -> tuple[Handle, int]:
    offset, at = varint(data, at, len(data))
    size, at = varint(data, at, len(data))
    return (offset, size), at


def _read(file: FileIO, offset: int, size: int) -> bytes:
    data = bytearray(size)
    read_exactly(file, offset, memoryview(data))
    return bytes(data)


def _read_block(path: Path, handle: Handle) -> bytes:
    offset, size = handle
    if offset + size + _TRAILER_SIZE > path.stat().st_size:
        raise SourceError("a block lies past the end of the file")
    with opened(path) as file:
        stored = _read(file, offset, size + _TRAILER_SIZE)
    if crc32c(memoryview(stored)[: size + 1]) != unmask(int.from_bytes(stored[-4:], "little")):
        raise SourceError("checksum mismatch in one of its blocks")
    if stored[size] == 0:
        return stored[:size]
    if stored[size] != 1 or varint(stored, 0, len(stored))[0] > size * _SNAPPY_MAX_RATIO:
        raise SourceError("a block is compressed in an unknown way")

    import cramjam

    try:
        return bytes(cramjam.snappy.decompress_raw(stored[:size]))
    except cramjam.DecompressionError:
        raise SourceError("a compressed block cannot be unpacked") from None
