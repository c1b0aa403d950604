"""Resume every optimizer from every container that stores it, and compare five more steps with TensorFlow's.

python tools/check_optimizers.py [FAMILY ...]
"""

import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import torch

from tests.distributed.launching import torchrun
from tests.optimizers.training import CONTAINERS, OPTIMIZERS, exists, train_in_tensorflow

LIMIT = 1e-3
SCALES = (1.0, 1e-6)


def errors_of(family: str, optimizer: str, scale: float) -> tuple[dict[str, float], float]:
    """The error from each container, and the error without step hooks."""
    with tempfile.TemporaryDirectory() as folder:
        training = train_in_tensorflow(Path(folder), family, optimizer, scale)
        errors = {container: training.resumed_error(container) for container in training.sources}
        return errors, training.resumed_error(next(iter(errors)), exact=False)


def sharded_error() -> float:
    with tempfile.TemporaryDirectory() as name:
        training = train_in_tensorflow(folder := Path(name), "tf-keras", "RMSprop, momentum", 1e-6, [".keras"])
        arguments = (training.sources[".keras"], training.mapping, training.lr, training.scale)
        result = torchrun(2, folder, "-m", "tests.optimizers.sharded_run", *map(str, arguments))
        if result.returncode:
            sys.exit(result.stderr)
        model = training.port(".keras")
        model.load_state_dict(model.state_dict() | torch.load(folder / "rank1.pt"))
        return training.error(model)


def main() -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Family | Optimizer | Gradients near 1 | Near 1e-6 | Near 1, exact=False | Near 1e-6, exact=False |")
    print("|---|---|---|---|---|---|")
    cases, failures = 0, []
    for family in sys.argv[1:] or CONTAINERS:
        for optimizer in (name for name in OPTIMIZERS if exists(family, name)):
            results = {scale: errors_of(family, optimizer, scale) for scale in SCALES}
            for scale, (errors, _) in results.items():
                cases += len(errors)
                failures += [
                    f"{family}, {optimizer}, {c}, {scale}: {e:.1e}" for c, e in errors.items() if not e < LIMIT
                ]
            cells = [max(errors.values()) for errors, _ in results.values()] + [plain for _, plain in results.values()]
            print(f"| {family} | {optimizer} |", " | ".join(f"{cell:.1e}" for cell in cells), "|", flush=True)
    print(f"\n{cases - len(failures)} of {cases} cases are within {LIMIT:g}.", *failures, sep="\n")
    print(f"Two FSDP2 ranks: {(sharded := sharded_error()):.1e}")
    return 0 if sharded < LIMIT and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
