"""Sources are told by content, from their folder, and recipes see them alike."""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from safetensors.numpy import save_file
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf2torch
from tests.support import SHARED, assert_same_bits, migrated, randomise, save_named

WITHOUT_WEIGHTS = {"object_graph_only", "no_variables", "rust_unfrozen"}


@pytest.mark.parametrize("entry", sorted(SHARED.glob("corpus/*/*")) or [None], ids=lambda path: path and path.name)
def test_corpus_entry_opens_from_its_folder(shared, cli, entry):
    status, out, _ = cli("tree", entry)
    assert status == 0
    assert ("holds no weights" in out) == (entry.name in WITHOUT_WEIGHTS)
    checkpoint = tf2torch.read(entry)
    listed = json.loads(cli("tree", entry, "--json").out)["tensors"]
    assert all(checkpoint[tensor["path"]].shape == tuple(tensor["shape"]) for tensor in listed)
    assert all(checkpoint.find(alias).path == tensor["path"] for tensor in listed for alias in tensor["aliases"])


def test_centernet_saved_model_as_downloaded(shared, tmp_path, cli):
    for name in ("garden", "garden_saved_model.tar.gz"):
        assert cli("migrate", shared / "centernet" / name, "--mapping", "centernet", "-o", f"{name}.pt").status == 0
    assert cli("diff", "garden.pt", "garden_saved_model.tar.gz.pt").out.startswith("Same: 984")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder, layers = tmp_path_factory.mktemp("exports"), tf_keras.layers
    stack = [
        layers.Conv2D(3, 3, use_bias=False, name="conv"),
        layers.Flatten(),
        layers.Dense(3, use_bias=False, name="fc"),
    ]
    model = randomise(tf_keras.Sequential([tf_keras.Input((3, 3, 3)), *stack]), np.random.default_rng(0))
    model.save(folder / "m.h5")
    model.save(str(folder / "m.keras"))
    (folder / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec((1, 3, 3, 3)))
    (folder / "m.pb").write_bytes(convert_variables_to_constants_v2(function).graph.as_graph_def().SerializeToString())
    return folder, model


@pytest.mark.parametrize("name", ["m.h5", "m.keras", "m.tflite", "m.pb"])
def test_any_name_works_and_recipes_know_the_stored_layout(exports, tmp_path, name):
    folder, model = exports
    checkpoint = tf2torch.read(source := shutil.copy(folder / name, tmp_path / "download"))
    paths = {len(t.shape): path for path, t in checkpoint.tensors.items() if t.role == "weight"}
    rules = [{"from": paths[4], "to": "conv", "layer": "conv"}, {"from": paths[2], "to": "fc", "layer": "dense"}]
    result = migrated(source, f"ignore: ['**']\nrules: {json.dumps(rules)}")  # TFLite adds a bias of zeros
    assert_same_bits(result["conv.weight"], model.get_weights()[0].transpose(3, 2, 0, 1))
    assert_same_bits(result["fc.weight"], model.get_weights()[1].T)


def test_folder_prefers_the_checkpoint_to_its_exports_and_says_so(exports, tmp_path):
    save_named(tmp_path / "model.ckpt", {"w": np.float32(1)})
    shutil.copy(exports[0] / "m.pb", tmp_path)
    save_file({"w": np.zeros(1)}, tmp_path / "earlier_output.safetensors")
    checkpoint = tf2torch.read(tmp_path)
    assert (checkpoint["w"], "m.pb" in checkpoint.notes[0]) == (1, True)
    shutil.copy(exports[0] / "m.h5", tmp_path)
    with pytest.raises(tf2torch.SourceError, match="holds 2 models"):
        tf2torch.read(tmp_path)


def test_architecture_and_weights_are_one_model(exports, tmp_path):
    model = exports[1]
    (tmp_path / "net.json").write_text(model.to_json(indent=1))
    with pytest.raises(tf2torch.SourceError, match="architecture without weights"):
        tf2torch.read(tmp_path / "net.json")
    model.save_weights(tmp_path / "trained.h5")
    for source in (tmp_path, tmp_path / "net.json"):
        checkpoint = tf2torch.read(source)
        assert_same_bits(checkpoint["fc/kernel"], model.get_weights()[1])
        assert "net.json" in checkpoint.notes[0]


def test_config_of_an_unzipped_keras_file_names_the_model(exports, tmp_path):
    shutil.unpack_archive(exports[0] / "m.keras", tmp_path, "zip")
    assert_same_bits(tf2torch.read(tmp_path / "config.json")["fc/kernel"], exports[1].get_weights()[1])


@pytest.mark.parametrize("name", ["opencap_lstm", "ecg_cnn_lstm", "sentiment_bilstm"])
def test_published_architectures(shared, name):
    (architecture,) = (shared / "zoo/models" / name).glob("*.json")
    named, whole = tf2torch.read(architecture), tf2torch.read(architecture.parent)
    assert named.files == whole.files == [*architecture.parent.glob("*.h5"), architecture]


def test_a_deeper_model_is_not_overlooked(exports, tmp_path):
    save_named(tmp_path / "run/final/m", {"w": np.float32(1)})
    shutil.copy(exports[0] / "m.h5", tmp_path / "run")
    archive = shutil.make_archive(tmp_path / "run", "gztar", tmp_path / "run")
    with pytest.raises(tf2torch.SourceError, match=r"holds 2 models(.|\n)*run\.tar\.gz/final/m"):
        tf2torch.read(archive)
    assert tf2torch.read(f"{archive}/final/m")["w"] == 1


def test_a_keras_archive_whose_weights_start_where_an_hdf5_file_may(tmp_path):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head")]).save(tmp_path / "saved.keras")
    with zipfile.ZipFile(tmp_path / "saved.keras") as saved, zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        headers = 2 * 30 + len("metadata.json") + len("model.weights.h5")
        archive.writestr("metadata.json", saved.read("metadata.json").ljust(2048 - headers))
        for name in ("model.weights.h5", "config.json"):
            archive.writestr(name, saved.read(name))
    assert (tmp_path / "m.keras").read_bytes()[2048:].startswith(b"\x89HDF")
    assert sorted(tf2torch.read(tmp_path / "m.keras")) == ["head/bias", "head/kernel"]
