"""Time whole processes against one another."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TF2TORCH = str(Path(sys.executable).with_name("tf2torch"))
ENVIRONMENT = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
_TOUCH = "import mmap, sys; m = mmap.mmap(-1, int(sys.argv[1]), mmap.MAP_PRIVATE)\n"
_TOUCH += "if hasattr(mmap, 'MADV_HUGEPAGE'): m.madvise(mmap.MADV_HUGEPAGE)\n"
_TOUCH += "for at in range(0, len(m), mmap.PAGESIZE): m[at] = 1"


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    cpu_seconds: float = 0


def measure(*command: object, folder: Path | None = None) -> Run:
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=ENVIRONMENT, cwd=folder)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read().decode()}")
    peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Run(seconds, peak_mib, usage.ru_utime + usage.ru_stime)


def touch_memory(nbytes: float) -> None:
    """A virtual machine's host takes back free memory, and the first write to it is then many times slower.

    In a process of its own, since a child's peak memory starts from its parent's.
    """
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    measure(sys.executable, "-S", "-c", _TOUCH, int(min(nbytes, total / 4)))


def race(commands: dict[str, list[object]], repeats: int, output: Path, touched: float = 0) -> list[Run]:
    """The first round only warms the cache. Each is shuffled, since a run's time depends on what ran just before.

    `touched` is how many bytes of memory to touch and free before each run.
    """
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    shuffler = random.Random(0)
    for _ in range(repeats + 1):
        for name in shuffler.sample(list(runs), len(runs)):
            output.unlink(missing_ok=True)
            os.sync()
            if touched:
                touch_memory(touched)
            runs[name].append(measure(*commands[name]))
    output.unlink(missing_ok=True)
    results = []
    for name, (_, *timed) in runs.items():
        times = [run.seconds for run in timed]
        results.append(result := Run(statistics.median(times), max(run.peak_mib for run in timed)))
        print(f"  {name}: {result.seconds:.2f} s ({min(times):.2f}–{max(times):.2f}), {result.peak_mib:,.0f} MiB")
    return results


def verdict(label: str, value: float, limit: float, at_most: bool = True) -> bool:
    met = value <= limit if at_most else value >= limit
    target = f"at {'most' if at_most else 'least'} {limit:.3g}"
    print(f"  {label}: {value:.3g} (target: {target}) {'met' if met else 'MISSED'}")
    return met


def command_of(checkout: Path) -> list[object]:
    """The `tf2torch` command of a checkout, whichever one is installed."""
    start = f"import sys; sys.path.insert(0, {str(checkout)!r}); from tf2torch.cli import run; run()"
    return [sys.executable, "-c", start]


def copying(files: list[Path], output: Path) -> list[object]:
    if len(files) > 1:
        return ["sh", "-c", 'cat "$@" > "$0"', output, *files]
    return ["cp", *(["--reflink=never"] if sys.platform == "linux" else []), *files, output]
