"""Short digests, to tell whether two ranks or two runs were given the same things. None depends on a path."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path

from tf2torch.checkpoint import Checkpoint
from tf2torch.mapping import Document
from tf2torch.plan import Plan
from tf2torch.readers.storage import opened

_BLOCK, _BLOCKS = 1024, 256


def fingerprints(checkpoint: Checkpoint, document: Document, plan: Plan) -> dict[str, str]:
    keys = ((key, target.value.shape) for key, target in plan.targets.items())
    return {
        "source": _digest(_source(checkpoint)),
        "mapping": _digest(content for content, _ in document.contents.values()),
        "list of keys": _digest([repr(sorted(keys)).encode()]),
    }


def _digest(pieces: Iterable[bytes]) -> str:
    digest = sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:32]


def _source(checkpoint: Checkpoint) -> Iterator[bytes]:
    """Its stored checksums, and for the formats that have none, samples from all over its files."""
    for tensor in checkpoint.tensors.values():
        _, checksum = getattr(tensor.storage, "checksum", None) or (None, None)
        yield repr((tensor.path, tensor.shape, tensor.dtype.name, checksum)).encode()
    files = [file for file in checkpoint.files if file.is_file()]
    yield from sorted(_digest(_samples(file, max(2, _BLOCKS // len(files)))).encode() for file in files)


def _samples(path: Path, blocks: int) -> Iterator[bytes]:
    with opened(path) as file:
        last = max(path.stat().st_size - _BLOCK, 0)
        for start in sorted({last * number // (blocks - 1) for number in range(blocks)}):
            file.seek(start)
            yield file.read(_BLOCK)
