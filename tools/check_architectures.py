"""Migrate a tiny random model of every TensorFlow class of transformers 4, and run it in this transformers.

    python tools/check_architectures.py --cache DIR [CLASS ...]

The first run makes a second environment, and takes about seven minutes to save the TensorFlow models.
"""

import argparse
import logging
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import transformers
from oracle_environment import FOLDER, make_environment

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.pretrained.comparison import KEPT, SAMPLES, TOLERANCE, output_error, stored_tensors  # noqa: E402
from tf2torch import Tf2TorchError, migrate  # noqa: E402


def check(case, out, containers):
    """The verdict and a remark."""
    if (case / "failure.txt").exists():
        return "no oracle", (case / "failure.txt").read_text()
    try:
        summary = migrate(case, output=out / "h5")
    except Tf2TorchError as error:
        return "refused", str(error)
    if not summary:
        return "refused", str(summary)
    try:
        error = output_error(out / "h5", case)
        for name in (name for name in containers if (case / name).is_dir()):
            migrate(case / name, output=out / name)
            assert stored_tensors(out / name) == stored_tensors(out / "h5"), f"the {name} files give other tensors"
    except Exception as fault:
        return "WRONG", f"{type(fault).__name__}: {fault}"
    return "right" if error < TOLERANCE else "WRONG", f"{error:.1e}"


def record(cache):
    with tarfile.open(SAMPLES, "w:xz") as archive:
        for name, container in KEPT.items():
            others = {f"{name}/{other}" for other in ("sharded", "safetensors") if other != container}
            archive.add(cache / name, name, filter=lambda entry, others=others: None if entry.name in others else entry)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="classes without their TF, or variants (default: all)")
    parser.add_argument("--cache", type=Path, required=True, help="keeps the TensorFlow models between runs")
    parser.add_argument("--venv", type=Path, default=FOLDER, help="the second environment")
    parser.add_argument("--cached-only", action="store_true", help="save no further TensorFlow models")
    parser.add_argument("--h5-only", action="store_true", help="leave out the sharded and safetensors copies")
    parser.add_argument("--record", action="store_true", help="store the few models that the tests use")
    arguments = parser.parse_args()
    logging.getLogger("tf2torch").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cache = arguments.cache.resolve()
    if not arguments.cached_only:
        command = [make_environment(arguments.venv.resolve()), "-m", "tools.architectures.oracle", cache]
        environment = {**os.environ, "TF_USE_LEGACY_KERAS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
        subprocess.run([*command, *arguments.cases], cwd=ROOT, env=environment, check=True)
    if arguments.record:
        record(cache)
    architectures, totals = defaultdict(set), {"Classes": Counter(), "Variants": Counter()}
    for name in arguments.cases or sorted(os.listdir(cache)):
        if not hasattr(transformers, name.partition("+")[0]):
            print(f"{'no class':10}{name}")
            continue
        with tempfile.TemporaryDirectory() as out:
            verdict, remark = check(cache / name, Path(out), () if arguments.h5_only else ("sharded", "safetensors"))
        print(f"{verdict:10}{name:47} {' '.join(remark.split())[:600]}", flush=True)
        totals["Variants" if "+" in name else "Classes"][verdict] += 1
        if "+" not in name and verdict != "no oracle":
            architectures[getattr(transformers, name).__module__.split(".")[2]].add(verdict)
    for title, verdicts in totals.items():
        print(f"{title}: {dict(verdicts)}")
    right = sorted(name for name, verdicts in architectures.items() if verdicts == {"right"})
    print(f"Every class is right in {len(right)} of {len(architectures)} architectures: {', '.join(right)}")
    is_wrong = any(verdicts["WRONG"] for verdicts in totals.values())
    return 1 if is_wrong or len(right) < 0.9 * len(architectures) else 0


if __name__ == "__main__":
    sys.exit(main())
