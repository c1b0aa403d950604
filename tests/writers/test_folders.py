import hashlib
import json
import shutil

import lightning
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file

import tf2torch
from tests.support import ROOT, assert_same_tensors, flip_bit, random_tensors, save_named, write_mapping

DENSE = 'rules: [{from: "{n}", to: "{n}", layer: dense}]'
MIGRATE = ("migrate", "source/m", "--mapping", "m.yaml")


@pytest.fixture
def expected(tmp_path, rng):
    tensors = random_tensors(rng, {f"{name}/kernel": (10, 25) for name in "abc"})
    save_named(tmp_path / "source/m", tensors)
    write_mapping(tmp_path, DENSE)
    return {path.replace("/kernel", ".weight"): value.T for path, value in tensors.items()}


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("options", [(), ("--max-shard-size", "3KB", "--dtype", "bfloat16")])
def test_from_pretrained_loads_the_folder(cli, tmp_path, options):
    config = transformers.GPT2Config(
        n_layer=2, n_embd=8, n_head=2, vocab_size=20, n_positions=8, eos_token_id=0, bos_token_id=0
    )
    config.architectures = ["GPT2LMHeadModel"]
    config.save_pretrained(tmp_path / "config")
    state = {k: torch.randn_like(v) for k, v in transformers.GPT2Model(config).state_dict().items()}
    save_named(tmp_path / "source/m", {key.replace(".", "/"): value.numpy() for key, value in state.items()})
    write_mapping(tmp_path, 'rules: [{from: "{all:**}", to: "transformer.{all}"}]')
    assert cli(*MIGRATE, "--model", "hf:config", "-o", "out", *options).status == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == (torch.bfloat16 if options else torch.float32)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(torch.equal(v, state[k].to(v.dtype)) for k, v in model.transformer.state_dict().items())


class Stack(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.a, self.b, self.c = (torch.nn.Linear(10, width, bias=False) for _ in range(3))


def test_lightning_loads_the_checkpoint(tmp_path, expected):
    tf2torch.migrate(tmp_path / "source", tmp_path / "m.yaml", tmp_path / "o.ckpt", model=Stack(25))
    assert_same_tensors(Stack.load_from_checkpoint(tmp_path / "o.ckpt").state_dict(), expected)
    assert_same_tensors(dict(tf2torch.read(tmp_path / "o.ckpt")), expected)


def test_replacing_a_folder_keeps_other_files_and_no_stale_shard(cli, tmp_path, expected):
    assert cli(*MIGRATE, "-o", "out", "--max-shard-size", "2000").status == 0
    assert sorted(load_file("out/model-00001-of-00002.safetensors")) == ["a.weight", "b.weight"]
    (tmp_path / "out/vocab.txt").write_text("mine")
    before = names_in(tmp_path / "out")
    assert "--force" in cli(*MIGRATE, "-o", "out").err
    assert "never overwritten" in cli("migrate", "out", "--mapping", "m.yaml", "-o", "out", "--force").err

    flip_bit(tmp_path / "source/m.data-00000-of-00001", -1)
    assert cli(*MIGRATE, "-o", "out", "--force").status == cli(*MIGRATE, "-o", "new").status == 2
    assert names_in(tmp_path / "out") == before
    assert not list(tmp_path.glob("*new*"))

    flip_bit(tmp_path / "source/m.data-00000-of-00001", -1)
    assert cli(*MIGRATE, "-o", "out", "--force").status == 0
    assert names_in(tmp_path / "out") == ["model.safetensors", "vocab.txt"]


def test_context_lets_a_migration_be_audited_and_repeated(cli, tmp_path, expected):
    write_mapping(tmp_path, "include: m.yaml", "outer.yaml")
    assert cli("migrate", "source", "--mapping", "outer.yaml", "-o", "out.ckpt", "--with-context").status == 0
    for name in ("out", "out/weights", "out.ckpt"):
        assert_same_tensors(dict(tf2torch.read(name)), expected)
    entry = json.loads((tmp_path / "out/context/migration.json").read_text())["targets"]["b.weight"]
    assert (entry["sources"], entry["ops"]) == (["b/kernel"], ["dense"])
    assert entry["sha256"] == hashlib.sha256(expected["b.weight"].tobytes()).hexdigest()

    (tmp_path / "m.yaml").unlink()
    assert cli("migrate", "source", "--mapping", "out/context/mapping.yaml", "-o", "again.pt").status == 0
    assert cli("diff", "out", "again.pt").status == 0
    flip_bit(tmp_path / "out/weights/model.safetensors", -1)
    assert "c.weight: checksum mismatch" in cli("diff", "out", "again.pt").err


def test_released_sample_opens_and_is_checked(tmp_path):
    shutil.copytree(ROOT / "tests/samples/record-v1", tmp_path / "sample")
    assert tf2torch.read(tmp_path / "sample")["fc.weight"].tolist() == [[0, 2, 4], [1, 3, 5]]
    flip_bit(tmp_path / "sample/weights/model.safetensors", -1)
    with pytest.raises(tf2torch.SourceError, match="checksum"):
        tf2torch.read(tmp_path / "sample")["fc.weight"]


class Configured(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(settings)
        self.a, self.b, self.c = (torch.nn.Linear(10, self.hparams.width, bias=False) for _ in range(3))


def test_lightning_gets_its_hyperparameters_or_a_note_names_them(tmp_path, expected):
    model = Configured({"width": np.int64(25), "eps": [np.float32(0.5)], "act": torch.nn.GELU})
    summary = tf2torch.migrate(tmp_path / "source", tmp_path / "m.yaml", tmp_path / "o.ckpt", model=model)
    assert Configured.load_from_checkpoint(tmp_path / "o.ckpt").hparams == {"width": 25, "eps": [0.5]}
    assert "not plain data: act." in str(summary)


def test_tied_weights_load_as_the_note_says(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(original := tied(), source := tmp_path / "s.safetensors")
    mapping, output = write_mapping(tmp_path, 'rules: [{from: "{k:**}", to: "{k}"}]'), tmp_path / "o.safetensors"
    assert "`safetensors.torch.load_model` needs strict=False" in str(
        tf2torch.migrate(source, mapping, output, model=tied())
    )
    (first := tied()).load_state_dict(safetensors.torch.load_file(output))
    safetensors.torch.load_model(second := tied(), output, strict=False)
    assert all(torch.equal(model[1].weight, original[0].weight) for model in (first, second))


def test_the_config_that_the_model_is_built_from_stays(cli, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, architectures=["GPT2Model"])
    transformers.GPT2Model(config).save_pretrained("source")
    config.save_pretrained("out")
    before = (tmp_path / "out/config.json").read_bytes()
    write_mapping(tmp_path, 'rules: [{from: "{k:**}", to: "{k}"}]')
    command = ("migrate", "source", "--mapping", "m.yaml", "--model", "hf:out", "-o", "out", "--force")
    assert 'set {"dtype": "float16"} in it' in cli(*command, "--dtype", "float16").out
    assert (tmp_path / "out/config.json").read_bytes() == before
