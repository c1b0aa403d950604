"""The `context/` of an output: the mapping as used, and a record from which to audit and repeat the migration."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from fastcrc.crc32 import iscsi as crc32c

from tf2torch import __version__
from tf2torch.checkpoint import Checkpoint
from tf2torch.plan import Plan
from tf2torch.readers.migration_record import RECORD, RECORD_VERSION


def digest(content: bytes) -> str:
    from hashlib import sha256

    return sha256(content).hexdigest()


class Context:
    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, mappings: Mapping[str, bytes], options: Mapping[str, Any]
    ) -> None:
        self._checkpoint, self._plan, self.mappings, self._options = checkpoint, plan, mappings, options
        self.checksums: dict[str, dict[str, str]] = {}

    def checksum(self, key: str, chunks: Iterable[memoryview]) -> None:
        from hashlib import sha256

        sha, crc = sha256(), 0
        for chunk in chunks:
            sha.update(chunk)
            crc = crc32c(chunk, crc)
        self.checksums[key] = {"sha256": sha.hexdigest(), "crc32c": f"{crc:08x}"}

    def write(self, folder: Path, shards: Mapping[str, str], theirs: Collection[str]) -> None:
        """`theirs` are the mappings in this place that the user has edited, which the record must not call ours."""
        plan, checkpoint = self._plan, self._checkpoint
        targets = {
            key: {
                "shape": target.value.shape,
                "dtype": target.value.dtype.name,
                "file": shards[key],
                "sources": [tensor.path for tensor in target.value.sources()],
                "ops": target.steps,
                "rule": target.where,
                **self.checksums[key],
            }
            for key, target in plan.targets.items()
        }
        record = {
            "version": RECORD_VERSION,
            "tf2torch": __version__,
            "source": {
                "location": checkpoint.location,
                "format": checkpoint.kind,
                "file_sizes": {file.name: file.stat().st_size for file in checkpoint.files if file.is_file()},
            },
            "mapping": next(iter(self.mappings)),
            "mapping_sha256": {name: digest(text) for name, text in self.mappings.items() if name not in theirs},
            "options": self._options,
            "notes": plan.notes,
            "targets": targets,
            "ignored": [tensor.path for tensor in plan.ignored],
            "set_aside": {tensor.path: tensor.role for tensor in plan.set_aside},
        }
        folder.mkdir(exist_ok=True)
        (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n")
        for name, content in self.mappings.items():
            (folder / name).write_bytes(content)
