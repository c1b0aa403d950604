"""Teams made of torch.distributed's process groups."""

from __future__ import annotations

import gc
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require
from tf2torch.distributed.team import RankLostError, Team

_TO_JOIN = timedelta(minutes=2)
_TO_ANSWER = timedelta(days=1)  # a rank may be downloading or inferring; one that died closes its sockets


def team_of(group: Any) -> Team:
    if group is None or isinstance(group, Team):
        return group or Team()
    dist = require("torch", "`group`").distributed
    if not isinstance(group, dist.ProcessGroup):
        raise Tf2TorchError("`group` takes a process group that this rank is in, such as dist.group.WORLD.")
    return team_across([group])


def team_across(groups: Sequence[Any]) -> Team:
    """The ranks of a mesh, given this rank's group along each of its axes."""
    rank, size = 0, 1
    for group in groups:
        rank, size = rank + group.rank() * size, size * group.size()
    return Team(rank, size, partial(_gather, groups))


def _gather(groups: Sequence[Any], word: Any) -> list[Any]:
    import torch.distributed as dist

    words = [word]
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        try:
            dist.all_gather_object(gathered, words, group)
        except RuntimeError as error:
            raise RankLostError("Another rank has stopped: it was killed, or can no longer be reached.") from error
        words = [word for theirs in gathered for word in theirs]
    return words


def is_launched() -> bool:
    """Whether torchrun, or a launcher like it, started this process as one of several."""
    size = os.environ.get("WORLD_SIZE", "")
    return size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


class Launch:
    """The command's own gloo group."""

    def __init__(self) -> None:
        dist = self._dist = require("torch", "Running on several ranks").distributed
        # Python's handlers cannot run while torch waits, and there is nothing to clean up yet.
        handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=_TO_JOIN))
            self._store = dist.PrefixStore(f"tf2torch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            self._store.set(f"here/{rank}", "")
            self._store.wait([f"here/{other}" for other in range(size)], _TO_JOIN)
            dist.init_process_group("gloo", store=self._store, rank=rank, world_size=size, timeout=_TO_ANSWER)
        except (RuntimeError, ValueError) as error:
            raise Tf2TorchError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the ranks did not meet: {str(error).splitlines()[0]}\n"
                "Run this command on every rank, or set WORLD_SIZE=1 to run it alone."
            ) from None
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        self.team = team_across([dist.group.WORLD])

    def should_report(self) -> bool:
        """True on one rank only, even if the first rank is the one that was lost."""
        if self.team.failed:
            return self.team.leads
        try:
            return bool(self._store.add("reported", 1) == 1)
        except RuntimeError:
            return True

    def leave(self) -> None:
        with suppress(RuntimeError):
            if self.team.failed:
                self._dist.barrier()  # torchrun ends every rank once one exits, perhaps before the error is printed
            self._dist.destroy_process_group()
        # Only freeing the group joins gloo's threads. One that outlives the interpreter aborts the process.
        del self.team
        gc.collect()
