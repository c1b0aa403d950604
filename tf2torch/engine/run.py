"""Cut each target into tiles. Workers take them in turn: load the inputs, then compute and write the result."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Protocol

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.boxes import Box, Shape
from tf2torch.common.dtypes import Array
from tf2torch.common.errors import CheckError
from tf2torch.common.handles import kept_open
from tf2torch.engine.bits import as_bits
from tf2torch.plan import Target
from tf2torch.plan.blocked_copy import aligned_bytes, contiguous, copy_into
from tf2torch.plan.expr import Expr
from tf2torch.readers.batches import read_together
from tf2torch.readers.shared_checksum import PostponedChecks

_CALL_BYTES = 16 * 1024  # one more read costs about as much as copying this much
_WRITE_CALL_BYTES = 3 * _CALL_BYTES


def reads_for(value: Expr, tile: Box, budget: int) -> list[tuple[Tensor, Box]]:
    """What to load for a tile. Reading a little too much saves many calls, or a pass for the checksum."""
    reads = []
    for tensor, box in value.reads(tile):
        if tensor.nbytes <= budget // 4:
            box = boxes.whole(tensor.shape)
        else:
            row = tensor.dtype.itemsize
            for axis in reversed(range(1, len(box))):
                row *= tensor.shape[axis]
                if row <= min(_CALL_BYTES // 4, budget // 4):
                    box = boxes.with_axis(box, axis, 0, tensor.shape[axis])
        reads.append((tensor, box))
    return list(dict.fromkeys(reads))


def tiles(value: Expr, budget: int) -> list[Box]:
    """Halve the tile until it fits, each time along the axis that keeps reads and writes longest."""
    everything = boxes.whole(value.shape)
    if not value.nbytes:
        return []
    if sum(tensor.nbytes for tensor in value.sources()) <= budget and value.nbytes <= 2 * budget:
        return [everything]
    tile = value.shape
    memory, _ = _measure(value, tile, budget)
    can_fit = _measure(value, (1,) * len(tile), budget)[0] <= budget
    while memory > budget and max(tile, default=1) > 1:
        halves = [(*tile[:at], -(-size // 2), *tile[at + 1 :]) for at, size in enumerate(tile) if size > 1]
        (memory, _), tile = min(((_measure(value, half, budget), half) for half in halves), key=_cost)
        if not can_fit and boxes.volume(boxes.whole(tile)) * value.dtype.itemsize <= budget // 64:
            break  # smaller tiles would only read the same input more often
    return list(boxes.grid(everything, tile))


def _cost(option: tuple[tuple[int, float], Shape]) -> float:
    return option[0][1]


def _measure(value: Expr, tile: Shape, budget: int) -> tuple[int, float]:
    """Peak bytes, and the cost per element, judged on tiles from the start, the middle and the end."""
    memory, cost = 0, 0.0
    for share in (0, 1, 2):
        starts = [(size - extent) * share // 2 for size, extent in zip(value.shape, tile, strict=True)]
        box = tuple((start, start + extent) for start, extent in zip(starts, tile, strict=True))
        reads = reads_for(value, box, budget)
        loaded = sum(boxes.volume(part) * tensor.dtype.itemsize for tensor, part in reads)
        calls = sum(_runs(tensor.shape, part) for tensor, part in reads)
        memory = max(memory, loaded, boxes.volume(box) * value.dtype.itemsize // 2)
        cost += (loaded + calls * _CALL_BYTES + _runs(value.shape, box) * _WRITE_CALL_BYTES) / boxes.volume(box)
    return memory, cost


def _runs(shape: Shape, box: Box) -> int:
    return boxes.volume(box) // max(boxes.run_length(shape, box), 1)


MEMORY_BUDGET = 128 << 20  # for the loaded inputs of all workers together
_BAND_BYTES = 2 << 20
_SMALL_BYTES = 64 << 10
_BATCH_BYTES, _BATCH_TARGETS = 1 << 20, 512
_MAX_WORKERS = 4  # writes to one file are serial, so more would only wait

Progress = Callable[[int], None]  # takes the number of bytes written so far


class Sink(Protocol):
    """Receives the output. Called from several threads, with an array that is reused afterwards."""

    def write(self, key: str, box: Box, values: Array) -> None: ...

    def finish(self, key: str) -> None:
        """All of this tensor has been written."""

    def write_whole(self, tensors: Mapping[str, Array]) -> None:
        """Write and finish several small tensors."""


class Visitor:
    """A Sink that hands each piece to a function."""

    def __init__(self, visit: Callable[[str, Box, Array], object]) -> None:
        self._visit = visit

    def write(self, key: str, box: Box, values: Array) -> None:
        self._visit(key, box, values)

    def finish(self, key: str) -> None:
        pass

    def write_whole(self, tensors: Mapping[str, Array]) -> None:
        for key, values in tensors.items():
            self._visit(key, boxes.whole(values.shape), values)


def run(
    targets: Iterable[Target],
    sink: Sink,
    progress: Progress | None = None,
    *,
    budget: int = MEMORY_BUDGET,
    workers: int | None = None,
    to_file: bool = False,
) -> None:
    """`to_file` says that the sink takes only the bytes of the values, and that its work is void if this raises."""
    workers = workers or min(_usable_cores(), _MAX_WORKERS)
    execution = _Execution(sink, budget // workers, PostponedChecks() if to_file else None)
    jobs: list[Callable[[_Buffers], None]] = []
    sources: dict[Tensor, None] = {}
    batches: list[list[Target]] = []
    limit, room = min(_SMALL_BYTES, execution.budget // 4), 0
    for target in map(as_bits, targets) if to_file else targets:
        own = target.value.sources()
        made, read = target.value.nbytes, sum([tensor.nbytes for tensor in own])
        if 0 < made <= limit and read <= limit:
            if room <= 0 or len(batches[-1]) == _BATCH_TARGETS:
                batches.append([])
                room = min(_BATCH_BYTES, execution.budget // 2)
            batches[-1].append(target)
            room -= made + read
            continue
        cut = tiles(target.value, execution.budget)
        execution.tiles_left[target.key] = len(cut)
        jobs += [partial(execution.run_tile, target, tile) for tile in cut]
        sources.update(dict.fromkeys(own))
        if not cut:
            sink.finish(target.key)
    # Small tensors are all interpreter work, for which threads would only fight over its lock.
    execution.on_threads([partial(execution.run_batch, batch) for batch in batches], 1, progress)
    execution.on_threads(jobs, workers, progress)
    unchecked = [tensor for tensor in sources if tensor not in execution.checked]
    execution.on_threads([partial(_verify, tensor) for tensor in unchecked], workers, progress)
    if postponed := execution.postponed:
        execution.on_threads([lambda _: postponed.verify()] if postponed.owed else [], 1, progress)


def compute(value: Expr) -> Array:
    """The whole of one lazy tensor, in memory."""
    result = np.empty(value.shape, value.dtype.numpy)

    def store(key: str, box: Box, values: Array) -> None:
        result[boxes.index(box)] = values

    run([Target("the result", value)], Visitor(store), workers=1)
    return result


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _verify(tensor: Tensor, _: _Buffers) -> None:
    tensor.verify()


def _evaluate(target: Target, box: Box, fetch: Callable[[Tensor, Box], Array]) -> Array:
    try:
        return target.value.evaluate(box, fetch)
    except CheckError as error:
        for tensor in target.value.sources():
            tensor.verify()  # a flipped bit can look like a huge value
        raise CheckError(f"{target.key} (from {target.origin}): {error}") from None


def _band_shape(tile: Shape, itemsize: int) -> Shape:
    """Where a band cuts an axis, it takes a multiple of eight, which vector code transposes without a rest."""
    shape = boxes.leading_tile(tile, _BAND_BYTES // max(itemsize, 4))
    return tuple(size - size % 8 if 8 < size < whole else size for size, whole in zip(shape, tile, strict=True))


class _Buffers:
    """One worker's memory. Reusing it matters: fresh pages cost more than the copy into them."""

    def __init__(self, budget: int) -> None:
        self._inputs = np.empty(budget, np.uint8)  # only the part that gets used becomes resident
        self._band = aligned_bytes(_BAND_BYTES)

    def load(self, reads: Sequence[tuple[Tensor, Box]]) -> list[Array]:
        arrays: list[Array] = []
        at = 0
        for tensor, box in reads:
            shape, nbytes = boxes.extents(box), boxes.volume(box) * tensor.dtype.itemsize
            out = None
            if at + nbytes <= len(self._inputs):
                out = self._inputs[at : at + nbytes].view(tensor.dtype.numpy).reshape(shape)
                at += nbytes + -nbytes % 64
            arrays.append(tensor.read(box, out))
        return arrays

    def pack(self, values: Array) -> Array:
        if values.flags.c_contiguous:
            return values
        packed: Array = self._band[: values.nbytes].view(values.dtype).reshape(values.shape)
        copy_into(packed, values)
        return packed


