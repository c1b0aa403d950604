"""URLs, through fsspec. The files that a source needs are copied to a temporary folder."""

from __future__ import annotations

import posixpath
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit, urlunsplit

import fsspec

from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.view import MAX_PATH_DEPTH
from tf2torch.common.errors import SourceError
from tf2torch.readers import protos, table
from tf2torch.readers.finding import dumps, folders, formats
from tf2torch.readers.finding.formats import Found
from tf2torch.readers.finding.locate import locate
from tf2torch.readers.finding.runs import base_name, read_state_file, run_of
from tf2torch.readers.finding.staging import open_staged
from tf2torch.readers.guards import explain_impostor, inside
from tf2torch.readers.manifests import shard_names
from tf2torch.readers.transformers_folder import COMPANION, TENSORFLOW_NAMES
from tf2torch.readers.urls import without_secrets

MAX_FILES = 10_000
STALL_SECONDS = 120
_PACKAGES = {
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "s3": "s3fs",
    "hf": "huggingface_hub",
    "http": "aiohttp",
    "https": "aiohttp",
}
_WEB_URL = re.compile(r"\w+://([^/?#]*@)?(\[[^]]+\]|[^/?#:@]+)(:\d*)?([/?#]|$)")
_TORCH_NAME = re.compile(r".*\.(safetensors|bin|pt|pth)(\.index\.json)?")
_TENSORFLOW_NAME = re.compile(r".*(\.index|\.h5|\.hdf5|\.keras|saved_model\.pb)")
_HDF5_SUFFIXES = (".h5", ".weights.h5", ".hdf5")
# A web server need not list a folder, so these are tried by name.
_USUAL_NAMES = (
    "saved_model.pb", "checkpoint", "model.json", "tf_model.h5", "model.safetensors.index.json",
    "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin",
)  # fmt: skip


def open_url(url: str) -> Checkpoint:
    remote = _Remote(url)
    return open_staged(remote.label, remote.open)


class _DeniedError(SourceError):
    pass


def _web_options() -> dict[str, Any]:
    """aiohttp's defaults ignore HTTPS_PROXY, and end even a healthy download after five minutes."""
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    return {"client_kwargs": {"trust_env": True, "timeout": timeout}}


