"""Find a source and open it as a Checkpoint."""

import os
import re

from tf2torch.checkpoint import Checkpoint
from tf2torch.common.errors import SourceError
from tf2torch.readers.finding.locate import open_local
from tf2torch.readers.journal import restore_near
from tf2torch.readers.snapshot import open_pinned

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_URL_LIKE = re.compile(r"\w\w:/")  # also a URL that has been through pathlib, which drops a slash


def open_source(source: str | os.PathLike[str]) -> Checkpoint:
    if not isinstance(source, str | os.PathLike):
        raise SourceError(f"A source is a path or a URL, not a {type(source).__name__}.")
    name = os.fspath(source)
    try:
        return _open(name)
    except SourceError as error:
        if not _URL_LIKE.search(name):
            raise
        from tf2torch.readers.urls import without_secrets

        raise SourceError(without_secrets(str(error), name)) from None


def _open(name: str) -> Checkpoint:
    try:
        if name.startswith("file://"):
            from urllib.parse import unquote

            name = unquote(name.removeprefix("file://"))
        elif _URL.match(name):
            from tf2torch.readers.finding.remote import open_url

            return open_url(name)
        restore_near(name)
        return open_pinned(lambda: open_local(name))
    except OSError as error:
        raise SourceError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None
