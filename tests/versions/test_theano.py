"""Convolutions that Keras 1.2 and 2.2 ran on Theano, against the outputs that Theano gave."""

import shutil
from collections import OrderedDict

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import tf2torch
from tests.support import assert_same_bits, relative_error, write_mapping
from tf2torch.frontends.trace import Trace

MODULES = {
    "conv1d": ("conv", lambda: nn.Conv1d(2, 4, 3)),
    "conv2d": ("conv", lambda: nn.Conv2d(2, 4, (3, 2))),
    "cube": ("conv", lambda: nn.Conv2d(3, 3, 3)),
    "conv3d": ("conv", lambda: nn.Conv3d(2, 4, (3, 2, 2))),
    "transposed": ("conv_transpose", lambda: nn.ConvTranspose2d(3, 3, (3, 2))),
    "transposed3d": ("conv_transpose", lambda: nn.ConvTranspose3d(2, 3, (3, 2, 2))),
    "depthwise": ("depthwise_conv", lambda: nn.Conv2d(2, 4, (3, 2), groups=2)),
    "separable": (
        "separable_conv",
        lambda: nn.Sequential(
            OrderedDict(depthwise=nn.Conv2d(2, 2, (3, 2), groups=2, bias=False), pointwise=nn.Conv2d(2, 4, 1))
        ),
    ),
}
KERAS1 = [name + order for name in ("conv2d", "cube", "conv3d", "transposed") for order in ("", "_first")]
KERAS2 = ["conv2d_first", *(name for name in MODULES if name != "cube")]
CASES = [("keras1.2", name) for name in KERAS1] + [("keras2.2", name) for name in KERAS2]


def error_of(module, folder, name):
    with np.load(folder / f"{name}.npz") as truth, torch.no_grad():
        return relative_error(module(torch.tensor(truth["input"]).movedim(-1, 1)).movedim(1, -1), truth["output"])


def network(name):
    return nn.Sequential(OrderedDict(layer=MODULES[name.removesuffix("_first")][1]()))


def mapping_for(name, folder, more=""):
    recipe = MODULES[name.removesuffix("_first")][0]
    return write_mapping(folder, f"rules: [{{from: layer, to: layer, layer: {recipe}{more}}}]")


@pytest.mark.parametrize("suffix", [".h5", ".weights_only.h5"])
@pytest.mark.parametrize(("version", "name"), CASES)
def test_migrated_kernels_are_right_or_refused(saved_by, tmp_path, version, name, suffix):
    folder, net = saved_by(f"{version}-convolutions"), network(name)
    if version == "keras1.2" and name.startswith(("cube", "transposed")) and suffix != ".h5":
        shape = next(t.shape for t in tf2torch.read(folder / (name + suffix)).tensors.values())
        if shape[0] == shape[-1]:
            with pytest.raises(tf2torch.MappingError, match="window first or last"):
                tf2torch.load_into(net, folder / (name + suffix), mapping_for(name, tmp_path))
            return
    tf2torch.load_into(net, folder / (name + suffix), mapping_for(name, tmp_path))
    assert error_of(net, folder, name) < 1e-5


def test_a_keras1_conv1d_keeps_its_fourth_axis(saved_by, tmp_path):
    folder, net = saved_by("keras1.2-convolutions"), network("conv1d")
    mapping = mapping_for("conv1d", tmp_path, ', ops: {weight: [{rearrange: "o i w 1 -> o i w"}]}')
    tf2torch.load_into(net, folder / "conv1d.h5", mapping)
    assert error_of(net, folder, "conv1d") < 1e-5


def test_a_rule_that_flips_the_kernel_itself_still_works(saved_by, tmp_path):
    folder, net = saved_by("keras1.2-convolutions"), network("conv2d")
    mapping = mapping_for("conv2d", tmp_path, ", ops: {weight: [{flip: [2, 3]}]}")
    tf2torch.load_into(net, folder / "conv2d.h5", mapping)
    assert error_of(net, folder, "conv2d") < 1e-5


def test_reading_gives_the_stored_values_and_a_note(saved_by):
    file = saved_by("keras2.2-convolutions") / "conv2d.h5"
    with tf2torch.read(file) as checkpoint, h5py.File(file) as stored:
        assert_same_bits(checkpoint["layer/kernel"], stored[checkpoint.tensors["layer/kernel"].key][()])
        assert "Theano" in checkpoint.notes[0]


def test_keras1_on_tensorflow_mirrors_nothing(saved_by, tmp_path):
    file = shutil.copy(saved_by("keras1.2-convolutions") / "conv2d.h5", tmp_path)
    with h5py.File(file, "r+") as stored:
        group = stored["model_weights/layer"]
        for name in ("layer_W", "layer_b"):
            group.move(name, f"{name}:0")
        group.attrs["weight_names"] = [b"layer_W:0", b"layer_b:0"]
        kernel = group["layer_W:0"][()]
    net = network("conv2d")
    tf2torch.load_into(net, file, mapping_for("conv2d", tmp_path))
    assert_same_bits(net.layer.weight.detach(), kernel.transpose(3, 2, 0, 1))


def test_a_file_that_names_no_version_is_not_taken_for_theanos(saved_by, tmp_path):
    file = shutil.copy(saved_by("keras2.2-convolutions") / "conv2d.weights_only.h5", tmp_path)
    with h5py.File(file, "r+") as stored:
        del stored.attrs["backend"], stored.attrs["keras_version"]
    net = network("conv2d")
    assert not tf2torch.load_into(net, file, mapping_for("conv2d", tmp_path)).notes
    assert_same_bits(net.layer.weight.detach(), tf2torch.read(file)["layer/kernel"].transpose(3, 2, 0, 1))


@pytest.mark.parametrize("name", ["conv2d", "transposed", "separable", "convlstm", "wrapped"])
def test_a_recording_has_theanos_outputs(saved_by, tmp_path, name):
    folder = saved_by("keras2.2-convolutions")
    with np.load(folder / f"{name}.npz") as truth:
        path = tf2torch.record(folder / f"{name}.h5", tmp_path / "trace.npz", inputs=truth["input"])
        trace = Trace(path)
        (output,) = trace.graph.outputs.values()
        assert relative_error(trace.read(output), truth["output"]) < 1e-5


def test_verify_fails_a_kernel_that_is_still_mirrored(saved_by, tmp_path):
    file = saved_by("keras2.2-convolutions") / "conv2d.h5"
    assert tf2torch.verify(file, mapping_for("conv2d", tmp_path), network("conv2d"))
    as_stored = """
        rules:
          - {from: layer/kernel, to: layer.weight, ops: [{rearrange: "h w i o -> o i h w"}]}
          - {from: layer/bias, to: layer.bias}
    """
    assert not tf2torch.verify(file, write_mapping(tmp_path, as_stored), network("conv2d"))