class _Remote:
    """Names here are relative to the URL's parent, which the local folder mirrors."""

    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0].lower()
        self._is_web = scheme in ("http", "https")
        if self._is_web and not _WEB_URL.match(url):  # any part of it may then be a secret, so none is shown
            raise SourceError("The URL has no valid host and port. In a password, write / ? and # as %2F, %3F and %23.")
        self._denial: SourceError | None = None
        try:
            self._url = urlsplit(url)
            self._fs, path = fsspec.core.url_to_fs(url, **(_web_options() if self._is_web else {}))
        except ImportError as error:
            fix = f"Run: pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else str(error)
            raise SourceError(f"{scheme}:// needs another package. {fix}") from None
        except Exception as error:
            raise SourceError(f"Cannot open {scheme}:// URLs: {error}.") from None
        self._parent, name = posixpath.split((self._url.path if self._is_web else path).rstrip("/"))
        self._name = unquote(name) if self._is_web else name
        parent = self._url.netloc + self._parent if self._is_web else self._parent
        self.label = without_secrets(f"{scheme}://{parent.strip('/')}", url)

    def open(self, folder: Path) -> Checkpoint:
        self._folder = folder
        local = inside(folder, self._name) if self._name else folder
        found = locate(str(local) if self._fetch_named(local) else self._fetch_folder(local))
        self._fetch_shards(found)
        return found.open()

    def _fetch_named(self, local: Path) -> bool:
        """Fetch the file or the checkpoint that the URL names. False if it names a folder."""
        name = self._name
        if not name or self._url.path.endswith("/") or (not self._is_web and self._ask("isdir", name)):
            return False
        part = folders.BUNDLE_FILE.fullmatch(name)
        if part and self._try(f"{part[1]}.index"):
            local.touch()
            return True
        if self._try(name):
            if name == "checkpoint":
                self._fetch_latest("")
            return not (self._is_web and explain_impostor(local) and self._list(name))
        if self._try(f"{name}.index"):
            return True
        saves = [file for file in self._list("", depth=0) if run_of(file.removesuffix(".index")) == name]
        return any([self._fetch(file) for file in saves])  # noqa: C419  (all of them, to choose the newest)

    def _fetch_folder(self, local: Path) -> str:
        if local.is_file():
            local.unlink()
        names = self._list(self._name)
        has_tensorflow = any(_TENSORFLOW_NAME.fullmatch(name) for name in names)
        is_transformers = any(posixpath.basename(name) in TENSORFLOW_NAMES for name in names)
        for name in names:
            last = posixpath.basename(name)
            part = folders.BUNDLE_FILE.fullmatch(last)
            unrelated = last != "checkpoint" and (folders.UNRELATED.fullmatch(last) or dumps.DUMP_NAME.fullmatch(last))
            is_companion = is_transformers and COMPANION.fullmatch(last)
            if is_companion or not (
                unrelated or (part and part[2] != "index") or (has_tensorflow and _TORCH_NAME.fullmatch(last))
            ):
                self._fetch(name)
        if not names:
            if not any(self._try(posixpath.join(self._name, name)) for name in _USUAL_NAMES):
                raise self._denial or SourceError(f"Found nothing at {local}. Check the URL, or name the file itself.")
            self._fetch_latest(self._name)
        elif not (local.is_dir() and folders.models_in(local)):
            self._fetch_dumps()
        return str(local)

    def _fetch_dumps(self) -> None:
        """Inputs look like dumps, so these count only where there is no model. Each scope may be a folder."""
        for name in self._list(self._name, depth=MAX_PATH_DEPTH):
            last = posixpath.basename(name)
            if dumps.DUMP_NAME.fullmatch(last) or not folders.UNRELATED.fullmatch(last):
                self._fetch_path(inside(self._folder, name))

    def _fetch_latest(self, within: str) -> None:
        latest = read_state_file(self._folder / within).latest
        if latest is not None:
            self._try(posixpath.join(within, f"{base_name(latest)}.index"))

    def _fetch_shards(self, found: Found) -> None:
        here = found.path if found.format is formats.SAVED_MODEL else found.path.parent
        if found.format is formats.SAVED_MODEL:
            self._fetch_bundle(here / "variables/variables.index")
        elif found.format is formats.BUNDLE:
            self._fetch_bundle(found.path)
        elif found.format in formats.MANIFESTS:
            for name in shard_names(found.path):
                self._fetch_path(inside(here, name))
        elif found.format is formats.ARCHITECTURE:  # its weights lie beside it
            listed = [name for name in self._list("", depth=0) if name.endswith(_HDF5_SUFFIXES)]
            for name in listed:
                self._fetch(name)
            if not listed:
                any(self._try(found.path.stem + suffix) for suffix in _HDF5_SUFFIXES)
        elif found.format is formats.V1_CHECKPOINT and folders.V1_SHARD.search(found.path.name):
            self._fetch_numbered(folders.V1_SHARD.sub("", str(found.path)), int(found.path.name[-5:]))

    def _fetch_bundle(self, index: Path) -> None:
        is_there = index.is_file() or self._try(index.relative_to(self._folder).as_posix())
        if is_there and table.is_table(index):
            try:
                total = protos.parse("BundleHeader", next(table.entries(index), (b"", b""))[1]).num_shards
            except SourceError:
                return  # opening it says what is wrong
            self._fetch_numbered(str(index).removesuffix("index") + "data", total, refetch=True)

    def _fetch_numbered(self, stem: str, total: int, refetch: bool = False) -> None:
        for number in range(min(total, MAX_FILES)):
            path = Path(f"{stem}-{number:05d}-of-{total:05d}")
            if refetch:
                path.unlink(missing_ok=True)  # the placeholder for a shard that was named
            if not self._fetch_path(path):
                return

    def _fetch_path(self, path: Path) -> bool:
        return path.is_file() or self._fetch(path.relative_to(self._folder).as_posix())

    def _try(self, name: str) -> bool:
        """Fetch a file that need not exist. A bucket that cannot be listed denies access to what it lacks."""
        try:
            return self._fetch(name)
        except _DeniedError as error:
            self._denial = self._denial or error
            return False

    def _fetch(self, name: str) -> bool:
        local = inside(self._folder, name)
        local.parent.mkdir(parents=True, exist_ok=True)
        if self._ask("get_file", name, str(local)) is False:
            local.unlink(missing_ok=True)
        return local.is_file()

    def _list(self, within: str, depth: int = folders.MAX_DEPTH) -> list[str]:
        """The files below a folder. Only names that really lie below it count, whatever a page links to."""
        names: list[str] = []
        pending, base = [(within, depth)], self._address("").partition("?")[0].rstrip("/") + "/"
        for _ in range(MAX_FILES):
            if not pending or len(names) > MAX_FILES:
                break
            folder, left = pending.pop()
            for entry in self._ask("ls", folder + "/" if folder else "", detail=True) or []:
                relative = entry["name"].removeprefix(base).rstrip("/")
                name = unquote(relative) if self._is_web else relative
                below = entry["name"].startswith(base) and posixpath.dirname(name) == folder
                if not below or "?" in relative or not name or posixpath.basename(name) in (".", ".."):
                    continue
                if entry["type"] != "directory":
                    names.append(name)
                elif left and not posixpath.basename(name).startswith("."):
                    pending.append((name, left - 1))
        if pending or len(names) > MAX_FILES:
            raise SourceError(f"{self.label}/{within} has more than {MAX_FILES:,} files. Name the model itself.")
        return names

    def _address(self, name: str) -> str:
        if not self._is_web:
            return posixpath.join(self._parent, name)
        if name == self._name:
            return urlunsplit(self._url)
        return urlunsplit(self._url._replace(path=posixpath.join(self._parent or "/", quote(name)), fragment=""))

    def _ask(self, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        """False where there is no such file."""
        try:
            return getattr(self._fs, method)(self._address(name), *arguments, **options)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return False
        except Exception as error:  # each file system has errors of its own
            status = getattr(error, "status", None)
            denied = status == HTTPStatus.FORBIDDEN or isinstance(error, PermissionError)
            if method == "ls" and (status or denied or isinstance(error, UnicodeError)):
                return False
            failure = f"Cannot fetch {self.label}/{name}: {_reason(error)}."
            if denied:
                raise _DeniedError(
                    f"{failure} It is not there, or access is denied, or the link has expired."
                ) from None
            raise SourceError(f"{failure} Check the URL and try again.") from None


def _reason(error: Exception) -> str:
    """By name, since only web URLs need aiohttp. fsspec turns every timeout into its own."""
    kind = type(error).__name__
    if kind == "TooManyRedirects":
        return "too many redirects"
    if "Timeout" in kind:
        return f"the server sent nothing for {STALL_SECONDS} seconds"
    if "Payload" in kind:
        return "the download was cut off"
    if status := getattr(error, "status", None):
        return f"the server answered {status}"
    return str(error) or kind
