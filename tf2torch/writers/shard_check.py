"""Compare the shards that exist with what the source and the mapping give now, so that no record is trusted."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path

import numpy as np

from tf2torch import engine
from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import SourceError
from tf2torch.distributed.team import Team
from tf2torch.readers.safetensors import open_safetensors
from tf2torch.writers.context import Context
from tf2torch.writers.shards import Shard, labelled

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
