"""The safetensors files of a folder: cut them, write them, and check those that a resumed run finds."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from tf2torch import engine
from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError
from tf2torch.distributed.team import Team, share_out
from tf2torch.plan import Target
from tf2torch.readers.safetensors import open_safetensors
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
            engine.run(targets, sink, progress, to_file=True)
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

    def write_whole(self, tensors: Mapping[str, Array]) -> None:
        for _, keys in groupby(tensors, lambda key: self._places[key][0].name):
            own = list(keys)
            self._places[own[0]][0].file.write_whole({self._places[key][1].key: tensors[key] for key in own})
            for key in own:
                self.finish(key)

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


_CHECKSUM_ELEMENTS = 1 << 18


class State(Enum):
    ABSENT = auto()  # or unfinished, or cut off
    OTHER = auto()  # a sound file with other values
    RIGHT = auto()


def stored_in(path: Path) -> dict[str, Tensor] | None:
    """None unless the file opens. A shard's header is written last, so an unfinished one does not."""
    try:
        return open_safetensors(path, {}).tensors if path.is_file() else None
    except SourceError:
        return None


def check(shards: Sequence[Shard], folder: Path, context: Context | None, team: Team) -> dict[str, State]:
    states, stored = {}, {}
    for shard in shards:
        stored[shard.name] = stored_in(folder / shard.name) or {}
        states[shard.name] = _by_header(shard, folder / shard.name, stored[shard.name])
    places, targets = labelled([shard for shard in shards if states[shard.name] is State.RIGHT])
    own = threading.local()

    def compare(label: str, box: Box, values: Array) -> None:
        shard, target = places[label]
        if states[shard.name] is State.RIGHT:
            if len(getattr(own, "buffer", ())) < values.nbytes:
                own.buffer = np.empty(values.nbytes, "u1")
            room = own.buffer[: values.nbytes].view(values.dtype).reshape(values.shape)
            found, bits = stored[shard.name][target.key].read(box, room), f"u{values.itemsize}"
            if not np.array_equal(found.view(bits), values.view(bits)):
                states[shard.name] = State.OTHER

    engine.run(targets, engine.Visitor(compare), lambda _: team.tick())
    for name, tensors in stored.items():
        if context and states[name] is State.RIGHT:
            for key, tensor in tensors.items():
                context.checksum(key, _chunks(tensor))
                team.tick()
    return states


def _by_header(shard: Shard, path: Path, stored: dict[str, Tensor]) -> State:
    if not stored:
        return State.ABSENT
    expected = {target.key: (target.value.shape, target.value.dtype) for target in shard.targets}
    if {key: (tensor.shape, tensor.dtype) for key, tensor in stored.items()} != expected:
        return State.OTHER
    with path.open("rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__")
    return State.RIGHT if metadata == {"format": "pt"} and path.stat().st_size == shard.file.size else State.OTHER


def _chunks(tensor: Tensor) -> Iterator[memoryview]:
    for box in boxes.grid(boxes.whole(tensor.shape), boxes.leading_tile(tensor.shape, _CHECKSUM_ELEMENTS)):
        yield tensor.read(box).reshape(-1).view("u1").data
