"""Time tf2torch against the usual scripts and against `cp`, as whole processes in one run.

    python tools/benchmark.py [CASE ...] [--gigabytes 2] [--repeats 5] [--folder DIR] [--no-script] [--against DIR]

Needs the development environment, and three times the workload in free disk space. `large` runs only when
named, and takes ten times the workload. The script for `bert` makes a second environment with transformers 4.
"""

import argparse
import compileall
import os
import platform
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarking.timing import Run, command_of, copying, measure, race, verdict
from oracle_environment import make_environment

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ROOT / "tools/benchmarking"
TF2TORCH = command_of(ROOT)
CENTERNET = ROOT.parent / "shared/centernet/garden"
LIST_VARIABLES = "import sys, tensorflow as tf; print(tf.train.list_variables(sys.argv[1]))"
REQUIRE_KERNELS = """import sys
sys.path.insert(0, sys.argv[1])
from tf2torch.plan.kernels import compiled
sys.exit(0 if compiled else "The kernels are missing or out of date. Run: python setup.py build_ext --inplace")
"""
MAPPING = """version: 1
rules:
  - {from: "dense_{i}", to: "dense_{i}", layer: dense, optional: true}
  - {from: "conv_{i}", to: "conv_{i}", layer: conv, optional: true}
"""


@dataclass(frozen=True)
class Case:
    workload: str = "mixed"
    source: str = "model.ckpt"
    script: str = "checkpoint"
    output: str = "out.safetensors"
    dtype: str = ""
    times_faster: float | None = None
    times_cp: float = 1.5


MIGRATIONS = {
    "mixed": Case(times_faster=5),
    "float16": Case(dtype="float16"),
    "bfloat16": Case(dtype="bfloat16"),
    "pt": Case(output="out.pt", times_faster=3),
    "dense": Case("dense"),
    "conv": Case("conv"),
    "h5": Case("keras", "model.h5", "h5", times_faster=3, times_cp=1.8),
    "keras": Case("keras", "model.keras", "keras", times_cp=1.8),
    "bert": Case("bert", script="bert", output="out.pt"),
}


