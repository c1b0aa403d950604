import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import tf2torch
from tests.distributed import block
from tests.shipped.transformers_cases import CASES
from tests.support import ROOT, save_named, write_mapping

MIGRATE = ("migrate", "source", "--mapping", "m.yaml", "--tensor-parallel")


@pytest.fixture
def original(tmp_path, rng):
    write_mapping(tmp_path, block.MAPPING)
    return block.save_original(tmp_path / "source/m", rng)


def files_of(folder):
    return [load_file(folder / name) for name in json.loads((folder / "tensor_parallel.json").read_text())["files"]]


@pytest.mark.parametrize("size", [1, 2])
def test_the_ranks_files_give_tensorflows_output(cli, tmp_path, original, size):
    assert cli(*MIGRATE, size).status == 0
    ranks, (ids, expected) = files_of(tmp_path / "m"), original

    def column(rank, name, x):
        return functional.linear(x, rank[f"{name}.weight"], rank[f"{name}.bias"])

    def row(name, inputs):
        reduced = sum(x @ rank[f"{name}.weight"].T for rank, x in zip(ranks, inputs, strict=True))
        return reduced + ranks[-1][f"{name}.bias"]

    x = torch.cat([rank["embed.weight"][ids] for rank in ranks], 1)
    widths = [heads // size * block.SIZE for heads in (block.HEADS, block.KV_HEADS, block.KV_HEADS)]
    x = x + row("out", [block.attend(*column(rank, "qkv", x).split(widths, 1)) for rank in ranks])
    x = functional.layer_norm(x, (block.WIDTH,), ranks[-1]["norm.weight"], ranks[0]["norm.bias"])
    gated = (column(rank, "gate_up", x).chunk(2, 1) for rank in ranks)
    np.testing.assert_allclose(row("down", [functional.silu(a) * b for a, b in gated]), expected, rtol=1e-4, atol=1e-5)


def test_manifest_is_the_released_one_and_a_lost_file_is_resumed(cli, tmp_path, original):
    assert cli(*MIGRATE, 2).status == 0
    sample = ROOT / "tests/samples/tensor-parallel-v1.json"
    assert json.loads((tmp_path / "m/tensor_parallel.json").read_text()) == json.loads(sample.read_text())
    lost = shutil.move(tmp_path / "m/rank-00001-of-00002.safetensors", tmp_path)
    assert "kept 1 of 2" in cli(*MIGRATE, 2, "--resume").out
    assert cli("diff", lost, "m/rank-00001-of-00002.safetensors").status == 0
    assert cli(*MIGRATE[:-1], "-o", "m", "--force").status == 0
    assert [file.name for file in (tmp_path / "m").iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("splits", "options", "status", "message"),
    [
        ("qkv: {split: column, heads: [4, 2, 2]}", [4], 1, "qkv.weight: 2 heads cannot be shared equally among 4"),
        ("qkv: {split: column, heads: [4, 4, 2]}", [2], 1, "axis of 24 does not consist of 10 equal heads"),
        ("down: row", [3], 1, "a length of 10 cannot be shared"),
        ("dwon: row", [2], 1, "dwon matches no key"),
        ("down: {axis: 0}", [2], 1, "It names a module"),
        ("down.bias: {axis: 1}", [2], 1, "has no axis 1"),
        ("qkv: {split: column, heads: [n, m, m]}", [2], 1, "Pass --model"),
        ("", [2], 1, "has no `tensor_parallel`"),
        ("down: colwise", [2], 2, "Choose from: column, row, whole"),
        ("qkv: column", [2], 1, "pieces of [12, 6, 6] along axis 0, but the split takes it for [24]"),
        ("qkv: {split: column, heads: 8}", [2], 1, "pieces of [12, 6, 6]"),
        ("qkv: {split: column, heads: [2, 2, 4]}", [2], 1, "takes it for [6, 6, 12]"),
        ("gate_up.weight: {axis: 0}", [2, "--dtype", "float16"], 1, "pieces of [10, 10]"),
        ("gate_up: {split: column, heads: n}", [2], 1, "pieces of [10, 10]"),
        ("embed: row", [2], 1, "Say which `axis`"),
        ("down: {heads: 2}", [2], 2, "needs `split: column`"),
        ("down: {split: row, heads: 0}", [2], 2, "a number of heads"),
        ("down: row", [2, "-o", "x.pt"], 2, "--tensor-parallel writes a folder"),
        ("down: row", [2, "--with-context"], 2, "Leave out --with-context"),
    ],
)
def test_refusals(cli, tmp_path, original, splits, options, status, message):
    write_mapping(tmp_path, block.MAPPING.partition("tensor_parallel")[0] + f"tensor_parallel: {{{splits}}}")
    result = cli(*MIGRATE, *options)
    assert (result.status, message in result.err) == (status, True), result.err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.yaml", "source"]


@pytest.mark.parametrize(
    ("ops", "split", "refusal"),
    [
        ("{concat: 0}", "{split: column, parts: 1}", ""),
        ("{concat: 0}", "{split: column, heads: 2}", ""),  # a layer for each head
        ("{concat: 0}", "row", ""),
        ("{concat: 0}, {scale: 2}, {pad: {axis: 0, after: 2}}", "column", "pieces of [10, 12]"),
        ('{stack: 0}, {rearrange: "n o ... -> (n o) ..."}', "column", "pieces of [10, 10]"),
        ('{concat: 0}, {rearrange: "o ... -> ... o"}', "column", "the outputs are along axis 1"),
        ('{concat: 0}, {rearrange: "o ... -> ... o"}', "{split: row, axis: 1}", "pieces of [10, 10] along axis 1"),
    ],
)
def test_joins_are_followed_through_ops(cli, tmp_path, original, ops, split, refusal):
    rule = f"{{from: [gate, up], to: both, layer: dense, ops: [{ops}]}}"
    write_mapping(tmp_path, f'ignore: ["**"]\nrules: [{rule}]\ntensor_parallel: {{both: {split}}}')
    result = cli(*MIGRATE, 2)
    assert (result.status, refusal in result.err) == (bool(refusal), True), result.err


@pytest.mark.parametrize("name", ["bert-bare", "gpt2"])
def test_shipped_splits_run_in_transformers(tmp_path, name):
    """Each rank's file fills attention with one head and half the MLP, and their outputs add up to the whole's."""
    import copy

    import transformers

    case, kind = CASES[name], getattr(transformers, CASES[name].target)
    source, model = case.save(tmp_path / "source"), kind(kind.config_class(**case.config)).eval()
    tf2torch.load_into(model, source, case.mapping)
    with pytest.raises(tf2torch.MappingError, match="2 heads cannot be shared equally among 4"):
        tf2torch.migrate(source, case.mapping, tmp_path / "out", model=model, tensor_parallel=4)
    assert "Not checked without `model`" in str(
        tf2torch.migrate(source, case.mapping, tmp_path / "out", tensor_parallel=2)
    )

    def branches(net, x):
        if name == "gpt2":
            layer = net.transformer.h[1]
            return [(layer.attn(x)[0], layer.attn.c_proj.bias), (layer.mlp(x), layer.mlp.c_proj.bias)]
        layer = net.encoder.layer[1]
        ends = [(layer.attention.output.dense, layer.attention.self(x)[0]), (layer.output.dense, layer.intermediate(x))]
        return [(dense(inner), dense.bias) for dense, inner in ends]

    x, partial = torch.randn(2, 5, 8), []
    for state in files_of(tmp_path / "out"):
        rank = copy.deepcopy(model)
        for key, parameter in rank.named_parameters():
            parameter.data = state[key]
        for module in rank.modules():
            for width in {"split_size", "nf"} & vars(module).keys():
                setattr(module, width, len(module.bias) if width == "nf" else 4)
        partial.append([output - bias for output, bias in branches(rank, x)])
    for (expected, bias), *parts in zip(branches(model, x), *partial, strict=True):
        torch.testing.assert_close(sum(parts) + bias, expected, rtol=1e-4, atol=1e-5)


def test_part_of_a_model_does_not_open_as_all_of_it(cli, tmp_path, rng):
    source = save_named(tmp_path / "m", {f"{name}/kernel": rng.normal(size=(2, 2)) for name in "ab"})
    rules = 'rules: [{from: "{n}", to: "{n}", layer: dense}]\ntensor_parallel: {a: column}'
    tf2torch.migrate(source, write_mapping(tmp_path, rules), "split", tensor_parallel=2)
    assert "a file for each tensor-parallel rank" in cli("tree", "split").err
    tf2torch.migrate(source, write_mapping(tmp_path, rules), "shards", max_shard_size=32)
    for name in ("model.safetensors.index.json", "model-00002-of-00002.safetensors"):
        (tmp_path / "shards" / name).unlink()
    assert "model-00002-of-00002.safetensors is missing" in cli("tree", "shards").err
    assert cli("tree", "shards/model-00001-of-00002.safetensors").status == 0
