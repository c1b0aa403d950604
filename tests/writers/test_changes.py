"""Nothing of the user's is lost: what each command may create, replace and remove."""

import json
import os
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import tf2torch
from tests.support import ROOT, assert_same_tensors, random_tensors, write_mapping

NET = """
from torch import nn
from net_parts import WIDTH

class Net(nn.Module):
    def __init__(self, out=2):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(3, WIDTH), nn.Linear(WIDTH, out)

    def forward(self, x):
        return self.fc2(self.fc1(x))
"""
BUILD = """
import tf_keras

def build():
    dense = tf_keras.layers.Dense
    return tf_keras.Sequential([tf_keras.Input((3,)), dense(4, name="fc1"), dense(2, name="fc2")])
"""
COPY = 'rules: [{from: "{p:**}", to: "{p}"}]'
MODEL = "--model net.py:Net"
MIGRATE = "migrate m.h5 --mapping m.yaml"
INFER = f"migrate m.h5 {MODEL} --weights-only"
COMMANDS = [
    f"{MIGRATE} -o out.pt",
    MIGRATE,
    f"{MIGRATE} -o out",
    f"{MIGRATE} -o .",
    f"{MIGRATE} -o out --max-shard-size 50",
    f"{MIGRATE} -o out --max-shard-size 50 --resume",
    f"{MIGRATE} -o out --with-context",
    f"{MIGRATE} -o out --tensor-parallel 2",
    f"{INFER} -o out.pt",
    f"{INFER} -o out --with-context",
    f"map m.h5 {MODEL} --weights-only -o out.yaml",
    "record m.h5 -o out.trace",
    f"verify m.h5 --mapping m.yaml {MODEL} --trace m.trace --html out.html",
    "tree m.h5 -o out.txt",
]
_IN_A_FOLDER = [
    *("model.safetensors", "model.safetensors.index.json", "model-00001-of-00009.safetensors", "config.json"),
    *("weights/model.safetensors", "weights/notes.txt", "context/mapping.yaml", "context/included-1.yaml"),
    *("context/migration.json", "adapter_model.safetensors", "model.safetensors.bak", ".model.partial/mine"),
]
TEMPTING = [
    *("out.pt", "out.yaml", "out.2.yaml", "out.pt.yaml", "out.trace", "out.html", "out.txt", "m.safetensors"),
    *("net.yaml", ".out.partial/mine", ".out.pt.partial", "../work.yaml"),
    *_IN_A_FOLDER,
    *(f"out/{name}" for name in _IN_A_FOLDER),
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in {"net.py": NET, "build.py": BUILD}.items():
        (folder / name).write_text(text)
    (folder / "net_parts.py").write_text("WIDTH = 4")
    exec(BUILD, variables := {})
    model, rng = variables["build"](), np.random.default_rng(0)
    model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    model.save(folder / "m.h5")
    write_mapping(folder, 'rules: [{from: "{n}", to: "{n}", layer: dense}]', "base.yaml")
    write_mapping(folder, "include: base.yaml\ntensor_parallel: {fc1: column}")
    np.save(folder / "x.npy", rng.normal(size=(2, 3)).astype("float32"))
    tf2torch.record(folder / "m.h5", folder / "m.trace")
    tf2torch.migrate(folder / "m.h5", folder / "m.yaml", folder / "port", max_shard_size=50)
    return folder


@pytest.fixture
def work(cli, project, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "net_parts", raising=False)
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "work"))
    return lambda line, *more: cli(*line.split(), *more)


@pytest.fixture
def plain(cli, tmp_path, rng):
    save_file(random_tensors(rng, dict.fromkeys("abc", (5, 5))), "s.safetensors")
    write_mapping(tmp_path, COPY)
    return lambda options: cli("migrate", "s.safetensors", "--mapping", "m.yaml", *options.split())


