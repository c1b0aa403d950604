"""The mapping that `migrate` infers and saves beside its output. It replaces only an unedited one of its kind."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from tf2torch.mapping import Document
from tf2torch.mapping.loading import parse_mapping
from tf2torch.writers.changes import Changes, among
from tf2torch.writers.context import digest

_SEAL = b"# Once edited, this file is never replaced by `tf2torch migrate`. Digest: "


class InferredMapping:
    def __init__(self, output: Path, is_folder: bool, inputs: Sequence[Path]) -> None:
        named = Path(os.path.abspath(output)) if output.name in ("", "..") else output
        self.usual = named.parent / f"{named.name if is_folder else named.stem}.yaml"
        self._inputs = inputs

    def place(self, may_replace: bool = True) -> Path:
        """The first name that is free, or holds our own unedited output."""
        return next(
            path
            for path in self._names()
            if not os.path.lexists(path) or (may_replace and _is_sealed(path) and not among([path], self._inputs))
        )

    def holding(self, text: str) -> Path | None:
        """An earlier file that says the same, and so can stay as it is."""
        for path in self._names():
            if not os.path.lexists(path):
                break
            if _content(path) in (text.encode(), sealed(text.encode())):
                return path
        return None

    def save(self, path: Path, content: bytes) -> None:
        with Changes.to_file(path, self._inputs, _is_sealed(path)).writing() as temporary:
            temporary.write_bytes(content)

    def _names(self) -> Iterator[Path]:
        yield self.usual
        for number in count(2):
            yield self.usual.with_suffix(f".{number}.yaml")


def sealed(content: bytes) -> bytes:
    return content + _SEAL + digest(content)[:16].encode() + b"\n"


def as_document(path: Path, content: bytes) -> Document:
    """The mapping as if it had been read from `path`, which may get it only after the weights are written."""
    document, file = parse_mapping(content.decode(), str(path)), Path(os.path.realpath(path))
    document.files, document.contents = [file], {file: (content, [])}
    return document


def _is_sealed(path: Path) -> bool:
    content = _content(path)
    return not path.is_symlink() and content == sealed(content.rpartition(_SEAL)[0])


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and os.access(path, os.R_OK) else b""
