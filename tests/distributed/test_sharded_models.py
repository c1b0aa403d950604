import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from torch import nn

import tf2torch
from tests.distributed import block
from tests.distributed.launching import torchrun
from tests.support import assert_same_bits, assert_same_tensors, flip_bit, random_tensors, save_named, write_mapping
from tf2torch.common import boxes
from tf2torch.distributed import crc_shares

ONE = 'rules: [{from: kernel, to: %s, ops: [{rearrange: "i o -> o i"}%s]}]'


def test_four_ranks(tmp_path, rng):
    """One launch makes all the checks in sharded_models.py, since starting ranks takes longer than they do."""
    ids, output = block.save_original(tmp_path / "block/m", rng)
    np.savez(tmp_path / "recorded.npz", ids=ids, output=output)
    shapes = {f"rows{rows}": (5, rows) for rows in (1, 2, 3, 5, 7, 13)} | {"other7": (5, 7), "large": (1024, 2048)}
    for name, shape in shapes.items():
        save_named(tmp_path / name / "m", random_tensors(rng, {"kernel": shape}))
    shutil.copytree(tmp_path / "large", tmp_path / "flipped")
    flip_bit(tmp_path / "flipped/m.data-00000-of-00001", -5000)
    mappings = {
        "apart": block.APART,
        "fused": block.MAPPING,
        "one": ONE % ("weight", ""),
        "tied": ONE % ("0.weight", ""),
    }
    for name, text in (mappings | {"negated": ONE % ("weight", ", {scale: -1}")}).items():
        write_mapping(tmp_path, text, f"{name}.yaml")

    result = torchrun(4, tmp_path, "-m", "tests.distributed.sharded_models")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(result.stdout.split()) == 11

    alone = load_file(tmp_path / "alone/model.safetensors")
    assert len(list((tmp_path / "four/weights").glob("*.safetensors"))) == 4
    for name in ("four", "file.pt"):
        assert_same_tensors(dict(tf2torch.read(tmp_path / name)), alone)
    assert os.listdir(tmp_path / "few") == ["model.safetensors"]
    assert_same_bits(tf2torch.read(tmp_path / "few")["weight"], tf2torch.read(tmp_path / "rows7")["kernel"].T)
    tf2torch.migrate(tmp_path / "block", tmp_path / "fused.yaml", tmp_path / "split1", tensor_parallel=2)
    files = [{file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("split", "split1")]
    assert files[0] == files[1]
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("dry")]


def test_model_on_the_meta_device(tmp_path, rng):
    with torch.device("meta"):
        model = nn.RNN(2, 3, bias=False)
        model.register_buffer("positions", torch.arange(4), persistent=False)
        model.mask = torch.ones(2)
    tensors = random_tensors(rng, {"weight_ih_l0": (3, 2), "weight_hh_l0": (3, 3)})
    given = save_named(tmp_path / "m", tensors), write_mapping(tmp_path, 'rules: [{from: "{a}", to: "{a}"}]')
    with pytest.raises(tf2torch.Tf2TorchError, match="No checkpoint can fill mask, positions"):
        tf2torch.load_into(model, *given)
    assert model.weight_ih_l0.is_meta

    model.positions, model.mask = torch.arange(4), torch.ones(2)
    weight, gradients = model.weight_ih_l0, []
    weight.register_hook(gradients.append)
    tf2torch.load_into(model, *given)
    output = model(torch.ones(1, 2))[0]
    output.sum().backward()
    np.testing.assert_allclose(output.detach()[0], np.tanh(tensors["weight_ih_l0"].sum(1)), rtol=1e-5)
    assert (model.weight_ih_l0 is weight, len(gradients), model.positions.tolist()) == (True, 1, [0, 1, 2, 3])


def test_shares_of_a_checksum_add_up_only_for_an_intact_cover(tmp_path, rng):
    shape = (9, 70, 300)
    tensor = tf2torch.read(save_named(tmp_path / "m", random_tensors(rng, {"w": shape}))).tensors["w"]

    @given(st.tuples(*(st.integers(size // 3, size - 1) for size in shape)), st.integers(0, 7))
    def check(tile, chosen):
        parts = {box: tensor.read(box) for box in boxes.grid(boxes.whole(shape), tile)}
        shares = [(box, crc_shares.of(tensor, box, values)) for box, values in parts.items()]
        assert crc_shares.add_up(tensor, shares)
        box, _ = shares.pop(chosen)
        assert not crc_shares.add_up(tensor, shares)
        parts[box].view("u4").flat[-1] ^= 1
        assert not crc_shares.add_up(tensor, [*shares, (box, crc_shares.of(tensor, box, parts[box]))])

    check()


def test_wrappers_hide_neither_ties_nor_settings(tmp_path, rng):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    source = save_named(tmp_path / "m", random_tensors(rng, {"a/kernel": (3, 3), "b/kernel": (3, 3)}))
    model = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in "ab"})
    model.b.weight = model.a.weight
    rules = 'rules: [{from: "{n}", to: "%s{n}", layer: dense}]'
    for prefix in ("", "module."):
        with pytest.raises(tf2torch.MappingError, match=r"ties module\.a\.weight and module\.b\.weight"):
            tf2torch.load_into(nn.DataParallel(model), source, write_mapping(tmp_path, rules % prefix))
        with pytest.raises(tf2torch.MappingError, match=f"becomes {prefix}a.weight with shape"):
            other = nn.ModuleDict({"a": nn.Linear(3, 4, bias=False), "b": model.b})
            tf2torch.load_into(nn.DataParallel(other), source, write_mapping(tmp_path, rules % prefix))

    source = save_named(tmp_path / "conv/m", random_tensors(rng, {"up/kernel": (3, 3, 2, 2)}))
    model = nn.ModuleDict({"up": checkpoint_wrapper(nn.ConvTranspose2d(2, 2, 3, bias=False))})
    with pytest.raises(tf2torch.MappingError, match="conv_transpose"):
        tf2torch.load_into(model, source, write_mapping(tmp_path, "rules: [{from: up, to: up, layer: conv}]"))
