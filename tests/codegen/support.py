"""Port a model without the verifier, and run the result, so that Keras or TensorFlow can be the oracle."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from ruff.__main__ import find_ruff_bin

from tf2torch.api.port import write_port
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.readers import open_source


def imported(folder):
    """The port's `predict`, `load` and text. Every port has modules of the same names, so none is kept."""
    sys.path.insert(0, str(folder))
    hidden = {name: sys.modules.pop(name) for name in ("model", "tf_layers") if name in sys.modules}
    try:
        names = runpy.run_path(str(Path(folder) / "predict.py"))
    finally:
        sys.path.remove(str(folder))
        sys.modules.pop("model", None)
        sys.modules.pop("tf_layers", None)
        sys.modules.update(hidden)
    text = (Path(folder) / "model.py").read_text(encoding="utf-8")
    return SimpleNamespace(predict=names["predict"], load=names["load"], text=text, folder=Path(folder))


def ported(source, **recording):
    folder = Path(f"{source}.port")
    with open_source(source) as checkpoint:
        result = write_port(checkpoint, folder, "Model", RecordingOptions(**recording))
    port = imported(folder)
    port.notes = result.notes
    return port


def assert_close(actual, expected, tolerance=1e-5, name=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    error = np.linalg.norm(actual.astype(complex) - expected.astype(complex))
    assert error <= tolerance * np.linalg.norm(expected.astype(complex)), name


def assert_tidy(folder):
    rules = ["--select=E,F,W,I,B,UP,SIM,ANN001,ANN2", "--line-length=120"]
    done = subprocess.run([find_ruff_bin(), "check", "--isolated", *rules, "--quiet", "."], cwd=folder)
    assert done.returncode == 0


def example(tensor, rng, batch=2):
    """Values for one of a Keras model's inputs."""
    shape, dtype = [batch, *(size or 7 for size in tensor.shape[1:])], getattr(tensor.dtype, "name", tensor.dtype)
    if dtype == "string":
        return rng.choice(["a", "b", "B a!", ""], shape).astype(object)
    return (rng.integers(0, 5, shape) if "int" in dtype else rng.normal(size=shape)).astype(dtype)


def check_keras(model, folder, *inputs, suffix=".keras", tolerance=1e-5):
    """Save a functional model, port it, and compare all its outputs on these inputs. Returns the port."""
    model.save(path := Path(folder) / f"source{suffix}")
    port = ported(path)
    names = [tensor._keras_history[0].name for tensor in model.inputs]
    expected = model(list(inputs) if len(inputs) > 1 else inputs[0], training=False)
    actual = port.predict(dict(zip(names, inputs, strict=True)))
    for ours, theirs in zip(actual.values(), expected if isinstance(expected, list) else [expected], strict=True):
        assert_close(ours, theirs, tolerance)
    return port
