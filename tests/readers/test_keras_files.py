"""Storage forms, damage and files that point elsewhere, all written with h5py."""

import contextlib
import json
import zipfile

import h5py
import numpy as np
import pytest

import tf2torch
from tests.support import assert_same_bits, flip_bit, write_mapping
from tf2torch.common.errors import SourceError
from tf2torch.readers.guards import check_expansion, inside
from tf2torch.readers.keras import open_hdf5, open_keras_archive, open_sharded_weights
from tf2torch.readers.storage import RawStorage

KERNEL = np.random.default_rng(1).normal(size=(6, 4)).astype("float32")
CONFIG = {"class_name": "Sequential", "config": {"layers": [{"class_name": "Dense", "config": {"name": "fc"}}]}}


def weights_file(path, key="layers/dense/vars/0", data=KERNEL, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset(key, data=data, **options)
    return path


def archive(folder, method=zipfile.ZIP_STORED, config=CONFIG, **options):
    with zipfile.ZipFile(folder / "m.keras", "w", method) as file:
        file.writestr("config.json", json.dumps(config))
        file.write(weights_file(folder / "w.h5", **options), "model.weights.h5")
    return folder / "m.keras"


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3), "compression": "gzip"}])
def test_every_storage_reads_whole_and_in_part(tmp_path, compression, dtype, options):
    with open_keras_archive(archive(tmp_path, compression, dtype=dtype, **options)) as checkpoint:
        assert_same_bits(checkpoint["fc/kernel"], KERNEL)
        assert_same_bits(checkpoint.tensors["fc/kernel"].read(((1, 5), (2, 4))), KERNEL[1:5, 2:4])


def test_split_attributes_a_user_block_and_unlisted_datasets(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w", userblock_size=512) as file:
        for number, layer in enumerate(["conv1/conv", "fc"]):
            file.attrs[f"layer_names{number}"] = [layer]
            file[f"{layer}/{layer}_3/kernel:0"] = KERNEL + number
            file[layer].attrs["weight_names0"] = [f"{layer}_3/kernel:0"]
        file["stray"] = KERNEL
    with open_hdf5(tmp_path / "m.h5") as checkpoint:
        assert list(checkpoint) == ["conv1/conv/kernel", "fc/kernel", "stray"]
        assert isinstance(checkpoint.tensors["fc/kernel"].storage, RawStorage)
        assert_same_bits(checkpoint["fc/kernel"], KERNEL + 1)
        assert "No layer lists stray" in checkpoint.notes[0]


def test_a_flipped_bit_in_a_zip_stops_a_migration(tmp_path):
    path = archive(tmp_path)
    flip_bit(path, path.read_bytes().index(KERNEL.tobytes()) + 5)
    mapping = write_mapping(tmp_path, "rules: [{from: fc, to: fc, layer: dense}]")
    with open_keras_archive(path) as checkpoint, pytest.raises(SourceError, match="checksum mismatch"):
        tf2torch.migrate(checkpoint, mapping, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize("kept", [4, 50, 1000, -10])
def test_a_cut_off_file_says_so(tmp_path, kept):
    for path, reader in ((archive(tmp_path), open_keras_archive), (tmp_path / "w.h5", open_hdf5)):
        path.write_bytes(path.read_bytes()[:kept])
        with pytest.raises(SourceError, match="cut off"):
            reader(path)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda file: file.__setitem__("x", h5py.ExternalLink("other.h5", "/")), "external link"),
        (lambda file: file.__setitem__("x", h5py.SoftLink("/x")), "soft or external link"),
        (lambda file: file.create_dataset("x", (4,), "u1", external=[("other.bin", 0, 4)]), "external storage"),
        (lambda file: file.create_virtual_dataset("x", h5py.VirtualLayout((4,), "u1")), "virtual dataset"),
        (lambda file: file.__setitem__("layers/x", file["layers"]), "link cycle"),
        (lambda file: file.create_group("x/" * 150), "nest more than"),
        (lambda file: file.create_dataset("x", (2**40,), "f4", chunks=(8,)), "claims to expand"),
        (lambda file: file.create_dataset("x", (64,), "f4", chunks=(8,)), "not all in the file"),
        (lambda file: file.create_dataset("x", (64,), "f4"), "not all in the file"),
        (lambda file: file.move("layers/dense/vars", "images"), "holds no Keras weights"),
        (lambda file: file.attrs.create("layer_names", ["absent"]), "does not hold it"),
        (lambda file: file.attrs.create("layer_names", [1.5]), "is not text"),
    ],
)
def test_refused(tmp_path, add, message):
    with h5py.File(weights_file(tmp_path / "m.h5"), "r+") as file:
        add(file)
    with pytest.raises(SourceError, match=message):
        open_hdf5(tmp_path / "m.h5")


