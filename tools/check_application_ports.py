"""Port one model of each Keras Applications family, with random weights and statistics, and verify it.

python tools/check_application_ports.py [--out DIR] [NAME ...]
"""

import argparse
import logging
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import tf2torch
from tests.codegen.support import assert_tidy

# The side of each one's image is the least that keeps its last feature map larger than one pixel, or else its own.
MODELS = {
    "keras": {
        "ResNet50": 224, "ResNet50V2": 64, "VGG16": 64, "Xception": 71, "InceptionV3": 107, "InceptionResNetV2": 107,
        "MobileNet": 64, "MobileNetV2": 64, "MobileNetV3Small": 64, "DenseNet121": 64, "NASNetMobile": 64,
        "EfficientNetB0": 64, "EfficientNetV2B0": 64, "ConvNeXtTiny": 64,
    },
    "tf_keras": {"RegNetY002": 64, "ResNetRS50": 64},
}  # fmt: skip


def randomised(model, rng):
    """Values of a size that keeps the signal alive through a deep model."""
    for variable in model.weights:
        shape, name = tuple(variable.shape), variable.name
        if len(shape) > 1:
            fan_in = np.prod(shape[:-2] if shape[-1] == 1 else shape[:-1])
            variable.assign(rng.normal(0, fan_in**-0.5, shape).astype("float32"))
        elif shape:
            is_scale = "gamma" in name or "variance" in name
            variable.assign((rng.uniform(0.7, 1.3, shape) if is_scale else rng.normal(0, 0.1, shape)).astype("float32"))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, default=Path(tempfile.mkdtemp()))
    arguments, failed = parser.parse_args(), 0
    arguments.out.mkdir(exist_ok=True)
    logging.disable(logging.WARNING)
    for package, sides in MODELS.items():
        for name in (name for name in sides if name in arguments.names or not arguments.names):
            keras, source, folder = import_module(package), arguments.out / f"{name}.keras", arguments.out / name
            keras.backend.clear_session()
            if not source.exists():
                model = getattr(keras.applications, name)(weights=None, input_shape=(sides[name], sides[name], 3))
                randomised(model, np.random.default_rng(0)).save(source)
            start = time.monotonic()
            try:
                result = tf2torch.port(source, folder, force=True)
                assert result, str(result)
                assert_tidy(folder)
                lines = len((folder / "model.py").read_text(encoding="utf-8").splitlines())
                print(f"{name:20} verified, {lines} lines, {time.monotonic() - start:.0f} s", flush=True)
            except (tf2torch.Tf2TorchError, AssertionError) as error:
                failed += 1
                print(f"{name:20} {str(error)[:900]}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