class Bench:
    def __init__(self, folder: Path, gigabytes: float, repeats: int, with_script: bool, other: Path | None) -> None:
        self.folder, self.gigabytes, self.repeats = folder, gigabytes, repeats
        self.with_script, self.other = with_script, other
        self.mapping, self._held = folder / "mapping.yaml", ()
        self.mapping.write_text(MAPPING)

    def workload(self, kind: str, name: str, size: float) -> tuple[Path, list[Path]]:
        """The source and its data files. One workload at a time is kept on disk."""
        if self._held != (kind, name, size):
            for path in self.folder.glob("model*"):
                path.unlink()
            measure(sys.executable, SCRIPTS / "workloads.py", kind, self.folder / name, size)
            self._held = (kind, name, size)
        files = sorted(self.folder.glob(f"{name}.data-*")) or [self.folder / name]
        print(f"  {sum(path.stat().st_size for path in files) / 1e9:.3g} GB")
        return self.folder / name, files

    def migration(self, case: Case) -> list[bool]:
        source, files = self.workload(case.workload, case.source, self.gigabytes)
        is_bert, output, dtype = case.script == "bert", self.folder / case.output, case.dtype or "float32"
        ours = [*TF2TORCH, "migrate", source, "--mapping", "bert" if is_bert else self.mapping, "-o", output]
        ours += ["--dtype", case.dtype] if case.dtype else []
        commands = {"cp": copying(files, output), "tf2torch": ours}
        measure(*ours)
        if self.with_script:
            usual = [make_environment() if is_bert else sys.executable, SCRIPTS / "usual.py", case.script, source]
            other = self.folder / f"usual-{case.output}"
            measure(*usual, other, dtype)
            measure(sys.executable, SCRIPTS / "compare.py", output, other)
            other.unlink()
            commands["usual script"] = [*usual, output, dtype]
        else:
            measure(sys.executable, SCRIPTS / "compare.py", output, source, case.script, dtype)
        copy, us, *script = race(commands, self.repeats, output, touched=self._to_touch(files))
        met = [verdict("Peak MiB", us.peak_mib, 200), verdict("Times cp", us.seconds / copy.seconds, case.times_cp)]
        if script and case.times_faster:
            met.append(verdict("Times faster", script[0].seconds / us.seconds, case.times_faster, at_most=False))
        elif script:
            print(f"  Times faster: {script[0].seconds / us.seconds:.3g}")
        return met

    def _to_touch(self, files: list[Path]) -> float:
        return 1e9 + 1.5 * sum(path.stat().st_size for path in files)

    def against_cp(self, kind: str, size: float, repeats: int, other: Path | None = None) -> list[Run]:
        (source, files), output = self.workload(kind, "model.ckpt", size), self.folder / "out.safetensors"
        arguments = ["migrate", source, "--mapping", self.mapping, "-o", output]
        commands = {"cp": copying(files, output), "tf2torch": [*TF2TORCH, *arguments]}
        commands |= {f"tf2torch in {other}": [*command_of(other), *arguments]} if other else {}
        measure(*commands["tf2torch"])
        measure(sys.executable, SCRIPTS / "compare.py", output, source, "checkpoint")
        return race(commands, repeats, output, touched=self._to_touch(files))

    def tiny(self) -> list[bool]:
        _, few = self.against_cp("tiny", 10_000, self.repeats)
        _, many, *other = self.against_cp("tiny", 100_000, self.repeats, self.other)
        return [
            verdict("Peak MiB", many.peak_mib, 200),
            verdict("Time of 100,000 tensors against 10,000", many.seconds / few.seconds, 12),
            *(verdict("Share of the other checkout's time", many.seconds / run.seconds, 0.5) for run in other),
        ]

    def large(self) -> list[bool]:
        _, kernel = self.against_cp("kernel", 2 * self.gigabytes, self.repeats)
        copy_small, small = self.against_cp("mixed", self.gigabytes, self.repeats)
        copy_large, large = self.against_cp("mixed", 10 * self.gigabytes, 1)
        limit = max(12, copy_large.seconds / copy_small.seconds)
        return [
            verdict("Peak MiB for one kernel", kernel.peak_mib, 300),
            verdict("Peak MiB for ten times the bytes", large.peak_mib, 300),
            verdict("Time for ten times the bytes, against 12 or cp's ratio", large.seconds / small.seconds, limit),
        ]

    def tree(self) -> list[bool]:
        if not CENTERNET.exists():
            print("  Not timed, since ../shared is absent.")
            return []
        listing = [sys.executable, "-c", LIST_VARIABLES, CENTERNET]
        commands = {"list_variables": listing, "tf2torch tree": [*TF2TORCH, "tree", CENTERNET]}
        theirs, ours = race(commands, self.repeats, self.folder / "unused")
        return [verdict("Share of TensorFlow's time", ours.seconds / theirs.seconds, 0.1)]


def main() -> None:
    usual = [*MIGRATIONS, "tiny", "tree"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(usual)}, large")
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where to put the workload (default: the temporary folder)")
    parser.add_argument(
        "--no-script", action="store_true", help="leave out the usual scripts; check against the source"
    )
    parser.add_argument("--against", type=Path, metavar="DIR", help="another checkout, to time on `tiny` as well")
    arguments = parser.parse_args()
    other = arguments.against and arguments.against.resolve()
    if other and not (other / "tf2torch/cli/__init__.py").is_file():
        parser.error(f"{other} is not a checkout of tf2torch")
    if unknown := set(arguments.cases) - {*usual, "large"}:
        parser.error(f"no such case: {', '.join(unknown)}")
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for checkout in filter(None, (ROOT, other)):
        compileall.compile_dir(checkout / "tf2torch", quiet=1)  # pip does this as it installs, unless editable
    measure(sys.executable, "-c", REQUIRE_KERNELS, ROOT)
    met = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder), arguments.gigabytes, arguments.repeats, not arguments.no_script, other)
        for name in arguments.cases or usual:
            print(name, flush=True)
            met += bench.migration(MIGRATIONS[name]) if name in MIGRATIONS else getattr(bench, name)()
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
