"""Cut a pickle into opcodes. Long strings stay in the file, since they are the arrays' values."""

from __future__ import annotations

import codecs
import pickletools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal

Encoding = Literal["bytes", "python2", "utf-8", "python2 line", "unicode line"]

_LONGEST_KEPT = 1024
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# The width of each string's length, and how the string is encoded.
_COUNTED: dict[str, tuple[int, Encoding]] = {
    "SHORT_BINBYTES": (1, "bytes"), "BINBYTES": (4, "bytes"), "BINBYTES8": (8, "bytes"), "BYTEARRAY8": (8, "bytes"),
    "SHORT_BINSTRING": (1, "python2"), "BINSTRING": (4, "python2"),
    "SHORT_BINUNICODE": (1, "utf-8"), "BINUNICODE": (4, "utf-8"), "BINUNICODE8": (8, "utf-8"),
}  # fmt: skip
_LINES: dict[str, Encoding] = {"STRING": "python2 line", "UNICODE": "unicode line"}
STRINGS = frozenset({*_COUNTED, *_LINES})


@dataclass(frozen=True)
class Span:
    """A long string, by its place in the file."""

    offset: int
    size: int
    encoding: Encoding


def decode(data: bytes, encoding: Encoding) -> str | bytes:
    """Python 2's strings may be names or raw values, so they are decoded in a way that can be undone."""
    match encoding:
        case "bytes":
            return data
        case "utf-8":
            return data.decode("utf-8", "surrogatepass")
        case "unicode line":
            return data.decode("raw-unicode-escape")
        case "python2 line":
            if len(data) < 2 or data[0] != data[-1] or data[0] not in b"'\"":
                raise ValueError("a string lacks its quotes")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about odd escapes
                data = codecs.escape_decode(data[1:-1])[0]  # type: ignore[assignment, unused-ignore]
    return data.decode("utf-8", "surrogateescape")


def starts_a_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            return len(list(islice(Opcodes(file, path.stat().st_size), 12))) > 2
        except ValueError:
            return False


class Opcodes:
    """The opcodes of the next pickle in a file, which must not reach past `end`."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        self._file, self._end = file, end
        self._newline = b"\n"

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        name = ""
        while name != "STOP":
            if (opcode := _OPCODES.get(code := self.read(1))) is None:
                raise ValueError(f"{code!r} is no opcode")
            name = opcode.name
            yield name, self._argument(opcode)
        self._require(0)

    def _argument(self, opcode: pickletools.OpcodeInfo) -> Any:
        if opcode.arg is None:
            return None
        if opcode.name in _COUNTED:
            width, encoding = _COUNTED[opcode.name]
            return self._string(int.from_bytes(self.read(width), "little"), encoding)
        if opcode.name in _LINES:
            start = self._file.tell()
            while not (piece := self._file.readline(1 << 16)).endswith(b"\n"):
                if not piece:
                    raise ValueError("it ends too soon")
            after = self._file.tell()
            self._file.seek(start)
            text = self._string(max(after - start - len(self._newline), 0), _LINES[opcode.name])
            self._file.seek(after)
            return text
        if opcode.name in ("GLOBAL", "INST"):
            return ".".join(self.readline().decode().rstrip("\n") for _ in range(2))
        return opcode.arg.reader(self)  # type: ignore[arg-type]

    def _string(self, size: int, encoding: Encoding) -> str | bytes | Span:
        if size <= _LONGEST_KEPT:
            return decode(self.read(size), encoding)
        self._require(size)
        return Span(self._file.seek(size, 1) - size, size, encoding)

    def read(self, size: int) -> bytes:
        if size > 8:  # a claimed size is checked before it is allocated
            self._require(size)
        if len(data := self._file.read(size)) < size:
            raise ValueError("it ends too soon")
        return data

    def readline(self) -> bytes:
        line = self._file.readline(_LONGEST_KEPT)
        if line.endswith(b"\r\n"):  # Python 2 on Windows, writing a file that was opened as text
            self._newline = b"\r\n"
            return line[:-2] + b"\n"
        return line

    def _require(self, size: int) -> None:
        if self._file.tell() + size > self._end:
            raise ValueError("it ends too soon")
