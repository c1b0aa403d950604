"""Run by four ranks, in the folder that test_sharded_models.py prepares. Prints the name of each check it passes."""

import os
from datetime import timedelta
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tf2torch
from tests.distributed.block import DENSE, VOCABULARY, WIDTH, attend

CHECKS = []
check = CHECKS.append


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        for name, shape in DENSE.items():
            self.add_module(name, nn.Linear(*shape))

    def forward(self, ids):
        x = self.embed(ids)
        x = self.norm(x + self.out(attend(self.q(x), self.k(x), self.v(x))))
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def build(device, tensor_mesh=None, data_mesh=None):
    with torch.device(device):
        model = Block()
    if tensor_mesh:
        styles = {name: RowwiseParallel() if name in ("out", "down") else ColwiseParallel() for name in DENSE}
        parallelize_module(model, tensor_mesh, styles)
    return fully_shard(model, mesh=data_mesh) if data_mesh else model


def whole(model):
    state = model.state_dict()
    return {key: value.full_tensor() if isinstance(value, DTensor) else value.clone() for key, value in state.items()}


def assert_gives_tensorflows_output(model):
    recorded = np.load("recorded.npz")
    output = model(torch.tensor(recorded["ids"]))
    np.testing.assert_allclose(output.detach().numpy(), recorded["output"], rtol=1e-4, atol=1e-5)
    return output


def load_block(model):
    tf2torch.load_into(model, "block/m", "apart.yaml")
    return model


def holder(mesh, placements, shape, device="cpu"):
    weight = distribute_tensor(torch.zeros(shape, device=device), mesh, placements)
    return nn.ParameterDict({"weight": nn.Parameter(weight)})


@check
def tensor_parallel_models_give_tensorflows_output(line, grid):
    for device in ("cpu", "meta"):
        assert_gives_tensorflows_output(load_block(build(device, grid["tp"])))


@check
def sharded_models_train_as_a_plain_one_does(line, grid):
    def step(model, optimizer):
        assert_gives_tensorflows_output(model).square().sum().backward()
        optimizer.step()
        return whole(model)

    plain = load_block(Block())
    expected = step(plain, torch.optim.SGD(plain.parameters(), 0.01))
    for device, *meshes in [
        ("cpu", None, line),
        ("meta", None, line),
        ("meta", None, grid),
        ("meta", grid["tp"], grid["dp"]),
    ]:
        model = build(device, *meshes)
        before, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.01)
        load_block(model)
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        torch.testing.assert_close(step(model, optimizer), expected)
        assert_gives_tensorflows_output(load_block(model))  # also once FSDP2 has set itself up


@check
def wrapped_models_take_the_plain_mapping(line, grid):
    compiled = Block()
    compiled.down = torch.compile(compiled.down, backend="eager")
    for model in (compiled, Block()):
        load_block(torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager"))
        with torch.compiler.set_stance("force_eager"):
            assert_gives_tensorflows_output(model)


@check
def fused_layers_are_warned_of_only_under_tensor_parallel(line, grid):
    for style, is_fully_sharded in product((None, ColwiseParallel, RowwiseParallel), (False, True)):
        model = Block()
        del model.q, model.k, model.v, model.gate, model.up
        model.qkv, model.gate_up = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 20)
        if style:
            parallelize_module(model, grid["tp"], {"qkv": style()})
        if is_fully_sharded:
            fully_shard(model, mesh=grid["dp"])
        summary = tf2torch.load_into(model, "block/m", "fused.yaml")
        assert ("qkv.weight, qkv.bias: fused" in str(summary)) == (style is ColwiseParallel)
        assert "gate_up" not in str(summary)


@check
def uneven_empty_and_strided_shards(line, grid):
    for rows in (1, 2, 3, 5, 7, 13):
        expected = torch.tensor(tf2torch.read(f"rows{rows}/m")["kernel"].T)
        models = [holder(line, [one], (rows, 5)) for one in (Shard(0), Shard(1), Replicate())]
        models += [holder(grid, [Shard(0), other], (rows, 5), "meta") for other in (Shard(0), Shard(1), Replicate())]
        for model in models:
            tf2torch.load_into(model, f"rows{rows}/m", "one.yaml")
            wanted = distribute_tensor(expected, model.weight.device_mesh, model.weight.placements)
            assert torch.equal(model.weight.to_local(), wanted.to_local())
        model = parallelize_module(nn.Linear(5, rows, bias=False), grid["tp"], ColwiseParallel())
        with torch.no_grad():
            model.weight.copy_(distribute_tensor(expected, grid["tp"], [Shard(0)]))
        wanted = fully_shard(model, mesh=grid["dp"]).weight.to_local().detach().clone()
        model.weight.to_local().detach().zero_()
        tf2torch.load_into(model, f"rows{rows}/m", "one.yaml")
        assert torch.equal(model.weight.to_local(), wanted)