def files_in(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {os.path.abspath(path): (path.read_bytes(), path.lstat().st_mode) for path in files}


def changed(before, after):
    return {path for path in before if before[path] != after.get(path)}


def named_by(refusal):
    listed = re.findall(r"^  (?:replace|remove) +(.+)$", refusal, re.MULTILINE)
    return set(map(os.path.abspath, listed or re.findall(r"^Error: (\S+) already exists\. Pass", refusal)))


@pytest.mark.parametrize("command", COMMANDS)
def test_no_bystander_changes_unless_the_command_named_it(work, project, tmp_path, monkeypatch, command):
    statuses = []
    for seed in range(3 if command.startswith(("record", "verify")) else 6):
        choose, top = random.Random(f"{command}{seed}"), tmp_path / str(seed)
        monkeypatch.chdir(shutil.copytree(project, top / "work"))
        if seed % 3 == 2:
            assert work(choose.choice(COMMANDS[2:3] + COMMANDS[4:10])).status == 0
        for number, name in enumerate(choose.sample(TEMPTING, choose.choice([3, 8, 16]))):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            if choose.random() < 0.3 and not os.path.lexists(name):
                Path(name).symlink_to(top / f"blob{number}")
            Path(name).write_bytes(choose.randbytes(20))
        before = files_in(top)
        unforced = work(command)
        assert changed(before, files_in(top)) == set() or ("--resume" in command and unforced.status == 0)
        assert not unforced.status or files_in(top) == before
        if unforced.status:
            statuses.append((forced := work(command, "--force")).status)
            assert changed(before, files_in(top)) <= (set() if forced.status else named_by(unforced.err)), unforced.err
        else:
            statuses.append(0)
            assert all(re.search(r"/out/model[-.]", path) for path in changed(before, files_in(top)))
    assert 0 in statuses
    assert set(statuses) <= {0, 2}


def test_the_demo_takes_only_an_empty_folder(cli):
    Path("mine").mkdir()
    Path("mine/centernet.pt").write_text("mine")
    for name in ("mine", "mine/centernet.pt"):
        assert "Name a new folder" in cli("demo", "--keep", name).err
    assert Path("mine/centernet.pt").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "inputs"),
    [
        (f"map m.h5 {MODEL} --trace m.trace -o", "m.h5 net.py net_parts.py m.trace"),
        (f"map m.h5 {MODEL} --input x.npy --tf-model build.py:build -o", "x.npy build.py"),
        ("map m.h5 --like port -o", "port/model.safetensors.index.json"),
        ("record m.h5 --input x.npy --tf-model build.py:build -o", "x.npy build.py"),
        (f"tree m.h5 {MODEL} -o", "net.py net_parts.py"),
        (
            f"verify m.h5 --mapping m.yaml {MODEL} --input x.npy --weights port --html",
            "m.yaml base.yaml net.py x.npy port/model.safetensors.index.json",
        ),
    ],
)
def test_no_input_is_replaced_under_any_spelling(work, command, inputs):
    for number, name in enumerate(inputs.split()):
        Path(f"soft{number}").symlink_to(name)
        os.link(name, f"hard{number}")
        before = files_in()
        for spelling in (name, f"port/../{name}", f"soft{number}", f"hard{number}"):
            result = work(command, spelling, "--force")
            assert (result.status, "never overwritten" in result.err) == (2, True), spelling
        assert files_in() == before


def test_the_inferred_mapping_replaces_only_our_own_unedited_one(work):
    command = f"{INFER} -o out.pt --force"
    Path("out.yaml").write_text("lr: 0.1")
    assert "Wrote out.2.yaml" in work(command).out
    first, weights = Path("out.2.yaml").read_text(), Path("out.pt").read_bytes()

    assert "No weights were written" in work(command, "--model-args", '{"out":5}').out
    assert (Path("out.2.yaml").read_text(), Path("out.pt").read_bytes()) == (first, weights)
    Path("out.2.yaml").write_text(edited := first.replace("fc1", "fc2"))
    assert "Replaced out.3.yaml" in work(command).out
    assert [Path(f"out{n}.yaml").read_text() for n in ("", ".2", ".3")] == ["lr: 0.1", edited, first]


def test_a_link_is_replaced_and_a_mode_kept(plain):
    Path("blob").write_text("cached")
    Path("link.pt").symlink_to("blob")
    assert plain("-o link.pt --force").status == 0
    assert (Path("blob").read_text(), Path("link.pt").is_symlink()) == ("cached", False)
    for output, file in {"o.pt": "o.pt", "o": "o/model.safetensors"}.items():
        assert plain(f"-o {output}").status == 0
        Path(file).chmod(0o440)
        assert plain(f"-o {output} --force").status == 0
        assert Path(file).stat().st_mode & 0o777 == 0o440


@pytest.mark.parametrize("name", ["o.pt", "o", "o/in.pt", "o/in"])
def test_a_link_loop_is_an_error(plain, name):
    Path(loop := name.partition("/")[0]).symlink_to(loop)
    assert plain(f"-o {name} --force").status == 2


def test_another_model_in_weights_stays_and_our_own_goes(plain):
    assert plain("-o ours --with-context --max-shard-size 100").status == 0
    shutil.copytree("ours/weights", "theirs/weights")
    before = files_in("theirs")
    assert plain("-o theirs --force").status == 0
    assert not changed(before, files_in("theirs"))
    assert named_by(plain("-o ours").err) == set(files_in("ours"))
    assert "Removed with the earlier model" in plain("-o ours --force").out
    assert os.listdir("ours") == ["model.safetensors"]


