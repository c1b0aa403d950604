"""A bundle's data files, and what is wrong with them."""

from pathlib import Path

from tf2torch.common.text import count
from tf2torch.readers.impostors import explain_impostor

_REPORTED = 3


class Shards:
    def __init__(self, index: Path, total: int) -> None:
        self._prefix = str(index.absolute()).removesuffix(".index")
        self.total = total
        self._files: dict[int, tuple[Path, int | None]] = {}
        self._needed: dict[int, int] = {}

    def claim(self, shard: int, end: int) -> tuple[Path, str | None]:
        """The file of a shard that should reach byte `end`, and the fault if it does not."""
        if shard not in self._files:
            path = Path(f"{self._prefix}.data-{shard:05d}-of-{self.total:05d}")
            self._files[shard] = path, path.stat().st_size if path.is_file() else None
        if end > self._needed.get(shard, -1):
            self._needed[shard] = end
        return self._files[shard][0], self._fault(shard, end)

    def paths(self) -> list[Path]:
        return [path for path, _ in self._files.values()]

    def damage(self) -> list[str]:
        faults = [fault for shard, end in sorted(self._needed.items()) if (fault := self._fault(shard, end))]
        for shard, (path, size) in self._files.items():
            # A pointer or an error page can be longer than the small shard that it stands in for.
            if size and size > self._needed[shard] and (impostor := explain_impostor(path)):
                faults.append(impostor)
        if len(faults) > _REPORTED:
            faults[_REPORTED:] = [f"The same goes for {count(len(faults) - _REPORTED, 'more shard')}."]
        return faults

    def _fault(self, shard: int, end: int) -> str | None:
        path, size = self._files[shard]
        if size is None:
            return (
                f"{path} is missing (shard {shard + 1} of {self.total}). "
                "Copy every .data file of the checkpoint next to its .index file."
            )
        if size >= end:
            return None
        return explain_impostor(path) or (
            f"{path} is cut off (truncated): it has {size:,} bytes, and the index expects at least "
            f"{end:,}. Fetch or copy it again."
        )
