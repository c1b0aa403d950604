"""Say which file a fault is in, in one place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tf2torch.common.errors import SourceError
from tf2torch.readers.zips import ZIP_FAULTS


class Malformed(SourceError):
    """The message is a clause that says what is wrong with the file."""


class Unsupported(SourceError):
    """The file is sound. The message says why it cannot be read, and what to do."""


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise SourceError(f"{path} cannot be read: {error}.") from None
    except (Malformed, *ZIP_FAULTS) as error:
        raise SourceError(f"{path} is cut off or corrupt: {str(error).rstrip('.')}. Fetch it again.") from None
