"""The journal of a folder whose files are being exchanged, with which any later command undoes half an exchange."""

from __future__ import annotations

import errno
import os
import sys
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable, some

VERSION = 1
INSIDE, JOURNAL, LOCK, NEW, OLD = ".model.partial", "journal.json", "lock", "new", "old"
_SECONDS_TO_WAIT = 30


def staging_places(folder: Path) -> tuple[Path, Path]:
    """Where a folder may be made: inside itself, or beside it."""
    short = os.fsencode(folder.name)[:240].decode(errors="ignore")
    return folder / INSIDE, folder.parent / f".{short}.partial"


def stamp(file: Path) -> list[int]:
    """Tells a file that a run moved into place from a later one of the same name."""
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def take(lock: FileIO) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)  # some network disks have no locks
    with suppress(FileNotFoundError):  # its holder may just have finished, and removed it
        return os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
    return False


def restore_near(name: str | os.PathLike[str]) -> None:
    """Restore the folder that this name stands for, lies in, or holds."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    folders = [path, *path.parents[:2]]
    if path.suffix == ".ckpt":
        folders.append(path.with_suffix(""))
    with suppress(OSError), os.scandir(path) as entries:
        folders += [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    for folder in folders:
        restore(folder)


def restore(folder: Path) -> None:
    """If a run was killed while it replaced the model here, put the earlier one back and say so."""
    folder = Path(os.path.realpath(folder))
    for staging in staging_places(folder):
        deadline = time.monotonic() + _SECONDS_TO_WAIT
        while os.path.isfile(staging / JOURNAL):
            try:
                with FileIO(staging / LOCK, "a") as lock:
                    if take(lock):
                        restore_locked(folder, staging)
                        break
            except OSError as error:
                if os.path.isfile(staging / JOURNAL):
                    raise _stuck(folder, staging, error.strerror or str(error)) from None
            if time.monotonic() > deadline:
                raise SourceError(f"Another process is replacing the model in {folder}. Wait for it.")
            time.sleep(0.05)


def restore_locked(folder: Path, staging: Path) -> None:
    """As `restore`, for a caller that holds the lock."""
    import logging

    if not (staging / JOURNAL).is_file():
        return
    old, new = _read(folder, staging)
    # Nothing is moved if the user has written here since: a file that is taken back would later be deleted.
    placed = [name for name in new if not os.path.lexists(staging / NEW / name) and os.path.lexists(folder / name)]
    foreign = [name for name in placed if stamp(folder / name) != new[name]]
    foreign += [n for n in old if n not in placed and all(os.path.lexists(at / n) for at in (folder, staging / OLD))]
    if not any(os.path.lexists(staging / NEW / name) for name in new):  # the new model is whole
        (staging / JOURNAL).unlink()
        return
    if foreign:
        raise _stuck(folder, staging, f"{printable(some(foreign))} has been written there since")
    undo(folder, staging, old, list(new))
    note = (
        f"Restored {folder} as it was: a run was killed while it replaced the model there. "
        "To finish that run, repeat it with --resume."
    )
    logging.getLogger("tf2torch").warning("%s", printable(note))


def undo(folder: Path, staging: Path, old: list[str], new: list[str]) -> None:
    """Take back the moves that were made, last first. This may itself be cut short and repeated."""
    for name in reversed(new):
        if not os.path.lexists(staging / NEW / name) and os.path.lexists(folder / name):
            (folder / name).rename(staging / NEW / name)
    for name in reversed(old):
        if os.path.lexists(staging / OLD / name):
            if os.path.lexists(folder / name):
                raise _stuck(folder, staging, f"another {name} is in the way")
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / OLD / name).rename(folder / name)
    (staging / JOURNAL).unlink(missing_ok=True)


def _read(folder: Path, staging: Path) -> tuple[list[str], dict[str, object]]:
    from tf2torch.readers.manifests import read_json

    def is_inside(name: object) -> bool:
        if not isinstance(name, str) or "\0" in name or ".." in Path(name).parts:
            return False
        roots = (folder, staging / OLD, staging / NEW)
        return all(Path(os.path.realpath((root / name).parent)).is_relative_to(root) for root in roots)

    with suppress(SourceError):
        match read_json(staging / JOURNAL):
            case {"version": version, "old": list(old), "new": dict(new)} if version == VERSION:
                if all(map(is_inside, [*old, *new])):
                    return old, new
    raise _stuck(folder, staging, f"{JOURNAL} is damaged, is too new or leads out of the folder")


def _stuck(folder: Path, staging: Path, cause: str) -> SourceError:
    return SourceError(
        f"A run was killed while it replaced the model in {folder}, and that cannot be undone: {cause}. "
        f"The earlier files are in {staging / OLD}. Move back those that you want, and delete {staging}."
    )
