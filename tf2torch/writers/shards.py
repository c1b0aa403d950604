"""The safetensors files of a folder: cut them, and write them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tf2torch import engine
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array
from tf2torch.distributed.team import share_out
from tf2torch.plan import Target
from tf2torch.writers.context import Context
from tf2torch.writers.safetensors import SafetensorsFile


@dataclass
class Shard:
    name: str
    targets: Sequence[Target]
    rank: int = 0  # that writes it

    @cached_property
    def file(self) -> SafetensorsFile:
        return SafetensorsFile(self.targets)

    @cached_property
    def nbytes(self) -> int:
        return sum(target.value.nbytes for target in self.targets)


def cut(targets: Sequence[Target], shard_size: int, ranks: int) -> list[Shard]:
    """Share the tensors among the ranks by bytes, then cut each rank's share into files."""
    sizes = [target.value.nbytes for target in targets]
    owners = share_out(sizes, ranks)
    groups: list[tuple[int, list[Target]]] = []
    filled = 0
    for at in sorted(range(len(targets)), key=owners.__getitem__):
        if not groups or groups[-1][0] != owners[at] or filled + sizes[at] > shard_size:
            groups.append((owners[at], []))
            filled = 0
        groups[-1][1].append(targets[at])
        filled += sizes[at]
    return [Shard(name, group, rank) for name, (rank, group) in zip(names(len(groups)), groups, strict=True)]


def names(total: int) -> list[str]:
    numbered = [f"model-{number + 1:05d}-of-{total:05d}.safetensors" for number in range(total)]
    return ["model.safetensors"] if total == 1 else numbered


def shared_out(shards: Sequence[Shard], ranks: int) -> list[Shard]:
    owners = share_out([shard.nbytes for shard in shards], ranks)
    return [replace(shard, rank=rank) for shard, rank in zip(shards, owners, strict=True)]


def labelled(shards: Sequence[Shard]) -> tuple[dict[str, tuple[Shard, Target]], list[Target]]:
    """The targets of several shards for one run of the engine, and where each of its keys belongs."""
    columns = [[(shard, target) for target in shard.targets] for shard in shards]
    if len(shards) < 2 or shards[0].targets[0].key != shards[1].targets[0].key:
        places = {target.key: (shard, target) for column in columns for shard, target in column}
        return places, [target for _, target in places.values()]
    # Each holds a part of every tensor. The parts go in a row, so that their source is read from the disk once.
    places = {f"{t.key} in {shard.name}": (shard, t) for row in zip(*columns, strict=True) for shard, t in row}
    return places, [replace(target, key=label) for label, (_, target) in places.items()]


def write(shards: Sequence[Shard], folder: Path, context: Context | None, progress: engine.Progress) -> None:
    """After an error only the finished shards are left."""
    places, targets = labelled(shards)
    sink = _Sink(places, context)
    try:
        with ExitStack() as stack:
            for shard in shards:
                sink.unfinished[shard.name] = stack.enter_context(ExitStack())
                sink.unfinished[shard.name].enter_context(shard.file.writing(folder / shard.name))
            engine.run(targets, sink, progress)
    finally:
        for name in sink.unfinished:
            (folder / name).unlink(missing_ok=True)


class _Sink:
    """Closes each shard as soon as its last tensor is written, so that an interruption spares it."""

    def __init__(self, places: dict[str, tuple[Shard, Target]], context: Context | None) -> None:
        self.unfinished: dict[str, ExitStack] = {}
        self._places, self._context = places, context
        self._left = {shard.name: len(shard.targets) for shard, _ in places.values()}
        self._lock = threading.Lock()

    def write(self, key: str, box: Box, values: Array) -> None:
        shard, target = self._places[key]
        shard.file.write(target.key, box, values)

    def finish(self, key: str) -> None:
        shard, target = self._places[key]
        shard.file.finish(target.key)
        if self._context:
            self._context.checksum(key, shard.file.written(key))
        with self._lock:
            self._left[shard.name] -= 1
            is_last = not self._left[shard.name]
        if is_last:
            self.unfinished[shard.name].close()
            del self.unfinished[shard.name]
