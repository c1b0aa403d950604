import collections
import gzip
import os
import pickle
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save_file

import tf2torch
from tests.support import assert_same_bits, assert_same_tensors, flip_bit, migrated, random_tensors, save_named

PYTHON2 = Path(__file__).parents[1] / "samples/python2"
PROTOCOLS = range(6)


def dump(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def notes(source):
    return " ".join(tf2torch.read(source).notes)


def every_container(folder, saved):
    np.savez(folder / "stored.npz", **saved)
    np.savez_compressed(folder / "compressed.npz", **saved)
    np.save(folder / "dict.npy", saved)
    for protocol in PROTOCOLS:
        dump(folder / f"{protocol}.pkl", saved, protocol)
    (folder / "loose").mkdir()
    for name, value in saved.items():
        np.save(folder / "loose" / f"{name}.npy", value)
    return sorted(folder.iterdir())


@settings(max_examples=40)
@given(
    dtype=arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.complex_number_dtypes() | arrays.boolean_dtypes(),
    shape=arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5) | st.just((9, 8, 7)),
    seed=st.integers(0, 1000),
)
def test_any_array_in_any_container(tmp_path_factory, dtype, shape, seed):
    rng = np.random.default_rng(seed)
    value = np.asarray(rng.normal(0, 30, shape).astype("int8") + rng.random(shape) * (dtype.kind in "fc")).astype(dtype)
    saved = {"plain": value, "fortran": value.T, "turned": value.transpose(rng.permutation(len(shape)))}
    expected = {name: value.astype(dtype.newbyteorder("=")) for name, value in saved.items()}
    for source in every_container(tmp_path_factory.mktemp("dumps"), saved):
        with tf2torch.read(source) as checkpoint:
            assert_same_tensors(dict(checkpoint), expected)
            for name, whole in expected.items():
                box = tuple(tuple(sorted(map(int, rng.integers(0, size + 1, 2)))) for size in whole.shape)
                assert_same_bits(checkpoint.tensors[name].read(box), whole[tuple(slice(*ends) for ends in box)])


@pytest.mark.parametrize("name", ["dict.npy", "arrays.npz", "protocol0.pkl", "protocol1.pkl", "protocol2.pkl", "crlf"])
def test_files_from_python_2(tmp_path, name):
    random = np.random.RandomState(0)
    kernel, bias = random.randn(3, 3, 4, 8).astype("float32"), random.randn(8).astype("float32")
    (tmp_path / "crlf").write_bytes((PYTHON2 / "protocol0.pkl").read_bytes().replace(b"\n", b"\r\n"))
    turned = kernel[0, :, :, :2].astype("float64")
    cafe = "café".encode().decode("cp437") if name == "arrays.npz" else "café"  # as np.load spells it
    expected = {"conv1/0": kernel, "conv1/1": bias, f"{cafe}/gain": bias[0], "holder/turned": turned}
    assert_same_tensors(dict(tf2torch.read((tmp_path if name == "crlf" else PYTHON2) / name)), expected)


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__.update(entries)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_nested_values_get_paths_and_the_rest_is_named(tmp_path, rng, protocol):
    a, b, c = (rng.normal(size=size) for size in (2, 3, 4))
    grid = np.empty((2, 2), object, order="F")
    grid[0, 0], grid[0, 1], grid[1, 0], grid[1, 1] = a, b, c, "text"
    saved = {
        "grid": grid,
        "ordered": collections.OrderedDict(w=a),
        "easy": Attributes(w=b),
        b"bytes": a,
        np.int64(7): c,
        ("fc", 1, "w"): b,
        np.str_("scope/w:0"): c,
        "pairs": [("x", a), ("y", b)],
        "repeated": [("x", a), ("x", b)],
        "half": a.astype(ml_dtypes.bfloat16),
        "words": np.array(["é", "bc"]),
        "config": {"rate": 0.1, "sizes": [1, 2]},
    }
    checkpoint = tf2torch.read(dump(tmp_path / "any.name", saved, protocol))
    expected = {"grid/0/0": a, "grid/0/1": b, "grid/1/0": c, "ordered/w": a, "easy/w": b, "bytes": a, "fc/1/w": b}
    expected |= {"scope/w": c, "pairs/x": a, "pairs/y": b, "repeated/0/1": a, "repeated/1/1": b, "half": saved["half"]}
    assert_same_tensors(dict(checkpoint), expected | {"7": c, "words": np.array(["é".encode(), b"bc"], object)})
    assert_same_bits(checkpoint["scope/w:0"], c)
    assert "Skipped what is not a plain NumPy array: grid/1/1, repeated/0/0, repeated/1/0, config." in checkpoint.notes


