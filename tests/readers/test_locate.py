import json

import numpy as np
import pytest
import tensorflow as tf

import tf2torch
from tests.support import save_named


def save(prefix, value):
    return save_named(prefix, {"w": np.float32(value)})


@pytest.mark.parametrize("name", ["m", "m.index", "m.meta", "m.data-00000-of-00001", "", "checkpoint"])
def test_any_file_names_the_checkpoint(tmp_path, name):
    save(tmp_path / "m", 1)
    (tmp_path / "m.meta").write_bytes(b"graph")
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "m"\n')
    assert tf2torch.read(tmp_path / name)["w"] == 1


def test_prefix_without_its_step(tmp_path, caplog):
    save(tmp_path / "model.ckpt-30000", 3)
    assert tf2torch.read(tmp_path / "model.ckpt")["w"] == 3
    assert "model.ckpt-30000" in caplog.text


def test_empty_prefix(tmp_path):
    save(f"{tmp_path}/", 1)
    assert tf2torch.read(tmp_path)["w"] == tf2torch.read(tmp_path / ".index")["w"] == 1


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        (None, 10),
        ("m-9", 9),
        ("m-11", 10),
        ("/home/me/m-9", 10),
        (r"C:\\runs\\m-9", 10),
        ("../other/m-99", 10),
    ],
)
def test_folder_gives_its_own_newest(tmp_path, recorded, expected):
    save(tmp_path / "other/m-99", 99)
    for step in (9, 10):
        save(tmp_path / f"run/m-{step}", step)
    if recorded:
        (tmp_path / "run/checkpoint").write_text(f'model_checkpoint_path: "{recorded}"\r\n')
    checkpoint = tf2torch.read(tmp_path / "run")
    assert checkpoint["w"] == expected
    assert f"m-{expected}" in checkpoint.notes[0]


@pytest.mark.parametrize("recorded", ["/home/me/m-{}", r"C:\\runs\\m-{}", "runs/m-{}"])
def test_moved_state_file_does_not_deny_a_save_that_is_there(tmp_path, recorded):
    for step in (1, 2):
        save(tmp_path / f"m-{step}", step)
    notes = []
    for step in (1, 2):
        (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{recorded.format(step)}"')
        notes += tf2torch.read(tmp_path).notes
    assert f"name {tmp_path / 'm-1'} to open" in notes[0]
    assert notes[1].endswith("m-2, the newest of 2.")


@pytest.mark.parametrize("keys", [("paths", "weights"), ("weights", "paths")])
def test_tfjs_manifest_that_is_a_list(tmp_path, rng, keys):
    values = rng.normal(size=200).astype("float32")
    weights = [{"name": f"layer{n}/w", "shape": [1], "dtype": "float32"} for n in range(200)]
    group = {"paths": ["shard1.bin"], "weights": weights}
    (tmp_path / "weights_manifest.json").write_text(json.dumps([{key: group[key] for key in keys}], indent=1))
    (tmp_path / "labels.json").write_text('[{"paths": ["cat.png"], "label": 1}]')
    values.tofile(tmp_path / "shard1.bin")
    graph = tf.compat.v1.GraphDef(node=[{"name": "layer0/w", "op": "Const"}])
    graph.node[0].attr["value"].tensor.dtype = tf.float32.as_datatype_enum
    (tmp_path / "tensorflowjs_model.pb").write_bytes(graph.SerializeToString())
    for name in ("weights_manifest.json", "", "tensorflowjs_model.pb", "shard1.bin"):
        assert np.concatenate(list(tf2torch.read(tmp_path / name).values())).tolist() == values.tolist()
    save(tmp_path / "below/m", 1)
    assert list(tf2torch.read(tmp_path)) == ["w"]


def test_state_file_with_octal_escapes(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"é-{step}", step)
    (tmp_path / "checkpoint").write_text(r'model_checkpoint_path: "\303\251-1"')
    assert tf2torch.read(tmp_path)["w"] == 1


@pytest.mark.parametrize("names", [("resnet_50.ckpt", "resnet_101.ckpt"), ("a/m", "b/deeper/m")])
def test_unrelated_models_are_listed(tmp_path, names):
    for name in names:
        save(tmp_path / name, 1)
    with pytest.raises(tf2torch.SourceError, match="holds 2 models") as error:
        tf2torch.read(tmp_path)
    assert all(name in str(error.value) for name in names)


def test_zoo_layout(tmp_path):
    save(tmp_path / "checkpoint/ckpt-0", 1)
    save(tmp_path / "saved_model/variables/variables", 2)
    assert tf2torch.read(tmp_path)["w"] == 1


def test_misspelt_name_gets_a_suggestion(tmp_path):
    save(tmp_path / "model.ckpt", 1)
    with pytest.raises(tf2torch.SourceError, match=r"Nearest: .*model\.ckpt"):
        tf2torch.read(tmp_path / "modle.ckpt")
