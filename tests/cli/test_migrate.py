import os
import resource
import signal
import subprocess
import sys

import pytest
import torch

from tests.support import flip_bit, random_tensors, save_named, write_mapping

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
DATA, INDEX = "m.data-00000-of-00001", "m.index"
MIGRATE = ("migrate", "--mapping", "m.yaml")


@pytest.fixture(autouse=True)
def folder(tmp_path, rng):
    shapes = {
        "fc/kernel": (300, 200),
        "fc/bias": (200,),
        "fc/bias/Adam": (200,),
        "cls/w": (1,),
        "global_step": (),
    }
    save_named(tmp_path / "m", random_tensors(rng, shapes))
    write_mapping(tmp_path, "ignore: [cls/**]\nrules: [{from: fc, to: ., layer: dense}]")
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_summary(cli):
    assert cli(*MIGRATE).out.splitlines() == [
        "Source     m",
        "Mapped     2 tensors to 2 keys, 235.2 KiB",
        "Ignored    1 weight: cls/w",
        "Set aside  2 tensors: 1 optimizer, 1 state (global_step)",
        "Verified   no: not compared with TensorFlow",
        "Wrote      m.safetensors",
    ]


def test_dry_run_prints_the_plan_and_writes_nothing(cli, folder):
    before = contents(folder)
    assert (
        "weight  (200, 300) float16  <-  fc/kernel  [dense, cast: float16]"
        in cli(*MIGRATE, "--dry-run", "--dtype", "fp16").out
    )
    assert contents(folder) == before


def test_model_from_a_file_with_arguments(cli, folder):
    (folder / "net.py").write_text("from torch import nn\ndef make(n):\n    return nn.Linear(300, n)\n")
    model = ("--model", "net.py:make", "--model-args")
    wrong = cli(*MIGRATE, *model, '{"n": 10}')
    assert (wrong.status, "expects (10, 300)" in wrong.err) == (1, True)
    assert "--model-args" in cli(*MIGRATE, *model[:2]).err
    assert cli(*MIGRATE, *model, '{"n": 200}', "-o", "new/n.pt", "--wrap", "net").status == 0
    torch.nn.Linear(300, 200).load_state_dict(torch.load("new/n.pt", weights_only=True)["net"])


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        (DATA, lambda path: flip_bit(path, 9000), "fc/kernel: checksum mismatch"),
        (INDEX, lambda path: flip_bit(path, 20), "checksum mismatch"),
        (DATA, lambda path: os.truncate(path, 100), "is cut off"),
        (INDEX, lambda path: os.truncate(path, 100), "is cut off"),
        (INDEX, lambda path: os.truncate(path, 0), "is empty"),
        (DATA, os.unlink, f"{DATA} is missing"),
        (INDEX, os.unlink, f"{INDEX} is missing"),
        (DATA, lambda path: path.write_bytes(LFS), "Git LFS pointer"),
        (INDEX, lambda path: path.write_bytes(LFS), "Git LFS pointer"),
        (INDEX, lambda path: path.write_bytes(b"\n<!DOCTYPE html><title>404"), "HTML"),
    ],
)
def test_damage_is_named_and_the_earlier_output_survives(cli, folder, name, spoil, cause):
    assert cli(*MIGRATE).status == 0
    spoil(folder / name)
    before = contents(folder)
    status, _, err = cli(*MIGRATE, "--force")
    assert (status, cause in err) == (2, True), err
    assert contents(folder) == before


def test_nothing_is_overwritten_unasked_and_the_source_never(cli, folder):
    (folder / "m.safetensors").write_text("mine")
    (folder / "link.pt").symlink_to(DATA)
    before = contents(folder)
    assert "--force" in cli(*MIGRATE).err
    assert "never overwritten" in cli(*MIGRATE, "-o", "link.pt", "--force").err
    assert "never overwritten" in cli("tree", "-o", INDEX, "--force").err
    assert contents(folder) == before
    assert cli(*MIGRATE, "--force").status == 0
    assert contents(folder)["m.safetensors"] != b"mine"


def test_no_room(folder):
    (folder / "m.safetensors").write_text("earlier")
    before = contents(folder)
    result = subprocess.run(
        [sys.executable, "-m", "tf2torch", *MIGRATE, "--force"],
        cwd=folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert result.stderr.startswith("Error: Cannot write m.safetensors: the file is too large")
    assert contents(folder) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt(folder, number):
    huge = "\n- {to: huge, constant: {value: 0.5, shape: [30000, 30000]}}"
    write_mapping(folder, f"ignore: ['**']\nrules:{huge}")
    (folder / "m.safetensors").write_text("earlier")
    before = contents(folder)
    command = [sys.executable, "-m", "tf2torch", *MIGRATE, "--force"]
    restore = lambda: signal.signal(number, signal.SIG_DFL)  # noqa: E731  (a background job inherits SIG_IGN)
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        while not list(folder.glob(".*.partial")):
            assert process.poll() is None
        process.send_signal(number)
        assert process.stderr.read().startswith("Interrupted")
    assert process.returncode == 130
    assert contents(folder) == before


def test_progress_bar_shows_on_a_terminal(folder):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "tf2torch", *MIGRATE]
    subprocess.run(command, cwd=folder, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"Migrating" in os.read(ours, 65536)


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ((*MIGRATE, "-o", "out.pt"), 0, ""),
        (("tree",), 0, ""),
        ((*MIGRATE, "--model", "a:b"), 2, "Error: --model needs torch (the extra tf2torch[torch])"),
    ],
)
def test_without_the_frameworks(folder, arguments, status, expected):
    script = "import sys; sys.modules.update(torch=None, tensorflow=None); from tf2torch.cli import run; run()"
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stderr.partition(". Run")[0]) == (status, expected)


def test_a_closed_pipe_does_not_hide_a_failed_check(tmp_path, rng):
    sources = [save_named(tmp_path / name, {"w": rng.normal(size=3)}) for name in "ab"]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "tf2torch", "diff", *sources], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_mistyped_flag_gets_the_commands_usage_and_the_nearest_flag(capsys):
    from tf2torch.cli import main

    with pytest.raises(SystemExit, match="2"):
        main(["migrate", "--tensor_parallel=2"])
    error = capsys.readouterr().err
    assert error.startswith("usage: tf2torch migrate") and "Did you mean --tensor-parallel?" in error
