"""Time the ports, beside tf2onnx with onnx2pytorch and beside a hand-written model.

    python tools/benchmark_port.py zoo PORTS         # PORTS is the --out of check_zoo_port.py
    python tools/benchmark_port.py resnet SOURCE     # a ResNet50 .keras file, as check_application_ports.py saves it

`zoo` needs: pip install --no-deps tf2onnx==1.17.0 onnx2pytorch==0.6.0 onnx
Each ratio is of the best times of runs that take turns in one process.
"""

import argparse
import contextlib
import io
import logging
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import zoo
from tests.codegen.support import imported
from tools.benchmarking.timing import TF2TORCH, measure
from tools.check_zoo_record import NOT_FLOAT, TOLERANCE, error_of


def best_times(*functions, rounds=7):
    times = [[] for _ in functions]
    for _ in range(rounds):
        for own, function in zip(times, functions, strict=True):
            start = time.process_time()
            function()
            own.append(time.process_time() - start)
    return [min(own) for own in times]


def keras_to_onnx(model, given, path):
    import tensorflow as tf
    import tf2onnx

    files = {file.suffix: str(file) for file in model.path.iterdir()}
    for package in ("tf_keras", "keras"):
        keras = __import__(package)
        with contextlib.suppress(Exception):
            if ".json" in files:
                loaded = keras.models.model_from_json(Path(files[".json"]).read_text(encoding="utf-8"))
                loaded.load_weights(files.get(".h5") or files[".hdf5"])
            else:
                loaded = keras.models.load_model(next(iter(files.values())), compile=False)
            break
    specs = [tf.TensorSpec(x.shape, x.dtype, name) for name, x in given.items()]
    function = tf.function(lambda *xs: loaded(list(xs) if len(xs) > 1 else xs[0], training=False))
    tf2onnx.convert.from_function(function, specs, output_path=path)


def graph_to_onnx(model, given, path):
    import tf2onnx

    suffix, flag = {
        "frozen": (".pb", "--graphdef"),
        "meta": (".meta", "--checkpoint"),
        "tflite": (".tflite", "--tflite"),
    }.get(model.format, ("", "--saved-model"))
    sys.argv = ["", flag, str(next(model.path.glob(f"*{suffix}")) if suffix else model.path), "--output", path]
    if model.output_tensors:
        for side, names in (("--inputs", given), ("--outputs", model.output_tensors)):
            sys.argv += [side, ",".join(name if ":" in name else f"{name}:0" for name in names)]
    tf2onnx.convert.main()


def peer_of(model, given, path):
    """A function that runs the peer's model on the example."""
    import onnx

    for name in ("torchvision", "torchvision.io", "torchvision.ops"):  # it is imported, and no model here calls it
        sys.modules[name] = MagicMock()
    from onnx2pytorch import ConvertModel

    (keras_to_onnx if model.format in zoo.KERAS else graph_to_onnx)(model, given, path)
    converted = onnx.load(path)
    net, by_name = (
        ConvertModel(converted, experimental=True).eval(),
        {k.removesuffix(":0"): x for k, x in given.items()},
    )
    arrays = [by_name[entry.name.removesuffix(":0")] for entry in converted.graph.input]

    @torch.no_grad()
    def run():
        outputs = net(*map(torch.tensor, arrays))
        return dict(enumerate(x.numpy() for x in (outputs if isinstance(outputs, list) else [outputs])))

    return run


def is_right(run, expected):
    try:
        return error_of(run(), expected) < TOLERANCE
    except Exception:
        return False


def compare_on_zoo(ports):
    models = [model for model in zoo.models() if model.has_example and model.name not in NOT_FLOAT]
    right, ratios = {"ours": 0, "peer": 0}, []
    for model in models:
        (given, expected), runs = model.example(), {}
        with contextlib.suppress(Exception):
            runs["ours"] = lambda predict=imported(ports / model.name).predict, given=given: predict(given)  # noqa: B008
        with contextlib.suppress(Exception, SystemExit), contextlib.redirect_stdout(io.StringIO()):
            runs["peer"] = peer_of(model, given, str(Path(tempfile.mkdtemp()) / "model.onnx"))
        runs = {name: run for name, run in runs.items() if is_right(run, expected)}
        right = {name: number + (name in runs) for name, number in right.items()}
        if len(runs) == 2:
            ours, peer = best_times(*runs.values())
            ratios.append(ours / peer)
        print(
            f"{model.name:24} right: {', '.join(runs):10} {f'{ratios[-1]:.2f}' if len(runs) == 2 else ''}", flush=True
        )
    print(f"Right, of {len(models)}: {right}. Our time over the peer's, on {len(ratios)} models:")
    print(f"median {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


def compare_on_resnet(source):
    from transformers import ResNetConfig, ResNetForImageClassification

    folder = Path(tempfile.mkdtemp())
    porting = measure(TF2TORCH, "port", source, "-o", folder)
    checking = ["verify", source, "--mapping", folder / "mapping.yaml", "--model", f"{folder / 'model.py'}:Model"]
    print(f"port takes {porting.seconds / measure(TF2TORCH, *checking).seconds:.2f} times as long as verify")
    ours, image = imported(folder).load(), torch.from_numpy(np.ones((4, 3, 224, 224), "float32"))
    theirs = ResNetForImageClassification(ResNetConfig(downsample_in_bottleneck=True, num_labels=1000)).eval()
    with torch.no_grad():
        times = best_times(lambda: ours(image), lambda: theirs(image))
    print(f"The port takes {times[0] / times[1]:.2f} times as long as transformers' ResNet50")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["zoo", "resnet"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    (compare_on_zoo if arguments.what == "zoo" else compare_on_resnet)(arguments.path)
