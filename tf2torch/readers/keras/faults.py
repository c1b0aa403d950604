"""Turn whatever bad bytes provoke in h5py, zipfile or json into a SourceError."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from zipfile import BadZipFile

from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable

# h5py maps the C library's error classes to all of these.
_PROVOKED = (
    OSError, RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, MemoryError, EOFError,
    BadZipFile, zlib.error,
)  # fmt: skip


def corrupt(label: object, cause: str) -> SourceError:
    return SourceError(f"{label} is corrupt: {printable(cause)}. Fetch or copy it again.")


def cut_off(label: object) -> SourceError:
    return SourceError(f"{label} is cut off (truncated): it ends before its data does. Fetch or copy it again.")


@contextmanager
def reading(label: object) -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise SourceError(f"Cannot read {error.filename or label}: {error.strerror}.") from None
    except _PROVOKED as error:
        if "truncated file" in str(error):
            raise cut_off(label) from None
        raise corrupt(label, str(error) or type(error).__name__) from None
