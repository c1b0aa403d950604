import os
import signal
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import tf2torch
from tests.distributed.launching import finish, start, torchrun
from tests.shipped.transformers_cases import CASES
from tests.support import flip_bit, random_tensors, save_named
from tf2torch.writers.shards import stored_in

MIGRATE = ("migrate", "source", "--mapping", "gpt2", "-o", "out")


@pytest.fixture
def expected(tmp_path):
    tf2torch.migrate(CASES["gpt2"].save(tmp_path / "source"), "gpt2", tmp_path / "alone.safetensors")
    return load_file(tmp_path / "alone.safetensors")


def assert_loads(folder, expected):
    state = {key: torch.zeros_like(value) for key, value in expected.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    transformers.GPT2Config(**CASES["gpt2"].config).save_pretrained(folder)
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_two_ranks_write_what_one_process_does(tmp_path, expected):
    result = torchrun(2, tmp_path, "-m", "tf2torch", *MIGRATE)
    assert (result.returncode, result.stdout.count("Wrote")) == (0, 1), result.stderr
    first, second = (sum(t.nbytes for t in load_file(file).values()) for file in tmp_path.glob("out/*.safetensors"))
    assert abs(first - second) <= 32
    assert_loads(tmp_path / "out", expected)


def test_an_error_on_one_rank_is_told_once_and_spares_the_earlier_output(cli, tmp_path, expected):
    assert cli(*MIGRATE).status == 0
    flip_bit(next(tmp_path.glob("source/*.data-*")), 0)
    result = torchrun(2, tmp_path, "-m", "tf2torch", *MIGRATE, "--force")
    assert result.returncode != 0
    assert (result.stdout, result.stderr.count("checksum mismatch"), "Interrupted" in result.stderr) == ("", 1, False)
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]
    assert_loads(tmp_path / "out", expected)


def test_a_killed_rank_leaves_nothing_complete_and_one_process_resumes(cli, tmp_path, expected):
    options = (*MIGRATE, "--max-shard-size", "2KB")
    process = start(2, tmp_path, "-m", "tests.distributed.stalling", *options)
    while not ((tmp_path / "pid").exists() and any(map(stored_in, tmp_path.glob(".out.partial/new/*")))):
        assert process.poll() is None, finish(process).stderr
        time.sleep(0.02)
    assert "Another process is writing" in cli(*options, "--resume").err
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    result = finish(process)
    assert (result.returncode != 0, result.stderr.count("Add --resume")) == (True, 1), result.stderr
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("*.index.json"))

    resumed = cli(*options, "--resume")
    assert (resumed.status, "Resumed: kept" in resumed.out, "kept 0" in resumed.out) == (0, True, False)
    assert not list(tmp_path.glob(".*"))
    assert_loads(tmp_path / "out", expected)


def test_the_first_rank_infers_the_mapping(cli, tmp_path, rng):
    save_named(tmp_path / "source/m", random_tensors(rng, {"fc/kernel": (3, 4), "fc/bias": (4,)}))
    (tmp_path / "net.py").write_text("from torch import nn\nnet = nn.ModuleDict({'fc': nn.Linear(3, 4)})\n")
    command = ("migrate", "source", "--model", "net.py:net", "-o", "out")
    result = torchrun(2, tmp_path, "-m", "tf2torch", *command)
    assert (result.returncode, result.stdout.count("UNVERIFIED: no model")) == (0, 1), result.stderr
    assert (tf2torch.read(tmp_path / "out")["fc.weight"] == tf2torch.read(tmp_path / "source")["fc/kernel"].T).all()
    assert "kept 2 of 2" in cli(*command, "--resume").out
    (tmp_path / "out.yaml").write_text("edited")
    assert "Pass --mapping" in cli(*command, "--resume").err
