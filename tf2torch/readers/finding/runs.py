"""Choose one checkpoint from each training run in a folder, by its `checkpoint` file or its steps."""

import codecs
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tf2torch.common.text import natural_key
from tf2torch.readers.finding.formats import Found

_LINE = re.compile(rb'^\s*(all_)?model_checkpoint_paths?\s*:\s*"(.*)"\s*$', re.MULTILINE)
_MAX_SIZE = 1 << 24


class SaveRecord(NamedTuple):
    latest: str | None = None
    earlier: tuple[str, ...] = ()


def read_state_file(folder: Path) -> SaveRecord:
    path = folder / "checkpoint"
    if not path.is_file() or path.stat().st_size > _MAX_SIZE:
        return SaveRecord()
    found = _LINE.findall(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    latest = next((_unescape(value) for earlier, value in found if not earlier), None)
    return SaveRecord(latest, tuple(_unescape(value) for earlier, value in found if earlier))


def base_name(recorded: str) -> str:
    """The last part of a path that may have been written on another system."""
    return re.split(r"[/\\]", recorded)[-1]


def _unescape(value: bytes) -> str:
    def byte(found: re.Match[bytes]) -> bytes:
        return bytes([int(found[1], 8)]) if found[1] else found[2]

    return re.sub(rb"\\([0-3][0-7]{2})|\\([\\'\"])", byte, value).decode("utf-8", "replace")


_STEP = re.compile(r"(.*)-(\d{1,30})((?:\.ckpt)?)", re.DOTALL)


def run_of(prefix: str) -> str:
    """What the saves of one training run have in common."""
    step = _STEP.fullmatch(prefix)
    return step[1] + step[3] if step else prefix


def newest_of_each_run(folder: Path, saves: Mapping[str, Found]) -> list[Found]:
    record = read_state_file(folder)
    one_run = len(saves) > 1 and {base_name(path) for path in record.earlier} >= set(saves)
    runs: dict[str | None, list[str]] = {}
    for prefix in sorted(saves, key=natural_key):
        runs.setdefault(None if one_run else run_of(prefix), []).append(prefix)

    latest = None if record.latest is None else base_name(record.latest)
    here = record.latest is not None and _is_in(folder, record.latest)
    found = []
    for run in runs.values():
        newest = max(run, key=_step)
        chosen = latest if latest is not None and latest in run and (here or one_run) else newest
        remark = f", the newest of {len(run)}" if len(run) > 1 else ""
        if chosen != newest:
            remark = f", which the `checkpoint` file names as the latest of {len(run)}"
        elif latest is not None and latest in run:
            if chosen != latest:  # the folder was moved, or its run began from another one's save
                remark += (
                    f" (the `checkpoint` file names {latest}, but by a path in another folder, {record.latest}; "
                    f"name {saves[latest].label} to open that save)"
                )
        elif record.latest not in (None, ".") and len(runs) == 1:  # a dot stands for the prefix `folder/`
            remark += f" (the `checkpoint` file names {record.latest}, which is not in this folder)"
        found.append(saves[chosen].because(remark))
    return found


def _is_in(folder: Path, recorded: str) -> bool:
    if "\\" in recorded or "\0" in recorded:
        return False
    return (folder / f"{recorded}.index").parent.resolve() == folder.resolve()


def _step(prefix: str) -> int:
    step = _STEP.fullmatch(prefix)
    return int(step[2]) if step else -1
