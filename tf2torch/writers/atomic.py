"""An output appears complete or not at all."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tf2torch.common.errors import Tf2TorchError


@contextmanager
def atomic_file(path: Path, check: Callable[[], None]) -> Iterator[Path]:
    """Yield a new file beside `path`, and give it that name if all goes well and `check` passes.

    A link is replaced and not followed, since its target may be a file that others share, as in a cache.
    """
    temporary = beside(path)
    with explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = mode_of(path)
        try:
            temporary.touch(0o666 if mode is None else 0o600, exist_ok=False)
            yield temporary
            check()
            if path.exists():
                sync(temporary)  # or a power cut could lose the old file and the new one
            set_mode(temporary, mode)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


def mode_of(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) & 0o777 if path.exists() else None


def set_mode(path: Path, mode: int | None) -> None:
    if mode is not None:
        with suppress(OSError):  # some disks have no modes
            path.chmod(mode)


def beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:48]}.{os.urandom(4).hex()}.partial")


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        causes = {
            errno.ENOSPC: "the disk is full (no space left on device). Free some space",
            errno.EDQUOT: "the disk quota is used up. Free some space",
            errno.ELOOP: "a link leads in a circle. Remove it",
            errno.EFBIG: "the file is too large for this disk or for the file size limit. Raise the limit",
        }
        cause = causes.get(error.errno or 0, f"{error.strerror or error}. Fix that")
        raise Tf2TorchError(f"Cannot write {path}: {cause}, or choose another place with -o.") from None
