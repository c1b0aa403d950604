import argparse
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tf2torch
from tests.support import assert_same_bits, flip_bit, write_mapping

BOTH_FORMATS = pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy"])


def assert_holds(source, state):
    checkpoint = tf2torch.read(source)
    assert {path for path, tensor in checkpoint.tensors.items() if tensor.role == "weight"} == set(state)
    for key, tensor in state.items():
        ours = checkpoint[key]
        assert (ours.shape, f"torch.{ours.dtype}") == (tensor.shape, str(tensor.dtype))
        assert ours.tobytes() == bytes(tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist())


@pytest.fixture
def state():
    torch.manual_seed(0)
    return {"a.weight": torch.randn(3, 4), "a.bias": torch.randn(3).bfloat16(), "steps": torch.tensor(7)}


@pytest.mark.parametrize("name", ["crepe_tiny", "dtln"])
def test_published_ports(shared, name):
    (file,) = (shared / "corpus/torch" / name).iterdir()
    assert_holds(file.parent, torch.load(file, weights_only=True, map_location="cpu"))


@BOTH_FORMATS
def test_views_parameters_and_shared_storage(tmp_path, state, as_zip):
    base = torch.randn(4, 5, 6)
    state |= {"base": base, "turned": base.permute(2, 0, 1), "part": base[1:3, ::2, 4], "row": base[2]}
    state |= {"wide": base[0, :, :1].expand(5, 3), "parameter": nn.Parameter(base[1]), "empty": torch.ones(0, 2)}
    torch.save(state, tmp_path / "any.name", _use_new_zipfile_serialization=as_zip)
    assert_holds(tmp_path, state)


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_newer_dtypes(tmp_path, save):
    state = {str(dtype): torch.arange(6).to(dtype) for dtype in (torch.float8_e4m3fn, torch.uint16, torch.bool)}
    save(state, tmp_path / "weights")
    assert_holds(tmp_path / "weights", state)


@BOTH_FORMATS
def test_training_checkpoint_and_whole_module(tmp_path, as_zip):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    saved = {"model": model.state_dict(), "opt": optimizer.state_dict(), "args": argparse.Namespace(lr=1)}
    for content in (saved, model):
        torch.save(content, tmp_path / "m.pt", _use_new_zipfile_serialization=as_zip)
        assert_holds(tmp_path / "m.pt", model.state_dict())


@BOTH_FORMATS
@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_arrays(tmp_path, rng, state, as_zip, protocol):
    arrays = {"small": rng.normal(size=3), "large": rng.normal(size=(20, 30)).T}
    saved = state | arrays | {"score": np.float64(0.5)}
    torch.save(saved, tmp_path / "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
    checkpoint = tf2torch.read(tmp_path / "m.pt")
    assert list(checkpoint) == [*state, *arrays]
    for key, array in arrays.items():
        assert_same_bits(checkpoint[key], array)


def test_saved_without_checksums(tmp_path, state):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds(tmp_path / "m.pt", state)
    assert "without checksums" in tf2torch.read(tmp_path / "m.pt").notes[0]


def test_flipped_bit_in_a_key(tmp_path, state):
    torch.save(state, path := tmp_path / "m.pt")
    flip_bit(path, path.read_bytes().index(b"a.weight"))
    with pytest.raises(tf2torch.SourceError, match="corrupt"):
        tf2torch.read(path)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@BOTH_FORMATS
def test_code_in_a_pickle_never_runs(tmp_path, state, as_zip):
    torch.save(state | {"x": Payload(tmp_path / "ran")}, tmp_path / "a.pt", _use_new_zipfile_serialization=as_zip)
    torch.save(Payload(tmp_path / "ran"), tmp_path / "b.pt", _use_new_zipfile_serialization=as_zip)
    assert "mkdir" in tf2torch.read(tmp_path / "a.pt").notes[0]
    with pytest.raises(tf2torch.SourceError, match="never runs code"):
        tf2torch.read(tmp_path / "b.pt")
    assert not (tmp_path / "ran").exists()


def test_pickle_that_repeats_itself_is_refused(tmp_path):
    bomb = []
    for _ in range(60):
        bomb = [bomb, bomb]
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.dumps(bomb))
    with pytest.raises(tf2torch.SourceError, match="repeats itself"):
        tf2torch.read(tmp_path / "m.pt")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensor_that_cannot_be_read_is_not_dropped(tmp_path):
    torch.save({"w": torch.ones(2), "sparse": torch.eye(2).to_sparse()}, tmp_path / "m.pt")
    with pytest.raises(tf2torch.MappingError, match=r"not mapped:\s+sparse"):
        tf2torch.migrate(tmp_path / "m.pt", write_mapping(tmp_path, "rules: [{from: w, to: w}]"), dry_run=True)


