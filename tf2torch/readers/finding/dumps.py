"""The NumPy dumps in a folder. They count only where it holds no other model, since inputs look just like them."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tf2torch.common.errors import SourceError
from tf2torch.common.text import natural_key
from tf2torch.readers.finding import formats
from tf2torch.readers.finding.folders import MAX_DEPTH, UNRELATED, is_searched

MAX_FILES = 100_000
DUMP_NAME = re.compile(r".+\.(np[yz]|pkl|pickle)", re.IGNORECASE | re.DOTALL)
_ANY_DEPTH = 200


def holds_dumps(folder: Path, depth: int = MAX_DEPTH) -> bool:
    return any(path.is_file() for path in _walk(folder, depth))


def dumps_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """The dumps at any depth, since each scope of a name may be a folder, and the links to folders."""
    found = list(islice(_walk(folder, _ANY_DEPTH), MAX_FILES + 1))
    if len(found) > MAX_FILES:
        raise SourceError(f"{folder} holds more than {MAX_FILES:,} NumPy files. Name the folder with the weights.")
    return [path for path in found if not path.is_dir()], [path for path in found if path.is_dir()]


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for entry in sorted(os.scandir(folder), key=lambda entry: natural_key(entry.name)):
        path = Path(entry.path)
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            if entry.is_symlink():
                yield path
            elif depth and is_searched(entry):
                yield from _walk(path, depth - 1)
        elif DUMP_NAME.fullmatch(entry.name):
            if entry.is_file() or not path.exists():  # a broken link is a missing part, and reading it says so
                yield path
        elif _is_dump_by_content(path):
            yield path


def _is_dump_by_content(path: Path) -> bool:
    if UNRELATED.fullmatch(path.name) or not path.is_file() or not os.access(path, os.R_OK):
        return False
    return formats.identify(path) is formats.DUMP
