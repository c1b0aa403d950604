"""One awkward model, as each old library saved it in each of its containers. No test here imports TensorFlow."""

import re
from collections import Counter

import numpy as np
import pytest

import tf2torch
from tests.support import assert_same_bits
from tf2torch.checkpoint import layouts
from tf2torch.optimizers.stored_run import read_run
from tf2torch.readers.optimizers import find_optimizers

H5 = ["full.h5", "weights.h5", "json"]
GRAPHS = ["frozen.pb", "model.tflite"]
TF2 = [*H5, "checkpoint", "save_weights", "saved_model", *GRAPHS]
NUMBERED = ["model.keras", "model.weights.h5"]
KERAS3 = [*NUMBERED, "json", "checkpoint", "export", *GRAPHS]
CONTAINERS = {
    "keras1.2": H5,
    "keras2.2": [*H5, "saver", "saved_model", "frozen.pb"],
    "tf1.15": [*H5, "saver", "save_weights", "saved_model", *GRAPHS],
    **dict.fromkeys(["tf2.3", "tf2.8"], TF2),
    **dict.fromkeys(["tf2.12", "tf2.13", "tf2.15", "tf2.18"], (*TF2, *NUMBERED, "export")),
    "keras3.0": [*KERAS3, "first_layers.h5"],
    **dict.fromkeys(["keras3.3", "keras3.5", "keras3.8"], (*KERAS3, "full.h5")),
}
FILES = [(version, name) for version, names in CONTAINERS.items() for name in names]
WITH_OPTIMIZER = [
    (version, name)
    for version, name in FILES
    if name in ("full.h5", "checkpoint", "save_weights", "saver", "saved_model", *NUMBERED)
    and (version, name) not in [("keras3.0", "checkpoint"), ("keras2.2", "saver"), ("keras2.2", "saved_model")]
]


def truth_of(folder, kind):
    with np.load(folder / "truth.npz") as truth:
        return {key.partition("/")[2]: truth[key] for key in truth if key.startswith(f"{kind}/")}


def weights_of(checkpoint):
    return [tensor for tensor in checkpoint.tensors.values() if tensor.role == "weight"]


def spellings(name):
    """Enclosing models may be left out, and a direction goes by its attribute or by its layer."""
    names = {name, re.sub("^(inner|stack)/", "", name)}
    return {re.sub("(forward|backward)", rf"\1_{ending}", name) for name in names for ending in ("layer", "rnn")}


def test_every_container_is_listed(saved_by):
    for version, names in CONTAINERS.items():
        assert {path.name for path in saved_by(version).iterdir()} == {*names, "truth.npz"}


@pytest.mark.parametrize(("version", "name"), [file for file in FILES if file[1] not in GRAPHS])
def test_each_weight_has_its_own_name_or_a_position_and_a_note(saved_by, version, name):
    truth = truth_of(saved_by(version), "weights")
    if name == "first_layers.h5":
        truth = {key: value for key, value in truth.items() if key.startswith(("conv/", "bn/", "memory/"))}
    true_names = {value.tobytes(): key for key, value in truth.items()}
    with tf2torch.read(saved_by(version) / name) as checkpoint:
        held = {tensor: true_names.get(tensor.read().tobytes()) for tensor in weights_of(checkpoint)}
        assert set(held.values()) == set(truth)
        twice = {key.partition("/")[0] for key, times in Counter(held.values()).items() if times > 1}
        assert twice <= ({"tied"} if version == "keras1.2" else set())

        unnamed = []
        for key, value in truth.items():
            found = [checkpoint[spelling] for spelling in spellings(key) if spelling in checkpoint]
            for array in found:
                assert_same_bits(array, value)
            if not found:
                unnamed.append(key)
        if unnamed:
            assert name in NUMBERED or (name == "json" and version.startswith("keras3"))
            assert any(re.search("names|position", note) for note in checkpoint.notes)
        for tensor, key in held.items():  # under a position, the weight's own name must still be right
            last = tensor.path.rpartition("/")[2]
            assert last.isdigit() or last.lstrip("_") == key.rpartition("/")[2] or key not in unnamed


@pytest.mark.parametrize(("version", "name"), [file for file in FILES if file[1] in GRAPHS])
def test_each_constant_of_a_graph_is_named_after_its_own_layer(saved_by, version, name):
    truth = truth_of(saved_by(version), "weights")
    true_names = {value.tobytes(): key for key, value in truth.items()}
    layers = {key.split("/")[-2] for key in truth} - {"forward", "backward"}
    found = set()
    with tf2torch.read(saved_by(version) / name) as checkpoint:
        for tensor in weights_of(checkpoint):
            value = (
                tensor.read().transpose(layouts.tensorflow_order(tensor.layout) or None)
                if tensor.layout
                else tensor.read()
            )
            if not (key := true_names.get(value.tobytes())):
                continue  # the converter's own constants
            found.add(key)
            *scopes, weight = key.split("/")
            for spelling in filter(None, (tensor.name, *tensor.aliases)):
                *said, last = [re.sub(r"_\d+$", "", part) for part in spelling.split("/")]
                assert layers.intersection(said) <= set(scopes), (spelling, key)
                assert last == weight or last not in {key.rpartition("/")[2] for key in truth}, (spelling, key)
        lost = {key.split("/")[-2] for key in truth.keys() - found}
        if name == "model.tflite":
            assert any("folds batch norm" in note for note in checkpoint.notes)
            lost -= {"bn", "deep_bn", "deep_a", "tied"}
        if (version, name) == ("tf1.15", "model.tflite"):
            lost -= {"memory"}  # its converter stores each gate apart
        assert not lost


@pytest.mark.parametrize(("version", "name"), WITH_OPTIMIZER)
def test_each_slot_goes_with_its_own_weight(saved_by, version, name):
    folder = saved_by(version)
    true_names = {value.tobytes(): key for key, value in truth_of(folder, "weights").items()}
    with tf2torch.read(folder / name) as checkpoint:
        (stored,) = find_optimizers(checkpoint)
        if name in NUMBERED and stored.unlinked:
            try:
                read_run(stored, "Adam", {})
            except tf2torch.SourceError as error:  # the order of same-shaped layers is not stored
                assert "have numbers but no names" in str(error)
                return
        run = read_run(stored, "Adam", {})
        assert (run.kind, run.step) == ("Adam", 2)
        for setting, value in {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4}.items():
            assert run.settings.get(setting, value) == value
        for slot, kind in (("exp_avg", "m"), ("exp_avg_sq", "v")):
            truth = truth_of(folder, kind)
            paired = [(true_names[checkpoint[path].tobytes()], tensor) for path, tensor in run.slots[slot].items()]
            assert {key for key, _ in paired} == truth.keys()
            for key, tensor in paired:
                assert_same_bits(tensor.read(), truth[key])


def test_slots_that_have_neither_names_nor_an_order_are_refused(saved_by, tmp_path):
    import torch

    net = torch.nn.ModuleDict({"head": torch.nn.Linear(3, 2)})
    mapping = tmp_path / "m.yaml"
    mapping.write_text('version: 1\nignore: ["**"]\nrules: [{from: head, to: head, layer: dense}]')
    with pytest.raises(tf2torch.SourceError, match="does not say which weight"):
        tf2torch.load_optimizer(torch.optim.Adam(net.parameters()), net, saved_by("keras2.2") / "saver", mapping)