@pytest.mark.parametrize("view", [slice(None), slice(2)], ids=["whole", "part"])
def test_flipped_bit(tmp_path, view):
    torch.save({"w": torch.full((100,), 3.0)[view]}, path := tmp_path / "m.pt")
    flip_bit(path, path.read_bytes().index(b"\0\0@@" * 100))
    with pytest.raises(tf2torch.SourceError, match="w: checksum mismatch"):
        tf2torch.read(path)["w"]


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_cut_off(tmp_path, state, save):
    save(state, path := tmp_path / "weights")
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(tf2torch.SourceError, match="cut off"):
        tf2torch.read(path)


def test_rename_transpose_and_cast_is_one_short_mapping(tmp_path):
    state = {f"experts.{n}.w": torch.randn(2, 3, 4).bfloat16() for n in range(2)}
    torch.save(state, tmp_path / "m.pth")
    rule = '{from: "experts.{i}.w", to: "moe.{i}.weight", ops: [{rearrange: "... a b -> ... b a"}]}'
    tf2torch.migrate(tmp_path, write_mapping(tmp_path, f"rules: [{rule}]"), tmp_path / "o.safetensors", dtype="float16")
    assert torch.equal(load_file(tmp_path / "o.safetensors")["moe.1.weight"], state["experts.1.w"].mT.half())


def write_shards(folder, state, save, stem, suffix, index=True):
    folder.mkdir(exist_ok=True)
    files = {key: f"{stem}-{n + 1:05d}-of-{len(state):05d}{suffix}" for n, key in enumerate(state)}
    for key, name in files.items():
        save({key: state[key]}, folder / name)
    if index:
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return [folder / name for name in files.values()]


@pytest.mark.parametrize("inner", ["", "weights"])
@pytest.mark.parametrize(
    "layout",
    [
        (save_file, "model", ".safetensors"),
        (torch.save, "pytorch_model", ".bin"),
        (save_file, "x", ".safetensors", False),
    ],
)
def test_hugging_face_folders(tmp_path, state, layout, inner):
    shards = write_shards(tmp_path / inner, state, *layout)
    torch.save(argparse.Namespace(), tmp_path / inner / "training_args.bin")
    assert_holds(tmp_path, state)
    shards[1].unlink()
    with pytest.raises(tf2torch.SourceError, match=f"{shards[1].name} is missing"):
        tf2torch.read(tmp_path)


def test_one_shard_stands_for_the_model(tmp_path, state):
    assert_holds(write_shards(tmp_path, state, save_file, "model", ".safetensors")[0], state)


def test_two_versions_of_a_model_are_not_merged(tmp_path, state):
    for name in ("a", "b"):
        save_file(state, tmp_path / f"{name}.safetensors")
    with pytest.raises(tf2torch.SourceError, match="holds 2 models"):
        tf2torch.read(tmp_path)


@pytest.mark.parametrize("name", ["../secret.safetensors", "{}/secret.safetensors"])
def test_index_cannot_point_outside_its_folder(tmp_path, state, name):
    save_file(state, tmp_path / "secret.safetensors")
    (tmp_path / "m").mkdir()
    (tmp_path / "m/model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"steps": name.format(tmp_path)}})
    )
    with pytest.raises(tf2torch.SourceError, match="does not stay inside"):
        tf2torch.read(tmp_path / "m")
