import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
import torch
from safetensors.torch import load_file

import tf2torch
from tests.support import relative_error, save_named, save_objects
from tf2torch.api.demo.tf_centernet import random_centernet
from tf2torch.models.centernet import CenterNet, decode, preprocess

HEADS = {"hm": "ct_heatmaps", "wh": "ct_size", "reg": "ct_offset"}
UNUSED_COCO_IDS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}


def key_list(path):
    rows = (line.split("\t") for line in path.read_text().splitlines()[1:])
    return {key: (dtype, tuple(json.loads(shape))) for key, dtype, shape in rows}


@pytest.mark.parametrize("layout", ["garden", "odapi"])
def test_bare_command_gives_the_same_detections(shared, cli, tmp_path, layout):
    shutil.copytree(shared / "centernet" / layout, tmp_path, dirs_exist_ok=True)
    tmp_path.chmod(0o700)
    assert cli("migrate", "--mapping", "centernet.yaml").status == 0
    model = CenterNet.from_state_dict(load_file("centernet.safetensors"))
    recorded = np.load(shared / f"centernet/{layout}-outputs.npz")
    x = preprocess(recorded["rgb"]) if "rgb" in recorded else torch.from_numpy(recorded["x"]).permute(0, 3, 1, 2)
    with torch.no_grad():
        stacks = model(x)
    for stack, heads in enumerate(stacks):
        for head, name in HEADS.items():
            ours = heads[head] if head == "hm" else heads[head].flip(1)
            assert relative_error(ours.permute(0, 2, 3, 1), recorded[f"{name}.{stack}"]) < 1e-3

    boxes, _, classes = (part[0].numpy() for part in decode(stacks[-1]))
    pixels, first_class = (1, 1) if layout == "garden" else (128, 0)
    expected = recorded["boxes"][0][:, [1, 0, 3, 2]] * pixels
    close = np.abs(expected[:, None] - boxes[None]).max(axis=-1) < 0.05
    assert (close & (recorded["classes"][0][:, None] - first_class == classes[None])).any(axis=1).sum() >= 95


@pytest.mark.parametrize("layout", ["garden", "odapi"])
def test_full_width_keys(shared, tmp_path, layout):
    keys = key_list(shared / f"centernet/keys-{layout}.tsv")
    weights = {key: tf.zeros(shape, dtype) for key, (dtype, shape) in keys.items() if ".OPTIMIZER" not in key}
    weights = {key: value for key, value in weights.items() if not key.startswith(("_CHECK", "optimizer"))}
    summary = tf2torch.migrate(save_named(tmp_path / "m", weights), "centernet.yaml", dry_run=True)
    (tmp_path / "m.data-00000-of-00001").unlink()
    expected = key_list(shared / "centernet/keys-torch.tsv")
    assert {line.partition("  <-")[0] for line in summary.plan} == {f"{k}  {s} {d}" for k, (d, s) in expected.items()}
    with torch.device("meta"):
        assert [(k, v.shape) for k, v in CenterNet().state_dict().items()] == [(k, s) for k, (_, s) in expected.items()]


@pytest.fixture(scope="module")
def original():
    return random_centernet(2, 90, np.random.default_rng(3))


def test_backbone_only(tmp_path, original, rng):
    model = CenterNet(width=2, num_classes=None).eval()
    tf2torch.load_into(model, save_objects(tmp_path / "m", feature_extractor=original.network), "centernet")
    x = rng.normal(size=(1, 128, 256, 3)).astype("float32")
    features = model(torch.from_numpy(x).permute(0, 3, 1, 2))[-1]["features"].detach()
    assert relative_error(features.permute(0, 2, 3, 1), original.network(x)[-1]) < 1e-3


def test_coco80_keeps_the_right_classes(cli, tmp_path, original):
    save_objects(tmp_path / "m", model=original)
    assert cli("migrate", "--mapping", "centernet.yaml").status == 0
    assert cli("migrate", "--mapping", "centernet-coco80.yaml").status == 0
    kept = [number - 1 for number in range(1, 91) if number not in UNUSED_COCO_IDS]
    selected = load_file("centernet-coco80.safetensors")
    for key, value in load_file("centernet.safetensors").items():
        assert torch.equal(selected[key], value[kept] if key.startswith(("hm.0.1", "hm.1.1")) else value)


def test_demo(cli):
    status, out, _ = cli("demo")
    assert status == 0
    assert "PASSED. 332 layers: 332 ok" in out
    assert "low1.1.bn2: epsilon is 0.001, TensorFlow's is 1e-05" in out
    assert "class ConvBlock(nn.Module)" in out and "gives the verified model" in out


def test_mappings_says_which_fit(cli, tmp_path, original):
    save_objects(tmp_path / "plain/m", model=original)
    status, out, _ = cli("mappings", "plain")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines() if " fits " in line] == [
        "centernet.yaml",
        "centernet-coco80.yaml",
    ]
    assert "tf2torch.models.centernet.CenterNet" in out

    save_objects(tmp_path / "more/m", model=original, keypoints=tf.Variable([1.0]))
    status, out, _ = cli("mappings", "more")
    assert (status, "keypoints" in out) == (1, True)
    save_named(tmp_path / "other/m", {"w": np.ones(2)})
    assert cli("mappings", "other")[:2] == (1, "No shipped mapping fits. Write one from `tf2torch tree`.\n")
