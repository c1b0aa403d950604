"""Measure `verify` on right torch twins of random Keras models, and on random mutants of the twins' code.

python tools/mutate_ports.py [--first-seed 0] [--models 115] [--mutants 3]
python tools/mutate_ports.py --show 17/flat/3 [--keep DIR]

A mutant counts if it runs, and plain torch differs from plain TensorFlow on one of twelve wide inputs. It is located
if the report's first mismatch is the mutated layer. Unless the change is in the constructor of a module with weights,
the nearest layer with weights that it feeds is right too, as is an output that it reaches before any such layer.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.random_models.trials import Bench


def show(name: str, folder: Path) -> None:
    seed, style, *draw = name.split("/")
    folder.mkdir(parents=True, exist_ok=True)
    for trial in Bench(int(seed), folder).trials(len(draw), [style], *map(int, draw)):
        if trial.name == name:
            source = (trial.mutant or trial.twin).source
            (folder / "twin.py").write_text(source, encoding="utf-8")
            print(source, trial, sep="\n")
            return
    sys.exit(f"{name} is no twin, and no mutant that differs.")


def measure(seeds: range, count: int, folder: Path, verbose: bool) -> bool:
    twins, mutants, left_out, unrecorded = Counter(), Counter(), Counter(), 0
    for seed in seeds:
        try:
            bench = Bench(seed, folder)
        except Exception as error:
            unrecorded += 1
            print(f"NOT RECORDED {seed}: {traceback.format_exc() if verbose else repr(error)}", flush=True)
            continue
        for trial in bench.trials(count):
            (mutants if trial.mutant else twins)[trial.outcome] += 1
            if trial.outcome not in ("right", "located"):
                print(f"{trial}\n" if verbose else str(trial).splitlines()[0], flush=True)
        left_out += bench.left_out
        if verbose:
            print(f"After seed {seed} and {time.process_time():.0f} s: {dict(twins)}, {dict(mutants)}\n", flush=True)
    share, failed = mutants["located"] / max(mutants.total(), 1), twins["alarm"] + twins["crashed"]
    print(f"\nSeeds {seeds[0]} to {seeds[-1]}, in {time.process_time():.0f} s of CPU: {unrecorded} models not recorded")
    print(f"{mutants.total()} mutants differ: {mutants['passed']} passed, {mutants['crashed']} crashed the verifier")
    print(f"{mutants['located']} were located at the right layer ({share:.1%})")
    print(f"{twins['right'] + failed} right twins: {failed} failed")
    print(f"{left_out['declared']} of them have an end with as many channels as steps, and had to declare its layout")
    print(
        f"Left out: {left_out['broken']} mutants that never run, {left_out['same']} that agree with TensorFlow, "
        f"{left_out['rearranged']} that agree in another layout, and {twins['unfit']} twins that are not right"
    )
    is_located = share >= 0.95 or not count
    return is_located and not (unrecorded or failed or mutants["passed"] or mutants["crashed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--models", type=int, default=115, help="each has three twins")
    parser.add_argument("--mutants", type=int, default=3, help="mutants that differ, for each twin")
    parser.add_argument("--verbose", action="store_true", help="print the report of each miss")
    parser.add_argument("--show", metavar="NAME", help="print the code and the report of one twin or mutant")
    parser.add_argument("--keep", metavar="DIR", type=Path, help="with --show, leave its model, mapping and code here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.show:
            show(arguments.show, arguments.keep or Path(folder))
            return
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.models)
        sys.exit(0 if measure(seeds, arguments.mutants, Path(folder), arguments.verbose) else 1)


if __name__ == "__main__":
    main()
