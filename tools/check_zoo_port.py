"""Port the zoo's models, and compare `predict` with what stock TensorFlow gave.

    python tools/check_zoo_port.py [--out DIR] [--python PYTHON] [NAME ...]

A model is first ported with no flags, and if that is refused or gives other tensors, with those that the zoo's manifest
names. `--python` runs `predict` in another environment, such as one with only torch, NumPy and safetensors.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import tf2torch
from tests import zoo
from tests.codegen.support import imported
from tools.check_zoo_record import NOT_FLOAT, TOLERANCE, error_of

RUN = """
import sys, numpy as np
sys.path.insert(0, sys.argv[1])
from predict import predict
np.savez(sys.argv[3], *predict(dict(np.load(sys.argv[2]))).values())
"""


def predictions(model, folder, python):
    if not python:
        return imported(folder).predict(model.example()[0])
    given, made = zoo.ZOO / "examples" / f"{model.name}.in.npz", folder.with_suffix(".npz")
    subprocess.run([python, "-I", "-c", RUN, folder, given, made], check=True, capture_output=True)
    return dict(np.load(made))


def check(model, folder, python, **options):
    """The outcome, and a line about it."""
    try:
        result = tf2torch.port(model.path, folder, force=True, **options)
    except tf2torch.Tf2TorchError as error:
        return "refused", str(error)
    if not result:
        return "unfinished" if result.unfinished else "failed", str(result)
    lines = len((folder / "model.py").read_text(encoding="utf-8").splitlines())
    if not model.has_example:
        return "verified", f"{lines} lines"
    try:
        error = error_of(predictions(model, folder, python), model.example()[1])
    except (AssertionError, KeyError, subprocess.CalledProcessError) as failure:
        return "other tensors", repr(failure)
    return (
        "quantised" if result.is_quantized else "right" if error < TOLERANCE else "wrong",
        f"{error:.0e}, {lines} lines",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, default=Path(tempfile.mkdtemp()))
    parser.add_argument("--python")
    arguments, totals = parser.parse_args(), Counter()
    logging.disable(logging.WARNING)
    for model in zoo.models():
        if arguments.names and model.name not in arguments.names:
            continue
        start, folder, flags = time.monotonic(), arguments.out / model.name, ""
        outcome, detail = check(model, folder, arguments.python)
        if outcome not in ("right", "verified") and model.output_tensors:
            print(f"{model.name:24} with no flags: {outcome}: {detail[:300]}")
            fed = list(model.example()[0]) if "the true input is" in model.notes else None
            options = {"outputs": model.output_tensors, "input_tensors": fed}
            (outcome, detail), flags = check(model, folder, arguments.python, **options), " with flags"
        group = "float" if model.has_example and model.name not in NOT_FLOAT else "other"
        totals[f"{group}: {outcome}{flags}"] += 1
        print(f"{model.name:24} {outcome}{flags}, {time.monotonic() - start:.0f} s: {detail[:1500]}", flush=True)
    print(*(f"{number:3} {name}" for name, number in sorted(totals.items())), sep="\n")


if __name__ == "__main__":
    main()
