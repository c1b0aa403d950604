"""Checks on a file before it is believed: what it claims, and whether it is a failed download."""

from pathlib import Path, PureWindowsPath

from tf2torch.common.boxes import MAX_RANK
from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable, size_text

_ALWAYS_ALLOWED = 512 << 20
_MAX_RATIO = 100  # trained weights hardly compress, while deflate can reach 1,000


def inside(folder: Path, name: str) -> Path:
    """The file that another file names. Symlinks on disk may lead anywhere: the Hugging Face cache uses them."""
    route = PureWindowsPath(name)  # knows both kinds of slash, and drive letters
    if not route.parts or route.anchor or ".." in route.parts or "\0" in name:
        raise SourceError(
            f"The file name '{printable(name)}' does not stay inside {folder}, so it is not followed. "
            "Use a copy whose parts are named relative to their own folder."
        )
    return folder / name


def check_rank(label: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise SourceError(f"{label} claims {rank:,} axes, over the limit of {MAX_RANK}. The file is corrupt.")


def check_expansion(label: str, packed: int, unpacked: int) -> None:
    if unpacked > max(_ALWAYS_ALLOWED, _MAX_RATIO * packed):
        raise SourceError(
            f"{label} claims to expand from {size_text(packed)} to {size_text(unpacked)}, over the limit of "
            f"{_MAX_RATIO} times or {size_text(_ALWAYS_ALLOWED)}. It is corrupt or a decompression bomb. "
            "If you trust it, store it uncompressed."
        )


def explain_impostor(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(1024)
    if not head:
        return f"{path} is empty: its download or copy was cut off. Fetch it again."
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body")) or (
        text.startswith((b"<?xml", b"<!--")) and (b"<html" in text or b"<error" in text)
    ):
        return (
            f"{path} is an HTML or XML page, probably an error or a login page saved by a failed "
            "download. Fetch it again from a direct link."
        )
    return None
