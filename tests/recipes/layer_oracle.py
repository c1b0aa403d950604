"""Run one Keras layer and its torch port on the same input."""

import numpy as np
import pytest
import torch

import tf2torch
from tests.support import migrated, randomise, relative_error, save_objects, write_mapping
from tf2torch.common.errors import Tf2TorchError


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def assert_close(actual, expected):
    assert relative_error(actual.detach(), expected) < 1e-5


def run_channels_first(module, x):
    return module(torch.from_numpy(np.array(x)).movedim(-1, 1)).movedim(1, -1)


def hard_sigmoid_of(keras):
    return "keras2_hard_sigmoid" if keras.__name__ == "tf_keras" else "keras3_hard_sigmoid"


def load(module, source, rules):
    tf2torch.load_into(module, source, write_mapping(source.parent, f"rules: [{rules}]"))
    return module.eval()


def port(folder, layer, module, rule):
    """Randomise the built `layer`, and move its weights into `module`. `rule` is the text after `layer:`."""
    randomise(layer, np.random.default_rng(1))
    return load(module, save_objects(folder / "m", it=layer), f"{{from: it, to: ., layer: {rule}}}")


def assert_ported(folder, layer, module, rule, shape, channels_first=False):
    x = normal(*shape)
    layer(x)
    port(folder, layer, module, rule)
    assert_close(run_channels_first(module, x) if channels_first else module(torch.from_numpy(x)), layer(x))


def save_model(folder, keras, layers, x, form="checkpoint"):
    """A randomised model of these layers, and its file."""
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    randomise(model, np.random.default_rng(1))
    if form == "checkpoint":
        return model, save_objects(folder / "m", **{layer.name: layer for layer in layers})
    path = folder / f"m.{form}"
    model.save(str(path))
    return model, path


def refusal(source, rule, path="it"):
    """The message with which a recipe turns down the layer at `path`, on one line."""
    with pytest.raises(Tf2TorchError) as caught:
        migrated(source, f"rules: [{{from: {path}, to: out, layer: {rule}}}]")
    return " ".join(str(caught.value).split())


def refusal_of_layer(folder, layer, rule, shape):
    layer(normal(*shape))
    return refusal(save_objects(folder / "m", it=layer), rule)