def test_the_contexts_mapping_stays_while_in_use_or_once_edited(cli, plain):
    again = ("migrate", "s.safetensors", "--mapping", "o/context/mapping.yaml", "-o", "o", "--force")
    assert plain("-o o --with-context").status == cli(*again).status == 0
    (mapping := Path("o/context/mapping.yaml")).write_text(edited := mapping.read_text() + "\n# mine\n")
    assert cli(*again, "--with-context").status == 0
    assert "not even --force" in plain("-o o --with-context --force").err
    assert plain("-o o --force").status == 0
    assert mapping.read_text() == edited


def test_the_record_of_a_source_is_an_input(cli, plain):
    assert plain("-o o --with-context").status == 0
    assert "never overwritten" in cli("tree", "o", "-o", "o/context/migration.json", "--force").err


def test_a_folder_from_the_first_release_is_replaced(plain):
    shutil.copytree(ROOT / "tests/samples/record-v1", "o")
    assert plain("-o o --with-context --force").status == 0
    assert_same_tensors(dict(tf2torch.read("o")), dict(tf2torch.read("s.safetensors")))


@pytest.mark.parametrize("options", ["", "--max-shard-size 100"])
@pytest.mark.parametrize(("old", "new"), [(b'"b"', b'"f"'), (b"F32", b"I32"), (b"[5,5]", b"[25] ")])
def test_a_header_is_checked_against_the_record(plain, options, old, new):
    assert plain(f"-o o --with-context {options}").status == 0
    for file in Path("o/weights").iterdir():
        file.write_bytes(file.read_bytes().replace(old, new))
    with pytest.raises(tf2torch.SourceError, match="does not match its record"):
        tf2torch.read("o")


@pytest.mark.parametrize("old", ["", "--max-shard-size 100", "--with-context --max-shard-size 100"])
@pytest.mark.parametrize("new", ["--max-shard-size 100", "--with-context"])
def test_after_a_kill_at_any_step_one_whole_model_opens(plain, rng, monkeypatch, caplog, old, new):
    """A copy of the folder before each step is what a kill there would leave, also during the restoring."""
    assert plain(f"-o o {old}").status == 0
    earlier, later = dict(tf2torch.read("o")), random_tensors(rng, dict.fromkeys("abc", (5, 5)))
    save_file(later, "s.safetensors")
    states = []

    def copying(folder, run):
        def before(step):
            def copy_first(*arguments, **options):
                states.append(shutil.copytree(folder, f"killed{len(states)}"))
                return step(*arguments, **options)

            return copy_first

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(Path, name, before(getattr(Path, name)))
            run()

    copying("o", lambda: plain(f"-o o {new} --force"))
    last = [state for state in states if any(Path(state, ".model.partial/new").rglob("*.[sj]*"))][-1]
    shutil.copytree(last, "resumed")
    copying(last, lambda: tf2torch.read(last))
    assert "Restored" in caplog.text
    opened = [dict(tf2torch.read(state)) for state in states]
    are_old = [np.array_equal(tensors["a"], earlier["a"]) for tensors in opened]
    assert set(are_old) == {False, True}
    for tensors, is_old in zip(opened, are_old, strict=True):
        assert_same_tensors(tensors, earlier if is_old else later)
    assert re.search(r"kept (\d) of \1", plain(f"-o resumed {new} --resume").out)
    assert_same_tensors(dict(tf2torch.read("resumed")), later)


@pytest.mark.parametrize("written", ["model-00001-of-00003.safetensors", "model-00003-of-00003.safetensors"])
def test_restoring_moves_nothing_if_the_user_has_written_there_since(cli, plain, monkeypatch, written):
    assert plain("-o o --max-shard-size 100").status == 0
    rename = Path.rename

    def copy_first(source, destination):
        if source.parent.name == "new" and "00002" in source.name:
            shutil.copytree("o", "killed")
        return rename(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_first)
        assert plain("-o o --max-shard-size 100 --force").status == 0
    Path("killed", written).write_text("mine")
    before = {file: file.read_bytes() for file in Path("killed").rglob("*") if file.is_file()}
    assert f"{written} has been written there since" in cli("tree", "killed").err
    assert plain("-o killed --max-shard-size 100 --force").status == 2
    assert {file: file.read_bytes() for file in Path("killed").rglob("*") if file.is_file()} == before


def test_a_damaged_journal_moves_nothing(cli, plain):
    assert plain("-o o").status == 0
    Path("o/.model.partial").mkdir()
    Path("o/.model.partial/journal.json").write_text(
        json.dumps({"version": 1, "old": [], "new": {"../m.yaml": 0, "a": 0}})
    )
    assert "cannot be undone" in cli("tree", "o").err
    assert "cannot be undone" in plain("-o o --force").err
    assert Path("m.yaml").exists()


def test_small_messages(cli, plain):
    assert "would be a folder" in plain("-o back.keras --force").err
    assert "Leave out --match" in cli("tree", "s.safetensors", "--match", "*look*").err
