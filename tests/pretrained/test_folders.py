"""`migrate` on folders that transformers 4 wrote. tools/check_architectures.py covers every architecture."""

import json
import shutil
import tarfile

import h5py
import pytest
import torch
import transformers

import tf2torch
from tests.pretrained.comparison import KEPT, SAMPLES, TOLERANCE, output_error, stored_tensors


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    with tarfile.open(SAMPLES) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def gpt2(samples, tmp_path):
    return shutil.copytree(samples / "GPT2LMHeadModel", tmp_path / "tf", ignore=shutil.ignore_patterns("safetensors"))


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | settings))


@pytest.mark.parametrize("name", KEPT)
def test_a_folder_needs_no_mapping_and_no_model(name, samples, cli, tmp_path):
    assert cli("migrate", samples / name, "-o", "out").status == 0
    assert output_error(tmp_path / "out", samples / name) < TOLERANCE
    if container := KEPT[name]:
        assert cli("migrate", samples / name / container, "-o", "other").status == 0
        assert stored_tensors(tmp_path / "other") == stored_tensors(tmp_path / "out")


def test_a_named_model_gets_the_same_mapping(gpt2, cli, tmp_path):
    assert cli("migrate", gpt2, "--model", f"hf:{gpt2}", "-o", "out").status == 0
    assert output_error(tmp_path / "out", gpt2) < TOLERANCE


def test_a_file_has_the_keys_of_the_state_dict_and_a_folder_the_published_ones(samples, tmp_path):
    source = samples / "SwinModel"
    tf2torch.migrate(source, output=tmp_path / "swin.pt")
    model = transformers.SwinModel(transformers.SwinConfig.from_pretrained(source))
    model.load_state_dict(torch.load(tmp_path / "swin.pt"))
    model.save_pretrained(tmp_path / "theirs")
    tf2torch.migrate(source, output=tmp_path / "ours")
    assert stored_tensors(tmp_path / "ours") == stored_tensors(tmp_path / "theirs")
    assert tf2torch.migrate(source, tmp_path / "ours.yaml", tmp_path / "again.pt", model=model)


def test_the_tokenizer_and_generation_settings_come_along(gpt2, cli, tmp_path):
    (gpt2 / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (gpt2 / "merges.txt").write_text("#version: 0.2\na b\n")
    (gpt2 / "generation_config.json").write_text('{"num_beams": 3}')
    (gpt2 / "notes.txt").write_text("private")
    assert cli("migrate", gpt2, "-o", "out").status == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("abb").input_ids == [2, 1]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.num_beams == 3
    assert not (tmp_path / "out/notes.txt").exists()
    assert "vocab.json" in cli("migrate", gpt2, "-o", "out", "--dry-run").out


def test_in_place_no_file_of_the_source_changes(gpt2, cli):
    before = {file: file.read_bytes() for file in gpt2.iterdir()}
    assert cli("migrate", gpt2, "-o", gpt2).status != 0
    assert cli("migrate", gpt2, "-o", gpt2, "--force").status == 0
    assert {file: file.read_bytes() for file in before} == before
    assert output_error(gpt2, gpt2) < TOLERANCE


def test_the_weights_name_the_class_where_the_config_names_another(gpt2, tmp_path):
    configure(gpt2, architectures=["GPT2ForSequenceClassification"])
    tf2torch.migrate(gpt2, output=tmp_path / "out")
    assert config_in(tmp_path / "out")["architectures"] == ["GPT2LMHeadModel"]


@pytest.mark.parametrize("settings", [{"scale_attn_by_inverse_layer_idx": True}, {"tie_word_embeddings": False}])
def test_a_setting_that_tensorflow_ignored_changes_nothing(settings, gpt2, tmp_path):
    configure(gpt2, **settings)
    tf2torch.migrate(gpt2, output=tmp_path / "out")
    assert output_error(tmp_path / "out", gpt2) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"n_layer": 1}, "no place for transformer/h_._1"),
        ({"n_layer": 3}, "lacks transformer.h.2"),
        ({"vocab_size": 98}, "of shape (99, 32)"),
        ({"model_type": "transfo-xl-2"}, "no architecture `transfo-xl-2`"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(settings, words, gpt2, cli, tmp_path):
    configure(gpt2, **settings)
    result = cli("migrate", gpt2, "-o", "out")
    assert result.status == 2
    assert words in result.err
    assert not (tmp_path / "out").exists()


def test_tables_that_torch_holds_once_must_be_equal(samples, cli, tmp_path):
    source = shutil.copytree(samples / "EsmForMaskedLM+rotary", tmp_path / "tf")
    with h5py.File(source / "tf_model.h5", "r+") as file:
        names = []
        file.visit(names.append)
        table = file[next(name for name in names if name.endswith("inv_freq:0"))]
        table[...] = table[()][::-1]
    assert "which differs from" in cli("migrate", source, "-o", "out").err


def test_a_class_that_computes_something_else_is_refused(samples, cli, tmp_path):
    source = shutil.copytree(samples / "T5ForConditionalGeneration+v1.1", tmp_path / "tf")
    configure(source, model_type="mt5", architectures=["MT5ForConditionalGeneration"], tie_word_embeddings=True)
    with h5py.File(source / "tf_model.h5", "r+") as file:
        file.attrs["layer_names"] = [name for name in file.attrs["layer_names"] if name != "lm_head"]
        del file["lm_head"]
    assert "TensorFlow scales the decoder's output" in cli("migrate", source, "-o", "out").err
    assert "The outputs will differ" in cli("migrate", source, "-o", "out", "--model", f"hf:{source}").out