def test_pickled_tensorflow_variables(tmp_path, rng):
    import tensorflow as tf

    values = random_tensors(rng, {"variable": (2, 3), "tensor": (2,)})
    saved = {"variable": tf.Variable(values["variable"]), "tensor": tf.constant(values["tensor"])}
    assert_same_tensors(dict(tf2torch.read(dump(tmp_path / "m.pkl", saved))), values)


class Network:
    def __init__(self, name, variables, **components):
        self.version, self.name, self.static_kwargs = 4, name, {"resolution": 4}
        self.components, self.variables = components, list(variables.items())
        self.build_module_src, self.build_func_name = "raise SystemExit\n" * 100, "G_main"


@pytest.mark.parametrize("protocol", [2, 4])
def test_stylegan(tmp_path, rng, protocol):
    expected, networks = {}, []
    for name in ("G", "D", "Gs"):
        own = {"lod": np.float32(rng.normal()), **random_tensors(rng, {"dlatent_avg": (4,)})}
        inner = random_tensors(rng, {"4x4/Conv/weight": (3, 3, 8, 8), "4x4/Conv/bias": (8,)})
        networks.append(Network(name, own, synthesis=Network("G_synthesis", inner)))
        expected |= {f"{name}/{key}": value for key, value in own.items()}
        expected |= {f"{name}/synthesis/{key}": value for key, value in inner.items()}
    checkpoint = tf2torch.read(source := dump(tmp_path / "snapshot.pkl", tuple(networks), protocol))
    assert_same_tensors(dict(checkpoint), expected)
    assert {tensor.role for tensor in checkpoint.tensors.values()} == {"weight"}
    assert "equalised learning rate" in checkpoint.notes[-1]
    result = migrated(source, "ignore: ['**']\nrules: [{from: Gs/synthesis/4x4/Conv, to: c, layer: conv}]")
    assert_same_bits(result["c.weight"], expected["Gs/synthesis/4x4/Conv/weight"].transpose(3, 2, 0, 1))
    assert "synthesis/4x4/Conv/bias" in tf2torch.read(dump(source, networks[2]))


def test_recipes_read_lists_and_tensorflow_names(tmp_path, rng):
    w = random_tensors(rng, {"conv": (3, 3, 2, 4), "fc": (4, 4), "b": (4,), "c": (4,), "k": (3, 4), "r": (1, 4)})
    saved = {"conv1": [w["conv"], w["b"]], "fc/weights:0": w["fc"], "fc/biases:0": w["c"]}
    np.save(tmp_path / "m.npy", saved | {"rnn": [w["k"], w["r"], w["b"]]})
    rules = "{from: 'conv{i}', to: 'c{i}', layer: conv}, {from: fc, to: fc, layer: dense}"
    result = migrated(tmp_path / "m.npy", f"rules: [{rules}, {{from: rnn, to: r, layer: lstm}}]")
    assert_same_bits(result["c1.weight"], w["conv"].transpose(3, 2, 0, 1))
    assert_same_bits(result["c1.bias"], w["b"])
    assert_same_bits(result["fc.weight"], w["fc"].T)
    assert_same_bits(result["r.weight_hh_l0"], w["r"].T)


def test_lists_whose_shapes_prove_nothing_keep_positions(tmp_path, rng):
    saved = {"norm": list(rng.normal(size=(4, 3))), "caffe": [rng.normal(size=(8, 4, 3, 3)), rng.normal(size=8)]}
    checkpoint = tf2torch.read(dump(tmp_path / "m.pkl", saved))
    assert (len(checkpoint), any(tensor.aliases for tensor in checkpoint.tensors.values())) == (6, False)


def test_get_weights_list(tmp_path, rng):
    weights = list(random_tensors(rng, {"k": (3, 2), "b": (2,)}).values())
    np.save(tmp_path / "m.npy", np.array(weights, object))
    result = migrated(tmp_path / "m.npy", "rules: [{from: '0', to: fc, layer: dense}, {from: '1', to: fc.bias}]")
    assert_same_tensors(result, {"fc.weight": weights[0].T, "fc.bias": weights[1]})


@pytest.mark.parametrize("save", [np.save, lambda file, value: pickle.dump(value, file)])
def test_several_saves_to_one_file(tmp_path, rng, save):
    saved = random_tensors(rng, {"0": (2,), "1": (400,)})
    with (tmp_path / "m").open("wb") as file:
        for value in saved.values():
            save(file, value)
    assert_same_tensors(dict(tf2torch.read(tmp_path / "m")), saved)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_never_runs(tmp_path):
    np.save(tmp_path / "m.npy", {"w": np.ones(2), "x": Payload(tmp_path / "ran")})
    assert "mkdir" in notes(tmp_path / "m.npy")
    with pytest.raises(tf2torch.SourceError, match="never runs code"):
        tf2torch.read(dump(tmp_path / "m.pkl", Payload(tmp_path / "ran"), 0))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("odd", [np.zeros(2, "f4,f4"), np.ones(2, ml_dtypes.bfloat16).view("V2"), torch.ones(2)])
