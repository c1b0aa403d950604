"""A whole migration on a model that is made on the spot."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tf2torch.api.migrate import migrate
from tf2torch.api.port import port
from tf2torch.api.record import record
from tf2torch.api.verify import verify
from tf2torch.common.errors import CheckError
from tf2torch.common.extras import require
from tf2torch.listing import keys
from tf2torch.mapping.loading import shipped_mappings
from tf2torch.readers import open_source

_WIDTH, _CLASSES = 4, 5
_PLANTED = "kps.0.low2.low1.1.bn2"
_TOLERANCE = 1e-3
_HEADS = {"hm": "object_center", "wh": "box/scale", "reg": "box/offset"}


def run_demo(folder: Path) -> Iterator[str | keys.Line]:
    torch = require("torch", "The demo")
    tf = require("tensorflow", "The demo")
    require("tf_keras", "The demo")
    from tf2torch.api.demo.tf_centernet import random_centernet
    from tf2torch.models.centernet import CenterNet

    yield "1. Build a small CenterNet in TensorFlow, with random weights, and save it.\n"
    rng = np.random.default_rng(0)
    original = random_centernet(_WIDTH, _CLASSES, rng)
    prefix = tf.train.Checkpoint(model=original).save(str(folder / "ckpt"))

    yield "2. tf2torch tree --depth 4\n"
    with open_source(prefix) as checkpoint:
        yield from keys.as_lines(checkpoint, keys.matching(checkpoint, None), depth=4, everything=False, fold=True)

    yield "\n3. tf2torch migrate --mapping centernet.yaml -o centernet.pt\n"
    output = folder / "centernet.pt"
    mapping = shipped_mappings()["centernet.yaml"]
    yield str(migrate(prefix, mapping, output))

    yield "\n4. Run both models on one image. Relative L2 error of each head:\n"
    net = CenterNet.from_state_dict(torch.load(output, weights_only=True))
    image = rng.normal(size=(1, 128, 128, 3)).astype("float32")
    with torch.no_grad():
        actual = net(torch.from_numpy(image).permute(0, 3, 1, 2))
    errors = []
    for stack, expected in enumerate(original(image)):
        for head, name in _HEADS.items():
            theirs, ours = expected[name].numpy(), actual[stack][head].permute(0, 2, 3, 1).numpy()
            ours = ours if head == "hm" else ours[..., ::-1]  # (x, y) back to TensorFlow's (y, x)
            errors.append(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
            yield f"  {f'{head}.{stack}':6} {errors[-1]:.1e}"
    if not all(error <= _TOLERANCE for error in errors):
        raise CheckError(f"The outputs differ by more than {_TOLERANCE}. Please report this as a bug.")
    yield f"\nTensorFlow and PyTorch agree: every head is within {_TOLERANCE}."

    yield "\n5. tf2torch verify --mapping centernet.yaml --weights centernet.pt\n"
    record(prefix, trace := folder / "centernet.trace", tf_model=original, inputs=image)
    yield str(report := verify(prefix, mapping, net, weights=output, trace=trace))

    yield f"\n6. Plant a fault: give {_PLANTED} Keras' default epsilon. Verify again.\n"
    planted: Any = net.get_submodule(_PLANTED)
    planted.eps = 1e-3
    yield str(faulty := verify(prefix, mapping, net, weights=output, trace=trace))
    if not report or [(layer.name, layer.cause) for layer in faulty.layers if layer.cause] != [(_PLANTED, "epsilon")]:
        raise CheckError("The verifier did not judge the two ports as it should. Please report this as a bug.")

    yield "\n7. With no torch model at hand, have one written: tf2torch port classifier.h5 -o net/\n"
    yield from _port_a_classifier(folder, rng)


def _port_a_classifier(folder: Path, rng: np.random.Generator) -> Iterator[str]:
    keras = require("tf_keras", "The demo")
    layers = [keras.Input((32, 32, 3), name="image"), keras.layers.Rescaling(1 / 255)]
    for channels in (8, 16, 32):
        conv = keras.layers.Conv2D(channels, 3, padding="same", use_bias=False)
        layers += [conv, keras.layers.BatchNormalization(), keras.layers.ReLU(), keras.layers.MaxPooling2D()]
    head = [keras.layers.Flatten(), keras.layers.Dropout(0.3), keras.layers.Dense(10, "softmax", name="classifier")]
    model = keras.Sequential([*layers, *head])
    for weight in model.weights:
        values = rng.normal(0, 0.2, weight.shape)
        weight.assign(values + 1 if "variance" in weight.name or "gamma" in weight.name else values)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that .h5 is an old format
        model.save(folder / "classifier.h5")
    result = port(folder / "classifier.h5", folder / "net")
    yield (folder / "net/model.py").read_text(encoding="utf-8")
    yield str(result)
    if not result:
        raise CheckError("The port did not pass. Please report this as a bug.")
