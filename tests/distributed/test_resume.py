import errno
import json
import os
import shutil
from itertools import product
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import tf2torch
from tests.support import ROOT, assert_same_tensors, flip_bit, random_tensors, save_named, write_mapping
from tf2torch.writers.folder import Folder

DENSE = 'rules: [{from: "{n}", to: "{n}", layer: dense}]'
MIGRATE = ("migrate", "source", "--mapping", "m.yaml", "-o", "out", "--max-shard-size", "1KB")
SHAPES = {f"{name}/kernel": (10, 25) for name in "abc"}
SECOND = "model-00002-of-00003.safetensors"
DAMAGE = {
    "missing": os.unlink,
    "cut": lambda path: os.truncate(path, 500),
    "empty": lambda path: os.truncate(path, 0),
    "longer": lambda path: os.truncate(path, 5000),
    "reserved": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "metadata": lambda path: flip_bit(path, path.read_bytes().index(b"pt")),
    "half": lambda path: path.write_bytes(path.read_bytes()[:-400] + bytes(400)),
    "flipped": lambda path: flip_bit(path, -1),
}


@pytest.fixture(autouse=True)
def expected(tmp_path, rng):
    tensors = random_tensors(rng, SHAPES)
    save_named(tmp_path / "source/m", tensors)
    write_mapping(tmp_path, DENSE)
    return {path.replace("/kernel", ".weight"): value.T for path, value in tensors.items()}


@pytest.fixture
def interrupt(cli, monkeypatch):
    """Runs the command until the shards are written, and stops it before the index."""

    def run(*arguments, error=KeyboardInterrupt):
        def stop(*_):
            raise error

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "describe", stop)
            result = cli(*arguments)
        assert (result.status != 0, "Add --resume" in result.err) == (True, True), result.err

    return run


def files_in(folder):
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in Path(folder).glob("*.safetensors")}


def assert_complete(expected):
    assert_same_tensors(dict(tf2torch.read("out")), expected)
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_only_the_damaged_shard_is_written_again(cli, interrupt, expected, damage):
    interrupt(*MIGRATE)
    assert not Path("out").exists()
    before = files_in(".out.partial/new")
    DAMAGE[damage](Path(".out.partial/new", SECOND))
    assert "kept 2 of 3 shards" in cli(*MIGRATE, "--resume").out
    assert [name for name, stamp in files_in("out").items() if stamp != before[name]] == [SECOND]
    assert_complete(expected)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_published_folder_is_mended_unless_it_may_be_another_model(cli, expected, damage):
    assert "kept 0 of 3" in cli(*MIGRATE, "--resume").out
    before = files_in("out")
    assert "kept 3 of 3" in cli(*MIGRATE, "--resume").out
    assert files_in("out") == before
    DAMAGE[damage](Path("out", SECOND))
    needs_force = damage in ("longer", "metadata", "half", "flipped")
    if needs_force:
        assert f"do not give {SECOND}" in cli(*MIGRATE, "--resume").err
    assert "kept 2 of 3" in cli(*MIGRATE, "--resume", *["--force"] * needs_force).out
    assert_complete(expected)


@pytest.mark.parametrize(
    ("changed", "complete"),
    [*product(["source", "mapping", "option --dtype"], [False, True]), ("option --max-shard-size", False)],
)
def test_a_change_is_refused_and_nothing_is_lost(cli, interrupt, tmp_path, rng, changed, complete):
    (cli if complete else interrupt)(*MIGRATE)
    before = files_in("out" if complete else ".out.partial/new")
    if changed == "source":
        save_named(tmp_path / "source/m", random_tensors(rng, SHAPES))
    if changed == "mapping":
        write_mapping(tmp_path, DENSE.replace("dense", "dense, ops: [{flip: 0}]"))
    options = {"option --dtype": ["--dtype", "fp16"], "option --max-shard-size": ["--max-shard-size", "3KB"]}
    command = (*MIGRATE, *options.get(changed, []))
    result = cli(*command, "--resume")
    assert (result.status, ("--force" if complete else f"the {changed} changed") in result.err) == (2, True), result.err
    assert files_in("out" if complete else ".out.partial/new") == before
    assert complete or "Started over" in cli(*command).out


def test_a_change_that_no_fingerprint_shows_is_still_written(cli, interrupt, tmp_path, rng):
    tensors = random_tensors(rng, {"a": (1000, 1000), "b": (10,)})
    save_file(tensors, "plain.safetensors")
    write_mapping(tmp_path, 'rules: [{from: "{n}", to: "{n}"}]')
    command = ("migrate", "plain.safetensors", *MIGRATE[2:])
    interrupt(*command)
    tensors["a"][2, 0] += 1
    save_file(tensors, "plain.safetensors")
    assert "Wrote again what held other values" in cli(*command, "--resume").out
    assert_complete(tensors)


def test_a_full_disk_spares_the_earlier_model_until_the_new_one_is_complete(cli, interrupt, expected):
    assert cli(*MIGRATE[:-2], "--dtype", "fp16").status == 0
    before = files_in("out")
    interrupt(*MIGRATE, "--with-context", "--force", error=OSError(errno.ENOSPC, "No space left"))
    assert files_in("out") == before
    assert tf2torch.read("out")["a.weight"].dtype == "float16"
    assert "kept 3 of 3" in cli(*MIGRATE, "--with-context", "--resume").out
    assert_complete(expected)  # which checks the context's checksums


def test_resume_replaces_nothing_of_the_users(cli):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    assert "not empty" in cli(*MIGRATE, "--resume").err
    assert os.listdir("out") == ["notes.txt"]
    assert "--resume writes a folder" in cli(*MIGRATE[:4], "-o", "out.pt", "--resume").err


def test_released_sample_is_continued_and_a_damaged_one_refused(cli, tmp_path):
    sample = shutil.copytree(ROOT / "tests/samples/progress-v1", tmp_path / "sample")
    command = ("migrate", sample / "source.safetensors", "--mapping", sample / "m.yaml", "-o", sample / "out")
    command += ("--max-shard-size", "8", "--resume")
    progress = sample / ".out.partial/progress.json"
    text = progress.read_text()
    elsewhere = {"../a.safetensors": ["a"], "b.safetensors": ["b"]}
    for spoilt, message in [
        (text[:40], "is damaged"),
        (json.dumps(json.loads(text) | {"shards": elsewhere}), "is damaged"),
        ('{"version": 2}', "needs a newer tf2torch"),
    ]:
        progress.write_text(spoilt)
        assert message in cli(*command).err
    progress.write_text(text)
    assert "kept 1 of 2" in cli(*command).out
    assert cli("diff", sample / "source.safetensors", sample / "out").status == 0


def test_a_changed_option_is_named_with_its_earlier_value(cli, interrupt, expected):
    interrupt(*MIGRATE)
    refusal = cli(*MIGRATE[:-2], "--dtype", "float16", "--resume").err
    assert "run without --dtype, with --max-shard-size 1000." in refusal
    assert "kept 3 of 3" in cli(*MIGRATE[:-1], "1000", "--resume").out
    assert_complete(expected)