def test_array_that_cannot_be_read_is_not_dropped(tmp_path, odd):
    with pytest.raises(tf2torch.MappingError, match=r"not mapped:\s+odd"):
        migrated(dump(tmp_path / "m.pkl", {"w": np.ones(2), "odd": odd}), "rules: [{from: w, to: w}]")


def test_cut_off_or_damaged(tmp_path, rng):
    for source in every_container(tmp_path, random_tensors(rng, {"a": (400,), "b": (400,)})):
        file = source / "b.npy" if source.is_dir() else source
        if source.suffix == ".npz":
            flip_bit(file, 1000)
            with pytest.raises(tf2torch.SourceError, match="corrupt"):
                dict(tf2torch.read(source))
        os.truncate(file, file.stat().st_size - 200)
        with pytest.raises(tf2torch.SourceError, match="cut off"):
            tf2torch.read(source)


def test_a_part_is_read_without_the_whole(tmp_path, rng):
    saved = {"a": np.tile(rng.normal(size=1024), (1024, 1)), "b": np.ones(1)}
    for source in every_container(tmp_path, saved):
        tracemalloc.start()
        tensor = (checkpoint := tf2torch.read(source)).tensors["a"]
        if source.name not in ("0.pkl", "1.pkl", "2.pkl", "stored.npz"):  # text is decoded whole; a CRC has a window
            assert_same_bits(tensor.read(((5, 6), (0, 1024))), saved["a"][5:6])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        checkpoint.close()
        assert peak < saved["a"].nbytes * 0.6, source


def test_folder_of_arrays_at_any_depth_and_in_archives(tmp_path, rng):
    saved = random_tensors(rng, {"a/b/c/d/e/f/kernel": (2, 2), "fc/bias": (2,), "step_size": ()})
    for name, value in saved.items():
        (file := tmp_path / f"run/weights/{name}:0.npy").parent.mkdir(parents=True, exist_ok=True)
        np.save(file, value)
    dump(tmp_path / "run/vocabulary.pkl", {"a": 1})
    archives = [shutil.make_archive(tmp_path / "packed", kind, tmp_path / "run") for kind in ("zip", "gztar")]
    for source in (tmp_path / "run", *archives):
        assert_same_tensors(dict(tf2torch.read(source)), saved)
        assert "vocabulary.pkl" in notes(source)


def test_dumps_inside_archives(tmp_path, rng):
    np.savez(tmp_path / "m.npz", **(saved := random_tensors(rng, {"w": (400,)})))
    with zipfile.ZipFile(tmp_path / "policy.zip", "w") as archive:
        archive.write(tmp_path / "m.npz", "parameters")
        archive.writestr("data", "{}")
    (tmp_path / "m.pkl.gz").write_bytes(gzip.compress(pickle.dumps(saved)))
    for name in ("policy.zip", "policy.zip/parameters", "m.pkl.gz"):
        assert_same_tensors(dict(tf2torch.read(tmp_path / name)), saved)


def test_files_in_a_folder_are_parts_or_whole_models(tmp_path):
    np.savez(tmp_path / "conv.npz", w=np.ones(2))
    np.save(tmp_path / "input.npy", np.ones(2))
    assert (list(tf2torch.read(tmp_path)), "input.npy" in notes(tmp_path)) == (["w"], True)
    np.savez(tmp_path / "fc.npz", w=np.ones(3))
    assert list(tf2torch.read(tmp_path)) == ["conv/w", "fc/w", "input"]
    np.savez(tmp_path / "fc.npz", w=np.zeros(2))
    with pytest.raises(tf2torch.SourceError, match="holds 2 models"):
        tf2torch.read(tmp_path)


@pytest.mark.parametrize("kind", ["checkpoint", "torch", "archive"])
def test_inputs_beside_a_model_change_nothing(tmp_path, kind):
    (inner := tmp_path / "a/model").mkdir(parents=True)
    if kind == "checkpoint":
        save_named(inner / "m", {"w": np.ones(1)})
    else:
        save_file({"w": np.ones(1)}, inner / "m.safetensors")
    if kind == "archive":
        shutil.make_archive(inner, "gztar", inner)
        shutil.rmtree(inner)
    np.save(tmp_path / "input.npy", np.ones(2))
    np.savez(tmp_path / "a/inputs.npz", x=np.ones(2))
    dump(tmp_path / "scaler.pkl", {"x": np.ones(2)})
    assert list(tf2torch.read(tmp_path)) == ["w"]


def test_an_input_does_not_stand_in_for_a_broken_model(tmp_path):
    (tmp_path / "m.h5").write_text("version https://git-lfs.github.com/spec/v1")
    np.save(tmp_path / "input.npy", np.ones(2))
    with pytest.raises(tf2torch.SourceError, match="Git LFS"):
        tf2torch.read(tmp_path)
