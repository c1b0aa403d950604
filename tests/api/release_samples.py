"""Describe the public interface, and pickle what users may have pickled.

To pin a release, run this file with that release installed:  python release_samples.py tests/samples/release-1
"""

import dataclasses
import inspect
import io
import json
import lzma
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import tf2torch
import tf2torch.nn
from tf2torch.cli import make_parser
from tf2torch.models import centernet

CHECKPOINT = ("as_dict", "close", "get", "items", "keys", "values", "__enter__", "__exit__", "__getitem__", "__iter__")


def public_interface():
    names = {}
    for module in (tf2torch, tf2torch.nn, centernet):
        for name in module.__all__:
            names[f"{module.__name__}.{name}"] = _describe(getattr(module, name))
    names["Finding"] = _describe(sys.modules[tf2torch.Report.__module__].Finding)
    commands = make_parser()._subparsers._group_actions[0].choices
    return {"names": names, "commands": {name: _arguments(parser) for name, parser in commands.items()}}


def _describe(value):
    if not inspect.isclass(value):
        return {"parameters": _parameters(value)}
    if issubclass(value, Exception):
        return {"attributes": [base.__name__ for base in value.__mro__] + [f"exit status {value.exit_status}"]}
    if issubclass(value, torch.nn.Module):
        return {"parameters": _parameters(value.__init__)}
    if value is tf2torch.Checkpoint:
        return {"attributes": [name for name in CHECKPOINT if hasattr(value, name)]}
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {"attributes": sorted({name for name in [*fields, *vars(value)] if not name.startswith("_")})}


def _parameters(function):
    return {
        name: {"kind": p.kind.name, "at": at, "default": None if p.default is p.empty else repr(p.default)}
        for at, (name, p) in enumerate(inspect.signature(function).parameters.items())
    }


def _arguments(parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    return {
        name: {
            "action": type(action).__name__,
            "nargs": action.nargs,
            "default": repr(action.default),
            "required": bool(action.option_strings and action.required),
            "choices": list(action.choices or ()),
        }
        for action in parser._actions
        for name in action.option_strings or [f"argument {positionals.index(action)}"]
    }


def _modules():
    """Each module with an input, and what it gave."""
    nn, cases = tf2torch.nn, []
    for rank in (1, 2, 3):
        shape = (1, 2, *[5] * rank)
        cases += [(getattr(nn, f"Same{kind}{rank}d")(2, 2, 2, stride=2), shape) for kind in ("Conv", "ConvTranspose")]
        cases += [(getattr(nn, f"Same{kind}Pool{rank}d")(2), shape) for kind in ("Max", "Avg")]
    images = [nn.SeparableConv2d(4, 2, 3), nn.ResizeBilinearV1(7), nn.DepthToSpace(2), nn.PReLU((4, 1, 1))]
    cases += [(module, (1, 4, 5, 5)) for module in images]
    cases += [(nn.GRU(3, 2, reset_after=False), (4, 1, 3)), (nn.LSTM(3, 2), (4, 1, 3))]
    cases += [(nn.GRUCell(3, 2, reset_after=False), (1, 3)), (nn.LSTMCell(3, 2), (1, 3))]
    cases += [(nn.ConvLSTM2d(2, 2, 3, recurrent_activation="sigmoid"), (2, 2, 2, 4, 4))]
    cases += [(centernet.CenterNet(1, 2, 2), (1, 3, 128, 128))]
    inputs = [torch.randint(-4, 5, shape, dtype=torch.int8) for _, shape in cases]
    with torch.no_grad():
        return [(module.eval(), x, module(x.float())) for (module, _), x in zip(cases, inputs, strict=True)]


def _results():
    import keras

    source = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, name="a"), keras.layers.Dense(2, name="b")])
    source.set_weights([np.random.default_rng(0).normal(size=weight.shape) for weight in source.weights])
    source.save("net.keras")
    source.save_weights("net.weights.h5")
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
    results = [tf2torch.infer_mapping("net.keras", model, "net.yaml"), tf2torch.migrate("net.keras", "net.yaml")]
    results.append(tf2torch.infer_mapping("net.keras", torch.nn.Linear(4, 7), weights_only=True))
    results.append(tf2torch.verify("net.keras", "net.yaml", model, as_is=True))
    failures = (
        lambda: tf2torch.read("absent"),
        lambda: tf2torch.read("net.keras")["absent"],
        lambda: tf2torch.migrate("net.keras", "bert"),
        lambda: tf2torch.record("net.weights.h5", "trace"),
    )
    for failure in failures:
        try:
            failure()
        except tf2torch.Tf2TorchError as error:
            results.append(error)
    return [(result, bool(result), str(result)) for result in [*results, tf2torch.CheckError("overflow")]]


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "interface.json").write_text(json.dumps(public_interface(), indent=1) + "\n")
    torch.manual_seed(0)
    layer = torch.nn.Linear(2, 2)
    optimizer = tf2torch.resume_exactly(torch.optim.Adam(layer.parameters()))
    hooks = list(optimizer._optimizer_step_pre_hooks.values())
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        saved = {"modules": _modules(), "results": _results(), "optimizer": (layer, optimizer, hooks)}
    for name, value in saved.items():
        torch.save(value, buffer := io.BytesIO())
        (folder / f"{name}.pt.xz").write_bytes(lzma.compress(buffer.getvalue()))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
