"""The hidden folder in which a folder output is made, and how its files then take the place of the old ones."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from tf2torch.common.errors import Tf2TorchError
from tf2torch.readers import journal
from tf2torch.readers.finding.formats import SPLITS
from tf2torch.readers.journal import JOURNAL, LOCK, NEW, OLD
from tf2torch.readers.migration_record import CONTEXT, WEIGHTS
from tf2torch.writers import atomic
from tf2torch.writers.changes import Changes
from tf2torch.writers.folder_changes import ADAPTER_CONFIG, INDEX, SHARD

_OUR_NAMES = {LOCK, NEW, OLD, JOURNAL, "journal.new", "progress.json", "progress.new"}


class Staging:
    """It has a fixed name, so that `--resume` finds it, and a lock, so that only one job uses it."""

    def __init__(self, path: Path) -> None:
        self.path, self.final = path, Path(os.path.realpath(path))
        inside, beside = journal.staging_places(self.final)
        # An existing folder may be a mount point, and files cannot be renamed across disks.
        self.root = inside if self.final.is_dir() and not _is_staging(beside) else beside
        self.new, self.progress = self.root / NEW, self.root / "progress.json"
        self._lock: FileIO | None = None

    def check(self, inputs: Iterable[Path]) -> None:
        """The folder is deleted in the end, so it must hold nothing of the user's."""
        holds_input = any(Path(os.path.realpath(file)).is_relative_to(self.root) for file in inputs)
        if holds_input or (os.path.lexists(self.root) and not _is_staging(self.root)):
            raise Tf2TorchError(
                f"{self.path} would be made in {self.root}, which holds an input of this run or other files of yours. "
                "Move it away, or choose another name with -o."
            )

    def has_shards(self) -> bool:
        return any(self.new.rglob("*.safetensors"))

    def lock(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        lock = FileIO(self.root / LOCK, "a")
        if not journal.take(lock):
            lock.close()
            raise Tf2TorchError(
                f"Another process is writing {self.path}. Wait for it, or choose another name with -o. "
                "To share one migration among ranks in Python, pass `group`."
            )
        self._lock = lock
        journal.restore_locked(self.final, self.root)

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def clear(self) -> None:
        self.progress.unlink(missing_ok=True)
        shutil.rmtree(self.new, ignore_errors=True)

    def remove(self) -> None:
        if self._lock and not (self.root / JOURNAL).exists():  # with a journal, it holds the earlier model
            self.clear()
            shutil.rmtree(self.root, ignore_errors=True)
            self.unlock()

    def publish(self, changes: Changes, kept: Collection[Path]) -> None:
        """The new folder becomes the output, or the changes are made there, except to the files `kept`."""
        if not self.final.exists():
            self.new.rename(self.final)
            return

        def names(paths: list[Path]) -> list[str]:
            relative = (path.relative_to(changes.output) for path in paths)
            return [path.as_posix() for path in sorted(relative, key=_turn) if self.final / path not in kept]

        self._exchange(names([*changes.replaced, *changes.removed])[::-1], names(changes.written))
        for emptied in {path.parent.name for path in changes.removed} & {
            WEIGHTS,
            CONTEXT,
            Path(ADAPTER_CONFIG).parent.name,
        }:
            with suppress(OSError):
                (self.final / emptied).rmdir()

    def _exchange(self, old: list[str], new: list[str]) -> None:
        """Move the old files out and the new ones in. The journal lets any later command undo half of that."""
        backup, draft = self.root / OLD, self.root / "journal.new"
        shutil.rmtree(backup, ignore_errors=True)
        modes = {name: atomic.mode_of(self.final / name) for name in old}
        stamps = {name: journal.stamp(self.new / name) for name in new}
        draft.write_text(json.dumps({"version": journal.VERSION, "old": old, "new": stamps}) + "\n")
        if old:
            for file in [*(self.new / name for name in new), draft]:
                atomic.sync(file)
        moves = [(self.final / name, backup / name) for name in old]
        moves += [(self.new / name, self.final / name) for name in new]
        try:
            draft.replace(self.root / JOURNAL)
            for source, destination in moves:
                destination.parent.mkdir(parents=True, exist_ok=True)
                source.rename(destination)
        except BaseException:
            journal.undo(self.final, self.root, old, new)
            raise
        (self.root / JOURNAL).unlink()
        of_shards = next((mode for name, mode in modes.items() if SHARD.fullmatch(Path(name).name)), None)
        for name in new:
            atomic.set_mode(self.final / name, modes.get(name, of_shards))


def _is_staging(path: Path) -> bool:
    with suppress(OSError):
        return not path.is_symlink() and _OUR_NAMES.issuperset(os.listdir(path))
    return False


def _turn(path: Path) -> tuple[bool, bool]:
    """The index comes in last and goes out first, so that no other program opens half a model."""
    return path.name in (INDEX, SPLITS), bool(SHARD.fullmatch(path.name))
