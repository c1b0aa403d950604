"""Which files of a folder belong to the model that is written there, and which are the user's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tf2torch.common.errors import SourceError, Tf2TorchError
from tf2torch.readers.finding.formats import SPLITS
from tf2torch.readers.journal import INSIDE
from tf2torch.readers.manifests import read_json
from tf2torch.readers.migration_record import CONTEXT, RECORD, WEIGHTS
from tf2torch.writers.changes import Changes, among
from tf2torch.writers.context import digest

INDEX, CONFIG = "model.safetensors.index.json", "config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "hf_adapter/adapter_config.json", "hf_adapter/adapter_model.safetensors"
SHARD = re.compile(r"(model|(model|rank)-\d{5,}-of-\d{5,})\.safetensors")
_MAPPING_COPY = re.compile(r"(mapping|included-\d+)\.yaml")


@dataclass
class FolderChanges:
    root: Path
    inputs: Sequence[Path]
    has_config: bool
    mappings: Mapping[str, bytes] | None  # the context's files, if there is to be one
    companions: Mapping[str, Path | bytes] = field(default_factory=dict)  # other files, by their names in `weights`

    @property
    def weights(self) -> Path:
        return self.root if self.mappings is None else self.root / WEIGHTS

    @property
    def given_config(self) -> Path | None:
        """The config that is in the output's place and that the model was built from. It stays."""
        return next(iter(among([self.weights / CONFIG], self.inputs)), None) if self.has_config else None

    @property
    def new_companions(self) -> dict[str, Path | bytes]:
        """In the source's own folder, its tokenizer is in place already."""
        return {
            name: content
            for name, content in self.companions.items()
            if isinstance(content, bytes) or not among([self.weights / name], [content])
        }

    def decide(self, names: Sequence[str] | None, force: bool) -> Changes:
        """`names` are those of the shards and their index, or None while they are not known."""
        if os.path.lexists(self.root) and not self.root.is_dir():
            raise Tf2TorchError(f"{self.root} is a file, but this name asks for a folder. Choose another name with -o.")
        earlier, record, context = self.earlier_model(), self._record(), self.root / CONTEXT
        if names is None:
            names = [path.name for path in earlier if path.parent == self.weights] or ["model*.safetensors"]
        written = [self.weights / name for name in [*names, *self.new_companions]]
        replaceable = {}  # side files
        if self.has_config and not self.given_config:
            replaceable[self.weights / CONFIG] = "model_type" in _json_in(self.weights / CONFIG)
        unedited = self.unedited_mappings()
        if self.mappings is not None:
            replaceable[context / RECORD] = bool(record)
            # Records of the first release hold no digests, so there the listing and --force must do.
            is_unknown = bool(record) and "mapping_sha256" not in record
            for name in [name for name in self.mappings if name not in self.same_mappings()]:
                replaceable[context / name] = name in unedited or is_unknown
        written += replaceable
        theirs = [path for path, is_ours in replaceable.items() if os.path.lexists(path) and not is_ours]
        spare = [context / name for name in unedited if name not in (self.mappings or ())]
        stale = [*earlier, *(path for path in spare if not among([path], self.inputs))]
        adapter = [path for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if (path := self.weights / name).is_file()]
        settings = _json_in(self.weights / ADAPTER_CONFIG)
        if settings and "base_model_name_or_path" not in settings:  # PEFT always writes that, and we never do
            stale += adapter  # beside merged weights it would be applied a second time
        else:
            theirs += [path for path in adapter if path in written]
        if record:
            stale.append(context / RECORD)
        removed = [path for path in stale if path not in written]
        return Changes(self.root, self.inputs, force, written, removed, theirs, is_occupied(self.root))

    def earlier_model(self) -> list[Path]:
        """What would be mistaken for part of the new model, with the indexes first.

        A `weights` folder is another model, unless we write there or our record lists its files.
        """
        files, below = _model_in(self.root), _model_in(self.root / WEIGHTS)
        if self.mappings is not None:
            files += below
        elif targets := self._record().get("targets"):
            listed = {str(target.get("file")) for target in targets.values() if isinstance(target, dict)}
            files += [path for path in below if path.name in listed or (path.name == INDEX and len(listed) > 1)]
        return sorted(files, key=lambda path: bool(SHARD.fullmatch(path.name)))

    def earlier_shards(self) -> list[Path]:
        return [path for path in self.earlier_model() if SHARD.fullmatch(path.name)]

    def same_mappings(self) -> list[str]:
        """Copies that are right as they are, as when a migration is repeated in place from its own context."""
        return [name for name, content in (self.mappings or {}).items() if self._mapping(name) == content]

    def unedited_mappings(self) -> list[str]:
        digests = self._record().get("mapping_sha256")
        names = filter(_MAPPING_COPY.fullmatch, digests if isinstance(digests, dict) else ())
        return [name for name in names if digests and digest(self._mapping(name) or b"") == digests[name]]

    def _mapping(self, name: str) -> bytes | None:
        path = self.root / CONTEXT / name
        return path.read_bytes() if path.is_file() else None

    def _record(self) -> dict[str, Any]:
        record = _json_in(self.root / CONTEXT / RECORD)
        return record if "tf2torch" in record and isinstance(record.get("targets"), dict) else {}


def is_occupied(folder: Path) -> bool:
    return folder.is_dir() and any(entry.name != INSIDE for entry in folder.iterdir())


def _model_in(folder: Path) -> list[Path]:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return [file for file in files if file.name in (INDEX, SPLITS) or SHARD.fullmatch(file.name)]


def _json_in(path: Path) -> dict[str, Any]:
    with suppress(SourceError):
        if path.is_file():
            return read_json(path)
    return {}