@pytest.mark.parametrize("odd", [None, 3, "x", [], [1], {}, {"layers": [[], {"class_name": "Dense", "config": 1}]}])
def test_odd_json_gives_our_error_or_the_right_values(tmp_path, odd):
    for config in (odd, {**CONFIG, "config": odd}, {**CONFIG, "class_name": odd, "module": odd}):
        with contextlib.suppress(SourceError), open_keras_archive(archive(tmp_path, config=config)) as checkpoint:
            assert_same_bits(checkpoint["layers/dense/vars/0"], KERNEL)
    (tmp_path / "m.weights.json").write_text(json.dumps({"weight_map": {"/vars": odd}, "metadata": odd}))
    with pytest.raises(SourceError):
        open_sharded_weights(tmp_path / "m.weights.json")


def test_random_damage_to_a_zip_never_changes_a_value(tmp_path, rng):
    path = archive(tmp_path)
    sound = path.read_bytes()
    for offset in [*rng.integers(len(sound), size=150), *range(len(sound) - 140, len(sound))]:
        path.write_bytes(sound)
        flip_bit(path, offset)
        with contextlib.suppress(SourceError), open_keras_archive(path) as checkpoint:
            assert_same_bits(checkpoint["layers/dense/vars/0"], KERNEL)


def test_a_zeroed_string_heap_does_not_hang(tmp_path):
    path = weights_file(tmp_path / "m.h5")
    with h5py.File(path, "r+") as file:
        file["layers/dense/vars"].attrs["name"] = "fc"
    data = path.read_bytes()
    objects = data.index(b"GCOL") + 16
    path.write_bytes(data[:objects] + bytes(32) + data[objects + 32 :])
    with pytest.raises(SourceError, match="heap"):
        open_hdf5(path)


def test_shards_that_the_map_omits_are_read_and_missed(tmp_path):
    weights_file(tmp_path / "m_00000.weights.h5")
    last = weights_file(tmp_path / "m_00001.weights.h5", "layers/dense/vars/1", KERNEL[0])
    weights_file(tmp_path / "m_00002.weights.h5", "layers/dense_1/vars/0")
    index = tmp_path / "m.weights.json"
    places = {"/layers/dense/vars": "m_00000.weights.h5"}
    index.write_text(json.dumps({"metadata": {"total_size": KERNEL.nbytes + 16}, "weight_map": places}))
    with open_sharded_weights(index) as checkpoint:
        assert list(checkpoint) == ["dense/kernel", "dense/bias"]
        assert "m_00002.weights.h5 is not read" in checkpoint.notes[0]
    last.unlink()
    with pytest.raises(SourceError, match="Copy every shard"):
        open_sharded_weights(index)


@pytest.mark.parametrize("name", ["../w.h5", "a/../../w.h5", "..\\w.h5", "/w.h5", "C:w.h5", "w\0.h5", ""])
def test_shard_names_stay_in_the_folder(tmp_path, name):
    (tmp_path / "m.weights.json").write_text(json.dumps({"weight_map": {"/vars": [name]}}))
    with pytest.raises(SourceError, match="does not stay inside"):
        open_sharded_weights(tmp_path / "m.weights.json")


def test_guards_allow_ordinary_use(tmp_path):
    assert inside(tmp_path, "a/b..c") == tmp_path / "a/b..c"
    check_expansion("x", 1, 2**29)
    check_expansion("x", 2**30, 100 * 2**30)
