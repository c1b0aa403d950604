"""A source that changes after it was opened gives its first version or an error."""

import json
import os
import shutil
import sys
import tarfile

import h5py
import numpy as np
import pytest
import tensorflow as tf
import torch
from safetensors.numpy import save_file

import tf2torch
from tests.support import save_named
from tf2torch.engine import run
from tf2torch.readers import wire
from tf2torch.readers.finding import archives, formats
from tf2torch.writers.laid_out_file import LaidOutFile

SHAPE = (600, 512)
TRANSPOSE = 'version: 1\nrules: [{from: "{p:**}", to: "{p}", ops: [{rearrange: "a b -> b a"}]}]\n'


def hdf5(folder, tensors, **options):
    with h5py.File(folder / "m.weights.h5", "w") as file:
        for name, values in tensors.items():
            file.create_dataset(f"layers/{name}/vars/0", data=values, **options)
    return "m.weights.h5", "m.weights.h5"


def chunked_hdf5(folder, tensors):
    return hdf5(folder, tensors, chunks=(100, 512))


def bundle(folder, tensors):
    save_named(folder / "m.ckpt", tensors)
    return "m.ckpt", "m.ckpt.data-00000-of-00001"


def v1_checkpoint(folder, tensors):
    tf.raw_ops.Save(filename=str(folder / "m.ckpt"), tensor_names=list(tensors), data=list(tensors.values()))
    return "m.ckpt", "m.ckpt"


def graph(folder, tensors):
    with tf.Graph().as_default() as built:
        for name, values in tensors.items():
            tf.matmul(tf.compat.v1.placeholder("float32", (1, SHAPE[0])), tf.constant(values, name=name))
    (folder / "m.pb").write_bytes(built.as_graph_def().SerializeToString())
    return "m.pb", "m.pb"


def shards(folder, tensors):
    for name, values in tensors.items():
        save_file({name: values}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return ".", "b.safetensors"


def torch_views(folder, tensors):
    views = {name: torch.from_numpy(values.T.copy()).T for name, values in tensors.items()}
    torch.save(views, folder / "m.pt", _use_new_zipfile_serialization=False)
    return "m.pt", "m.pt"


def tfjs(folder, tensors):
    data = b"".join(values.tobytes() for values in tensors.values())
    (folder / "1.bin").write_bytes(data[:-100])
    (folder / "2.bin").write_bytes(data[-100:])
    weights = [{"name": name, "shape": SHAPE, "dtype": "float32"} for name in tensors]
    manifest = {"weightsManifest": [{"paths": ["1.bin", "2.bin"], "weights": weights}]}
    (folder / "model.json").write_text(json.dumps(manifest))
    return "model.json", "2.bin"


def rewrite_keeping_times(new, old):
    before = old.stat()
    shutil.copyfile(new, old)
    os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(new, old):
    os.truncate(old, 0)


@pytest.fixture
def versions(tmp_path, rng):
    def save_twice(save):
        for name in ("old", "new"):
            (tmp_path / name).mkdir()
            source, file = save(tmp_path / name, {key: rng.random(SHAPE, "float32") for key in "ab"})
        return tmp_path / "old" / source, tmp_path / "new" / file, tmp_path / "old" / file

    return save_twice


@pytest.mark.parametrize("change", [os.replace, shutil.copyfile, rewrite_keeping_times, cut])
@pytest.mark.parametrize("save", [hdf5, chunked_hdf5, bundle, v1_checkpoint, graph, shards, torch_views, tfjs])
def test_change_between_two_reads(versions, save, change):
    source, new, old = versions(save)
    with tf2torch.read(source) as checkpoint:
        first, second = sorted(checkpoint)
        assert checkpoint[first].shape == SHAPE
        change(new, old)
        with pytest.raises(tf2torch.SourceError, match=f"{old.name} has changed since it was opened"):
            checkpoint[second]


def test_each_checkpoint_keeps_to_its_own_version(versions):
    source, new, old = versions(shards)
    earlier, expected = tf2torch.read(source), tf2torch.read(new.parent)["b"]
    os.replace(new, old)
    np.testing.assert_array_equal(tf2torch.read(source)["b"], expected)
    with pytest.raises(tf2torch.SourceError, match="has changed"):
        earlier["b"]


def test_a_later_save_beside_the_source_is_no_change(versions):
    source, _, _ = versions(bundle)
    checkpoint = tf2torch.read(source)
    expected = checkpoint["a"]
    source.with_name("checkpoint").write_text('model_checkpoint_path: "m.ckpt-2"')
    np.testing.assert_array_equal(checkpoint["a"], expected)


def test_change_while_opening_gives_the_new_version(versions, monkeypatch, rng):
    source, new, old = versions(hdf5)
    hdf5(new.parent, {"c": (expected := rng.random(7, "float32"))})
    listing = formats.Format.open

    def list_then_change(*arguments):
        checkpoint = listing(*arguments)
        if new.exists():
            os.replace(new, old)
        return checkpoint

    monkeypatch.setattr(formats.Format, "open", list_then_change)
    (found,) = tf2torch.read(source).values()
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("change", [shutil.copyfile, cut])
def test_change_during_a_migration_leaves_no_file(versions, tmp_path, monkeypatch, change):
    source, new, old = versions(hdf5)
    write = LaidOutFile.write

    def change_then_write(*arguments):
        change(new, old)
        write(*arguments)

    monkeypatch.setattr(LaidOutFile, "write", change_then_write)
    monkeypatch.setattr(sys.modules[run.__module__], "_MAX_WORKERS", 1)
    (tmp_path / "m.yaml").write_text(TRANSPOSE)
    with pytest.raises(tf2torch.SourceError, match="has changed"):
        tf2torch.migrate(source, mapping=tmp_path / "m.yaml", output=tmp_path / "out.safetensors")
    assert sorted(os.listdir(tmp_path)) == ["m.yaml", "new", "old"]


def test_large_file_reads_as_its_bytes_until_it_is_cut(tmp_path, rng):
    path, data = tmp_path / "large", rng.bytes(100_000)
    path.write_bytes(data)
    os.truncate(path, 1 << 30)
    file = wire.map_file(path).data
    for start, length in zip(rng.integers(50_000, size=300).tolist(), rng.geometric(2e-4, 300).tolist(), strict=True):
        assert (file[start], file[start : start + length - 1]) == (data[start], data[start : start + length - 1])
    os.truncate(path, 0)
    with pytest.raises(tf2torch.SourceError, match="cut off"):
        file[1 << 29]


def test_change_while_unpacking(versions, monkeypatch):
    def tar(folder, tensors):
        with tarfile.open(folder / "m.tar", "w") as archive:
            archive.add(folder / hdf5(folder, tensors)[0], "m.weights.h5")
        return "m.tar", "m.tar"

    source, new, old = versions(tar)
    write = archives._Unpacker._write
    monkeypatch.setattr(archives._Unpacker, "_write", lambda *given: (shutil.copyfile(new, old), write(*given)))
    with pytest.raises(tf2torch.SourceError, match="has changed"):
        tf2torch.read(source)
