"""Port the verifier's random models, and verify each.

python tools/check_random_ports.py [--first-seed N] [--models N] [--format keras|saved_model|tflite]
"""

import argparse
import logging
import sys
import tempfile
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.codegen.test_port import port_random_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--format", choices=["keras", "saved_model", "tflite"], default="keras")
    arguments, failed, skipped = parser.parse_args(), [], 0
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.models):
        with tempfile.TemporaryDirectory() as folder:
            try:
                port_random_model(seed, Path(folder), arguments.format)
            except NotImplementedError:
                skipped += 1
            except Exception as error:
                failed.append(seed)
                print(f"Seed {seed}: {type(error).__name__}: {str(error)[:700]}", flush=True)
    tried = arguments.models - skipped
    print(f"{tried - len(failed)} of {tried} verified, and {skipped} have no such format. Failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