class _Execution:
    def __init__(self, sink: Sink, budget: int, postponed: PostponedChecks | None) -> None:
        self.budget = budget
        self.postponed = postponed
        self.tiles_left: Counter[str] = Counter()
        self.checked: set[Tensor] = set()
        self._sink = sink
        self._written = 0
        self._lock = threading.Lock()
        self._stop = threading.Event()

    @kept_open()
    def run_batch(self, targets: Sequence[Target], _: _Buffers) -> None:
        loaded = read_together({tensor: None for target in targets for tensor in target.value.sources()})

        def fetch(tensor: Tensor, box: Box) -> Array:
            array = loaded[tensor]
            return array if box == boxes.whole(tensor.shape) else array[boxes.index(box)]

        made = {t.key: contiguous(_evaluate(t, boxes.whole(t.value.shape), fetch)) for t in targets}
        self._sink.write_whole(made)
        self._written += sum([values.nbytes for values in made.values()])

    def run_tile(self, target: Target, tile: Box, buffers: _Buffers) -> None:
        value = target.value
        reads = reads_for(value, tile, self.budget)
        loaded = dict(zip(reads, buffers.load(reads), strict=True))
        self.checked.update(tensor for (tensor, _), array in loaded.items() if array.shape == tensor.shape)

        def fetch(wanted: Tensor, box: Box) -> Array:
            around = (held for tensor, held in reads if tensor is wanted and boxes.contains(held, box))
            held = box if (wanted, box) in loaded else next(around)
            part: Array = loaded[wanted, held][boxes.index(boxes.relative(box, held))]
            return part

        for band in boxes.grid(tile, _band_shape(boxes.extents(tile), value.dtype.itemsize)):
            if self._stop.is_set():
                return
            self._sink.write(target.key, band, buffers.pack(_evaluate(target, band, fetch)))
        with self._lock:
            self._written += boxes.volume(tile) * value.dtype.itemsize
            self.tiles_left[target.key] -= 1
            complete = not self.tiles_left[target.key]
        if complete:
            self._sink.finish(target.key)

    def on_threads(self, jobs: Sequence[Callable[[_Buffers], None]], workers: int, progress: Progress | None) -> None:
        pending, failures = iter(jobs), []

        def work() -> None:
            try:
                buffers = _Buffers(self.budget)
                while not self._stop.is_set():
                    with self._lock:
                        job = next(pending, None)
                    if job is None:
                        return
                    with self.postponed.collecting() if self.postponed else nullcontext():
                        job(buffers)
            except BaseException as failure:
                failures.append(failure)
                self._stop.set()
            finally:
                ended.release()

        # Not Thread.join with a timeout: a Ctrl-C inside it can mark a live thread as ended.
        ended, started = threading.Semaphore(0), []
        try:
            for _ in range(min(workers, len(jobs))):
                thread = threading.Thread(target=work, name="tf2torch")
                thread.start()
                started.append(thread)
            for _ in started:
                while not ended.acquire(timeout=0.1):
                    if progress:
                        progress(self._written)
        except BaseException:
            self._stop.set()
            raise
        finally:
            for thread in started:  # nothing may write once the caller cleans up
                thread.join()
        if failures:
            raise failures[0]
        if progress:
            progress(self._written)
