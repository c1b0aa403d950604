"""The record that `--with-context` leaves. safetensors has no checksums, so reading uses the record's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tf2torch.checkpoint import Tensor
from tf2torch.common.errors import SourceError
from tf2torch.common.text import some
from tf2torch.readers.manifests import read_json

RECORD_VERSION = 1
WEIGHTS, CONTEXT, RECORD = "weights", "context", "migration.json"


class _Entry(NamedTuple):
    file: str
    shape: tuple[int, ...]
    dtype: str
    crc: int


def recorded_checksums(file: Path) -> dict[str, int]:
    """The CRC-32C of each tensor, if `file` lies in the `weights` of a folder with a record."""
    return {key: entry.crc for key, entry in _entries(file).items()}


def check_against_record(files: Mapping[Path, Sequence[Tensor]], *, whole: bool = False) -> None:
    """No checksum covers a header, so its keys, shapes and dtypes are compared with the record's.

    With `whole`, the files must be all that the record lists.
    """
    first = next(iter(files))
    listed: dict[str, dict[str, object]] = {}
    for key, entry in _entries(first).items():
        listed.setdefault(entry.file, {})[key] = (entry.shape, entry.dtype)
    found = {path.name: tensors for path, tensors in files.items() if path.name in listed}
    for name, expected in listed.items():
        if name in found or (whole and found):
            stored = {tensor.path: (tensor.shape, tensor.dtype.name) for tensor in found.get(name, ())}
            if differing := [key for key in expected | stored if expected.get(key) != stored.get(key)]:
                raise SourceError(
                    f"{first.with_name(name)} does not match its record in the keys, shapes or dtypes of "
                    f"{some(differing)}. Fetch it again, or remove {record_of(first)} to read the weights unchecked."
                )


def record_of(file: Path) -> Path:
    return file.absolute().parent.parent / CONTEXT / RECORD


def _entries(file: Path) -> dict[str, _Entry]:
    path = record_of(file)
    if file.absolute().parent.name != WEIGHTS or not path.is_file():
        return {}
    record = read_json(path)
    if record.get("version") != RECORD_VERSION:
        raise SourceError(f"{path} is not a migration record of version {RECORD_VERSION}. Upgrade tf2torch.")
    try:
        return {
            key: _Entry(str(target["file"]), tuple(target["shape"]), target["dtype"], int(target["crc32c"], 16))
            for key, target in record["targets"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        raise SourceError(f"{path} is corrupt. Restore it, or remove it to read the weights unchecked.") from None
