"""Processes that work in step, so that an error on one ends all of them.

All that they say goes through one kind of round. A rank that fails therefore always finds its partners in a
matching call, whether they are busy, waiting or failing too.
"""

from __future__ import annotations

import copy
import heapq
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from tf2torch.common.errors import Tf2TorchError

T = TypeVar("T")
_SECONDS_BETWEEN_ROUNDS = 0.2


class RankLostError(Tf2TorchError):
    """Another rank no longer answers."""


class _Word(NamedTuple):
    busy: bool = False
    written: int = 0
    value: Any = None
    error: Tf2TorchError | None = None


class Team:
    """By default, one process on its own. `gather` trades a value for those of all ranks, in rank order."""

    def __init__(self, rank: int = 0, size: int = 1, gather: Callable[[Any], list[Any]] = lambda word: [word]) -> None:
        self.rank, self.size, self.leads = rank, size, rank == 0
        self.failed = False  # and every rank knows it
        self.on_progress: Callable[[int], None] | None = None  # takes the bytes written by all ranks
        self._gather = gather
        self._written = 0
        self._last_round = time.monotonic()

    @contextmanager
    def together(self) -> Iterator[None]:
        """The block succeeds on all ranks, or raises on all."""
        try:
            yield
        except Exception as error:
            if self.size == 1 or self.failed or isinstance(error, RankLostError):
                raise
            try:
                self._round(_Word(error=_portable(error)))
            except Tf2TorchError as shared:
                raise shared from (None if isinstance(error, Tf2TorchError) else error)
        self._wait()

    def share(self, value: T) -> list[T]:
        """Wait for all ranks, and return the value of each."""
        self._wait()
        return [word.value for word in self._round(_Word(written=self._written, value=value))]

    def led(self, work: Callable[[], T]) -> T:
        """Only the first rank does this work. All get its result."""
        result: T = self.share(work() if self.leads else None)[0]  # type: ignore[assignment]
        return result

    def agree(self, facts: Mapping[str, object]) -> None:
        first, *others = self.share(facts)
        for rank, theirs in enumerate(others, 1):
            if differing := [name for name in first if theirs.get(name) != first[name]]:
                raise Tf2TorchError(
                    f"Ranks 0 and {rank} disagree about the {' and the '.join(differing)}. "
                    "Give every rank the same arguments, and the same copy of each file."
                )

    def tick(self, written: int | None = None) -> None:
        """Call this often during long work: it reports progress, and raises if another rank has failed."""
        self._written = self._written if written is None else written
        if self.size == 1 or time.monotonic() - self._last_round > _SECONDS_BETWEEN_ROUNDS:
            self._round(_Word(True, self._written))

    def _wait(self) -> None:
        while any(word.busy for word in self._round(_Word(written=self._written))):
            pass  # each round blocks until the busy ranks next tick

    def _round(self, word: _Word) -> list[_Word]:
        words: list[_Word] = self._gather(word)
        self._last_round = time.monotonic()
        errors = {rank: word.error for rank, word in enumerate(words) if word.error}
        for rank, error in errors.items():
            self.failed = True
            if len(errors) < self.size or len(set(map(str, errors.values()))) > 1:
                error = copy.copy(error)
                error.args = (f"On rank {rank}: {error}",)
            raise error
        if self.on_progress:
            self.on_progress(sum(word.written for word in words))
        return words


def _portable(error: Exception) -> Tf2TorchError:
    if isinstance(error, Tf2TorchError):
        return error
    return Tf2TorchError("Ran out of memory." if isinstance(error, MemoryError) else f"{type(error).__name__}: {error}")


def share_out(sizes: Sequence[int], ranks: int) -> list[int]:
    """A rank for each piece of work: the largest first, each to the rank that has the least."""
    loads, owners = [(0, rank) for rank in range(ranks)], [0] * len(sizes)
    if ranks > 1:
        for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
            load, owners[at] = loads[0]
            heapq.heapreplace(loads, (load + sizes[at], owners[at]))
    return owners
