"""Slow checks of `verify` on CenterNet.

python tools/check_centernet_verify.py epsilons [SAVED_MODEL]   # a wrong epsilon in each batch norm in turn
python tools/check_centernet_verify.py cost                     # time and memory at full width, 512 × 512
python tools/check_centernet_verify.py probes CHECKOUT          # against an older checkout, also on a small model
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarking.timing import TF2TORCH, measure

SAVED_MODEL = Path(__file__).parents[2] / "shared/centernet/garden_saved_model.tar.gz"
BUILD = """
import numpy as np
try:
    from tf2torch.api.demo.tf_centernet import TfCenterNet, random_centernet
except ImportError:  # in an older checkout
    from tf2torch.demo.tf_centernet import TfCenterNet, random_centernet

if __name__ == "__main__":
    import sys, tensorflow as tf
    tf.train.Checkpoint(model=random_centernet(128, 90, np.random.default_rng(0))).write(sys.argv[1])
"""
FORWARD = """
import sys, time, torch
from tf2torch.models.centernet import CenterNet
model, x, times = CenterNet().eval(), torch.randn(1, 3, 512, 512), []
with torch.no_grad():
    for _ in range(3):
        start = time.perf_counter()
        model(x)
        times.append(time.perf_counter() - start)
open(sys.argv[1], "w").write(str(sorted(times)[1]))
"""
SMALL = """
from torch import nn

def net():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))

if __name__ == "__main__":
    import sys, keras
    from keras import layers
    body = [layers.Conv2D(8, 3, activation="relu6", name="a"), layers.GlobalAvgPool2D(), layers.Dense(4, name="b")]
    keras.Sequential([keras.Input((None, None, 3)), *body]).save(sys.argv[1])
"""
SMALL_RULES = 'version: 1\nrules: [{from: a, to: "0", layer: conv}, {from: b, to: "4", layer: dense}]'
MAIN = "import sys; from tf2torch.cli import main; sys.exit(main(sys.argv[1:]))"  # of the working directory


def epsilons(saved_model: Path, folder: Path) -> bool:
    import torch

    import tf2torch
    from tf2torch.models.centernet import CenterNet

    source, model, found = tf2torch.read(saved_model), CenterNet(width=8), []
    tf2torch.record(source, folder / "trace")
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps = 1e-3
            report = tf2torch.verify(source, "centernet", model, trace=folder / "trace")
            module.eps = 1e-5
            blamed = [layer for layer in report.layers if layer.status != "ok"]
            is_right = [(layer.name, layer.cause) for layer in blamed] == [(name, "epsilon")]
            found.append(blamed[0].error / blamed[0].floor if is_right else 0)
            if not is_right:
                print(f"MISSED {name}:\n{report}")
    print(f"{sum(map(bool, found))} of {len(found)} named; the faintest was {min(found):.0f} times its floor")
    return all(found)


def cost(folder: Path) -> bool:
    (folder / "build.py").write_text(BUILD)
    source, trace = folder / "ckpt", folder / "trace"
    measure(sys.executable, folder / "build.py", source)
    original = ["--tf-model", f"{folder}/build.py:TfCenterNet", "--tf-model-args", "[128, 90]"]
    recording = measure(TF2TORCH, "record", source, *original, "--input-shape", "1,512,512,3", "-o", trace)
    measure(sys.executable, "-c", FORWARD, folder / "seconds")
    port = ["--mapping", "centernet", "--model", "tf2torch.models.centernet:CenterNet"]
    verifying = measure(TF2TORCH, "verify", source, *port, "--trace", trace)
    passes = verifying.seconds / float((folder / "seconds").read_text())
    size = trace.stat().st_size / 2**30
    print(f"record: {recording.seconds:.0f} s, {recording.peak_mib:,.0f} MiB; {size:.1f} GiB trace")
    print(f"verify --trace: {verifying.seconds:.0f} s, {verifying.peak_mib:,.0f} MiB; {passes:.1f} forward passes")
    return passes <= 10


def probes(older: Path, folder: Path) -> bool:
    """The processor time of a whole `verify`, with its recording."""
    for name, text in {"build.py": BUILD, "small.py": SMALL, "small.yaml": SMALL_RULES}.items():
        (folder / name).write_text(text)
    measure(sys.executable, folder / "build.py", folder / "ckpt")
    measure(sys.executable, folder / "small.py", folder / "small.keras")
    port = ["--mapping", "centernet", "--model", "tf2torch.models.centernet:CenterNet"]
    original = ["--tf-model", f"{folder}/build.py:TfCenterNet", "--tf-model-args", "[128, 90]"]
    cases = {
        "a small CNN": [
            folder / "small.keras",
            "--mapping",
            folder / "small.yaml",
            "--model",
            f"{folder}/small.py:net",
        ],
        "CenterNet at width 8": [SAVED_MODEL.resolve(), *port, "--model-args", '{"width": 8}'],
        "CenterNet at full width": [folder / "ckpt", *port, *original, "--input-shape", "1,512,512,3"],
    }
    ratios = []
    for name, arguments in cases.items():
        before, now = (
            measure(sys.executable, "-c", MAIN, "verify", *arguments, folder=checkout).cpu_seconds
            for checkout in (older, Path(__file__).parents[1])
        )
        ratios.append(now / before)
        print(f"{name}: {now:.0f} s against {before:.0f} s, {ratios[-1]:.2f} times", flush=True)
    return max(ratios) <= 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=("epsilons", "cost", "probes"))
    parser.add_argument("path", nargs="?", type=Path, default=SAVED_MODEL)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        check = {"epsilons": epsilons, "probes": probes}.get(arguments.check)
        passed = check(arguments.path, Path(name)) if check else cost(Path(name))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
