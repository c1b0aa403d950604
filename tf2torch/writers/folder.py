"""What a folder holds: Hugging Face shards and their index, or a file for each tensor-parallel rank."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tf2torch.common.boxes import volume, whole
from tf2torch.mapping.splits import TensorParallel
from tf2torch.plan import Target
from tf2torch.readers.finding.formats import SPLITS
from tf2torch.readers.migration_record import CONTEXT, WEIGHTS
from tf2torch.writers import shards
from tf2torch.writers.context import Context
from tf2torch.writers.folder_changes import CONFIG, INDEX, FolderChanges
from tf2torch.writers.shards import Shard

_SPLITS_VERSION = 1


@dataclass
class Folder:
    targets: Sequence[Target]
    shard_size: int
    parallel: TensorParallel | None
    config: dict[str, Any] | None
    context: Context | None
    changes: FolderChanges

    def weights_in(self, root: Path) -> Path:
        return root / WEIGHTS if self.context else root

    def shards(self, ranks: int) -> list[Shard]:
        if not (parallel := self.parallel):
            return shards.cut(self.targets, self.shard_size, ranks)
        return [
            Shard(
                f"rank-{number:05d}-of-{parallel.ranks:05d}.safetensors",
                [parallel.part(target, number) for target in self.targets],
                number % ranks,
            )
            for number in range(parallel.ranks)
        ]

    def shards_as_listed(self, listed: Mapping[str, Sequence[str]], ranks: int) -> list[Shard] | None:
        """The files of an earlier run, shared among the ranks of this one. None if they are not this plan's."""
        if self.parallel:
            return self.shards(ranks)
        targets = {target.key: target for target in self.targets}
        holds_each_once = sorted(key for keys in listed.values() for key in keys) == sorted(targets)
        if not (holds_each_once and all(listed.values()) and list(listed) == shards.names(len(listed))):
            return None
        return shards.shared_out([Shard(name, [targets[key] for key in keys]) for name, keys in listed.items()], ranks)

    def possible_cuts(self, first_name: str) -> Iterator[list[Shard]]:
        """How any number of ranks would have cut the files that this one is among."""
        total = re.search(r"-of-(\d+)", first_name)
        for ranks in range(1, min(int(total[1]), len(self.targets)) + 1 if total and not self.parallel else 2):
            cut = self.shards(ranks)
            if any(shard.name == first_name for shard in cut):
                yield cut

    def index_name(self, files: int) -> str | None:
        return SPLITS if self.parallel else INDEX if files > 1 else None

    def names(self, written: Sequence[Shard]) -> list[str]:
        return [*(shard.name for shard in written), *filter(None, [self.index_name(len(written))])]

    def describe(self, root: Path, written: Sequence[Shard]) -> None:
        """Write all that is not a shard."""
        weights = self.weights_in(root)
        homes = {target.key: shard.name for shard in written for target in shard.targets}
        if self.parallel:
            cuts = {key: asdict(cut) for key, cut in self.parallel.cuts.items()}
            files = [shard.name for shard in written]
            _write_json(weights / SPLITS, {"version": _SPLITS_VERSION, "files": files, "splits": cuts})
        elif len(written) > 1:
            totals = {
                "total_parameters": sum(volume(whole(target.value.shape)) for target in self.targets),
                "total_size": sum(shard.nbytes for shard in written),
            }
            _write_json(weights / INDEX, {"metadata": totals, "weight_map": homes})
        if self.config is not None and not self.changes.given_config:
            _write_json(weights / CONFIG, self.config)
        for name, content in self.changes.new_companions.items():
            (weights / name).parent.mkdir(exist_ok=True)
            (weights / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
        if self.context:
            theirs = set(self.changes.same_mappings()) - set(self.changes.unedited_mappings())
            self.context.write(root / CONTEXT, homes, theirs)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
