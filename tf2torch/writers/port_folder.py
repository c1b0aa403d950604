"""The folder that `port` writes. Its files are made elsewhere, and moved in once all are there."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.writers import atomic
from tf2torch.writers.changes import among

MODEL_FILE, MAPPING_FILE, REPORT_FILE = "model.py", "mapping.yaml", "report.html"
LEARNED_FILE = "preprocessing.json"
_EDITABLE = (MODEL_FILE, "predict.py", "tf_layers.py", MAPPING_FILE)
_FILES = (*_EDITABLE, "model.safetensors", REPORT_FILE, LEARNED_FILE)


@contextmanager
def new_port_folder(folder: Path, inputs: Sequence[Path], force: bool) -> Iterator[tuple[Path, list[Path]]]:
    """Yield a folder to write in, and a list that in the end has the new names of the earlier port's code."""
    with atomic.explaining(folder):
        if folder.exists() and not folder.is_dir():
            raise Tf2TorchError(f"{folder} is a file, and `port` writes a folder. Choose another name with -o.")
        paths = [folder / name for name in _FILES]
        if used := among(paths, inputs):
            raise Tf2TorchError(f"{used[0]} is an input of this run. Choose another folder with -o.")
        if not force and (earlier := [path.name for path in paths if os.path.lexists(path)]):
            raise Tf2TorchError(
                f"{folder} already holds {some(earlier)}. Pass --force to port again, which keeps a copy of code that "
                "differs, or choose another folder with -o."
            )
        is_new, kept = not folder.exists(), list[Path]()
        folder.mkdir(parents=True, exist_ok=True)
        (draft := atomic.beside(folder / "port")).mkdir()
    try:
        yield draft, kept
        with atomic.explaining(folder):
            for path in paths:
                _replace(path, draft / path.name, kept)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _replace(old: Path, new: Path, kept: list[Path]) -> None:
    if old.name in _EDITABLE and old.exists() and (not new.exists() or old.read_bytes() != new.read_bytes()):
        names = (old.with_name(f"{old.name}.old{number or ''}") for number in count())
        kept.append(old.rename(next(name for name in names if not name.exists())))
    if new.exists():
        new.replace(old)
    else:
        old.unlink(missing_ok=True)