@check
def ties_hooks_and_frozen_weights_survive(line, grid):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7, bias=False))
    model[1].weight = model[0].weight
    fully_shard(model, mesh=line)
    seen, model[0].weight.note = [], "mine"
    model[0].weight.register_post_accumulate_grad_hook(seen.append)
    tf2torch.load_into(model, "rows7/m", "tied.yaml")
    assert model[1].weight is model[0].weight and model[0].weight.note == "mine"
    table = torch.tensor(tf2torch.read("rows7/m")["kernel"].T)
    output = model(torch.arange(7))
    torch.testing.assert_close(output, table @ table.T)
    output.sum().backward()
    assert seen

    frozen = holder(line, [Shard(0)], (7, 5), "meta").requires_grad_(False)
    frozen.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=state["weight"] * 2))
    tf2torch.load_into(frozen, "rows7/m", "one.yaml")
    assert torch.equal(frozen.weight.full_tensor(), 2 * table) and not frozen.weight.requires_grad


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@check
def each_rank_reads_only_its_part(line, grid):
    expected = torch.tensor(tf2torch.read("large/m")["kernel"].T)
    for axis in (0, 1) if os.path.exists("/proc/self/io") else ():
        model, before = holder(line, [Shard(axis)], expected.shape), bytes_read()
        tf2torch.load_into(model, "large/m", "one.yaml")
        assert bytes_read() - before < 0.3 * expected.nbytes
        assert torch.equal(model.weight.to_local(), expected.chunk(4, axis)[dist.get_rank()])


@check
def a_flipped_bit_stops_every_rank_and_changes_none(line, grid):
    one_bad_copy = "flipped/m" if dist.get_rank() == 3 else "large/m"
    for source, mesh, placements in [
        ("flipped/m", line, [Shard(0)]),
        ("flipped/m", line, [Shard(1)]),
        (one_bad_copy, line, [Shard(1)]),
        (one_bad_copy, grid, [Replicate(), Shard(1)]),
    ]:
        model = holder(mesh, placements, (2048, 1024))
        with pytest.raises(tf2torch.SourceError, match="kernel: checksum mismatch"):
            tf2torch.load_into(model, source, "one.yaml")
        assert not model.weight.to_local().any()


@check
def other_errors_stop_every_rank(line, grid):
    model = holder(line, [Shard(0)], (7, 5))
    for source, message in [("absent", "On rank 2: absent does not exist"), ("other7/m", "disagree about the source")]:
        with pytest.raises(tf2torch.Tf2TorchError, match=message):
            tf2torch.load_into(model, source if dist.get_rank() == 2 else "rows7/m", "one.yaml")
    assert not model.weight.to_local().any()
    model.weight = nn.Parameter(DTensor.from_local(torch.zeros(7, 5), line, [Partial()]))
    with pytest.raises(tf2torch.Tf2TorchError, match="weight has the placements"):
        tf2torch.load_into(model, "rows7/m", "one.yaml")


@check
def calls_on_some_ranks_wait_for_no_others(line, grid):
    if dist.get_rank() < 2:
        assert_gives_tensorflows_output(load_block(build("meta", grid["tp"])))
    model = build("meta", None, line)
    if dist.get_rank() == 3:
        tf2torch.migrate("block/m", "apart.yaml", "alone", model=model)
        assert_gives_tensorflows_output(load_block(Block()))


@check
def a_group_shares_a_migration(line, grid):
    world, rank, seen = dist.group.WORLD, dist.get_rank(), []
    summary = tf2torch.migrate(
        "block/m", "apart.yaml", "four", with_context=True, group=world, progress=lambda *now: seen.append(now)
    )
    assert seen[-1] == (summary.nbytes, summary.nbytes)
    tf2torch.migrate("block/m", "fused.yaml", "split", tensor_parallel=2, group=world)
    tf2torch.migrate("rows7/m", "one.yaml", "few", group=world)
    assert "alone" in str(tf2torch.migrate("block/m", "apart.yaml", "file.pt", group=world))
    assert tf2torch.migrate("block/m", "apart.yaml", "dry", group=world, dry_run=True).output is None
    if rank < 2:
        two = grid["tp"].get_group()
        resumed = tf2torch.migrate("block/m", "apart.yaml", "four", with_context=True, resume=True, group=two)
        assert "kept 4 of 4" in str(resumed)
    dist.barrier()
    for source, mapping, options, message in [
        ("other7/m" if rank else "rows7/m", "one.yaml", {}, "disagree about the source"),
        ("rows7/m", "negated.yaml" if rank == 3 else "one.yaml", {}, "Ranks 0 and 3 disagree about the mapping"),
        ("rows7/m", "one.yaml", {"dtype": "float16" if rank else None}, "disagree about the option `dtype`"),
        ("flipped/m", "one.yaml", {}, "On rank 0: kernel: checksum mismatch"),
    ]:
        with pytest.raises(tf2torch.Tf2TorchError, match=message):
            tf2torch.migrate(source, mapping, "few", force=True, group=world, **options)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    meshes = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for run in CHECKS:
        run(*meshes)
        dist.barrier()
        if dist.get_rank() == 0:
            print(run.__name__, flush=True)
    dist.destroy_process_group()
