"""Score `tf2torch map` on ports whose true mappings are known, by the values that it writes.

python tools/score_map.py [CASE...] [--mode graph] [--cache DIR] [--verbose]
python tools/score_map.py --scaling   # the time for N and for 10 N layers

The torch modules are renamed and defined in shuffled order, except in the modes that end in -named.
`weights` has no graph, and `order` is a baseline that pairs layers of one kind and shape in their order.
The exit status is 1 if `map` makes any wrong pair, pairs under 99% with a graph, or contradicts itself.
"""

import argparse
import os
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.inference.architectures import ARCHITECTURES, SCALING, prepare
from tests.inference.scoring import MODES, score

COLUMNS = ("Case", "Mode", "Right", "Wrong", "Open", "Seconds", "Lines")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, [*cells, *[""] * (len(COLUMNS) - len(cells))])) + " |", flush=True)


def table(names: list[str], modes: list[str], cache: Path, seed: int, verbose: bool) -> bool:
    print_row(*COLUMNS)
    print("|---|---|" + "--:|" * (len(COLUMNS) - 2))
    passed, notes, totals = True, [], {}
    for name in names:
        if not (ARCHITECTURES | SCALING)[name].is_available:
            print_row(name, "skipped: ../shared is absent")
            continue
        case = prepare(name, cache)
        for mode in (mode for mode in modes if case.architecture.hints or not MODES[mode].hinted):
            try:
                result = score(case, mode, seed)
            except Exception as error:  # one crash should not cost the other rows
                print_row(name, mode, type(error).__name__)
                notes.append((name, mode, traceback.format_exc() if verbose else str(error)))
                passed = False
                continue
            counts = len(result.right), len(result.wrong), len(result.open)
            totals.setdefault(mode, []).append(counts)
            excused = f" ({len(result.excused)} symmetric)" if result.excused else ""
            cost = [] if result.seconds is None else [f"{result.seconds:.1f}", result.lines]
            print_row(name, mode, *counts[:2], f"{counts[2]}{excused}", *cost)
            passed &= result.is_acceptable(mode)
            notes.append((name, mode, result.details() if verbose or not result.is_acceptable(mode) else ""))
    for mode, rows in totals.items():
        if len(rows) > 1:
            print_row(f"**All {len(rows)}**", mode, *map(sum, zip(*rows, strict=True)))
    for name, mode, text in notes:
        if text:
            print(f"\n{name}, {mode}:\n{textwrap.indent(text, '    ')}")
    return passed


def scaling(modes: list[str], cache: Path, seed: int) -> bool:
    """The best of three runs, since the first also pays for imports."""
    passed, cases = True, [prepare(name, cache) for name in SCALING]
    for mode in modes:
        runs = [[score(case, mode, seed) for _ in range(3)] for case in cases]
        seconds = [min(result.seconds for result in results) for results in runs]
        for name, best, (result, *_) in zip(SCALING, seconds, runs, strict=True):
            print(f"{name}, {mode}: {best:.2f} s; {result.share:.0%} right, {len(result.wrong)} wrong")
            passed &= result.is_acceptable(mode)
        print(f"Ten times the layers take {seconds[1] / seconds[0]:.1f} times as long.")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--mode", nargs="+", action="extend", choices=MODES, help="by default all")
    parser.add_argument("--cache", type=Path, help="keep the cases here, so that later runs need no TensorFlow")
    parser.add_argument("--seed", type=int, default=0, help="of the disguise")
    parser.add_argument("--scaling", action="store_true", help="time a residual net of 101 and of 1,001 layers")
    parser.add_argument("--verbose", action="store_true", help="list each wrong or open tensor, with its reason")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in ARCHITECTURES | SCALING]:
        parser.error(f"there is no case {unknown[0]}. Choose from: {', '.join(ARCHITECTURES | SCALING)}")
    if arguments.scaling and (arguments.cases or any(MODES[mode].method == "order" for mode in arguments.mode or ())):
        parser.error("--scaling has its own cases, and does not time the baseline")
    with tempfile.TemporaryDirectory() as folder:
        cache = arguments.cache or Path(folder)
        if arguments.scaling:
            passed = scaling(arguments.mode or ["graph"], cache, arguments.seed)
        else:
            names, modes = arguments.cases or list(ARCHITECTURES), arguments.mode or list(MODES)
            passed = table(names, modes, cache, arguments.seed, arguments.verbose)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
