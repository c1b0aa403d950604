"""Python callers read keywords, and the command line reads flags."""

import ast
import inspect
import re
from dataclasses import fields

import numpy as np
import pytest
from safetensors.numpy import save_file

import tf2torch
from tests.support import ROOT, write_mapping
from tf2torch.api.keywords import KEYWORDS, in_keywords
from tf2torch.cli import make_parser
from tf2torch.common.recording_options import RecordingOptions

VERBS = {"migrate": "migrate", "map": "infer_mapping", "verify": "verify", "record": "record", "port": "port"}
COMMANDS = make_parser()._subparsers._group_actions[0].choices
FLAGS = {name: set(parser._option_string_actions) for name, parser in COMMANDS.items()}
FOR_DISPLAY = {"--help", "-h", "--all", "--json"}
FLAG = re.compile(r"(?<![\w-])(?:--[a-z][a-z-]*|-o\b)")


def keywords_of(command):
    return inspect.signature(getattr(tf2torch, VERBS[command])).parameters


def messages():
    """Every string in the package that names a flag, except for docstrings."""
    for file in sorted((ROOT / "tf2torch").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
            if is_text and FLAG.search(node.value) and "pip install" not in node.value:
                yield file.relative_to(ROOT / "tf2torch"), node.value


def test_every_flag_in_a_message_exists_and_becomes_a_keyword():
    every_flag, found = {"--version"}.union(*FLAGS.values()), list(messages())
    assert len(found) > 100
    for file, message in found:
        if file.name in ("keywords.py", "formatting.py"):  # the second has flags of ruff
            continue
        assert set(FLAG.findall(message)) <= every_flag, (file, message)
        if {"cli", "listing", "demo"}.isdisjoint(file.parts):  # no Python verb uses those
            left = FLAG.findall(re.sub(r"`tf2torch [^.]*", "", in_keywords(message)))
            assert set(left) <= FOR_DISPLAY, (file, message)


@pytest.mark.parametrize("command", VERBS)
def test_every_flag_is_a_keyword_of_its_verb(command):
    for flag in FLAGS[command] - FOR_DISPLAY:
        assert KEYWORDS[flag] in keywords_of(command), flag
        stored = COMMANDS[command]._option_string_actions[flag].dest
        assert stored == KEYWORDS[flag] or flag == "--optimizer-args"
    assert {field.name for field in fields(RecordingOptions)} <= {KEYWORDS.get(flag) for flag in FLAGS[command]}


@pytest.mark.parametrize(
    ("call", "meant"),
    [
        (lambda: tf2torch.infer_mapping("absent", weights_only=True, verfy=False), "verify"),
        (lambda: tf2torch.infer_mapping("absent", hint=["a=b"]), "hints"),
        (lambda: tf2torch.verify("absent", "m.yaml", None, input=None), "inputs"),
        (lambda: tf2torch.record("absent", "trace", sead=1), "seed"),
        (lambda: tf2torch.migrate("absent", "m.yaml", dryrun=True), "dry_run"),
    ],
)
def test_a_misspelt_keyword_is_a_type_error(call, meant):
    with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
        call()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass --tf-model SPEC with code, or --allow-code.", "Pass `tf_model` with code, or `allow_code=True`."),
        ("""as in --model-args '{"tied": false}'.""", """as in `model_args={"tied": False}`."""),
        ("Run again with --hint a/b=c.1.", "Run again with `hints=['a/b=c.1']`."),
        ("`--dry-run` lists the keys.", "`dry_run=True` lists the keys."),
        ("Run `tf2torch map` again with `--hint FROM=TO`.", None),
        ("Run: pip install --upgrade ml_dtypes", None),
        ("No tensor a/--force, --ema/kernel, x--ema, --force.h5, q-o or --forced.", None),
    ],
)
def test_only_our_flags_are_reworded(message, expected):
    assert in_keywords(message) == (expected or message)


@pytest.mark.parametrize("name", ["out.pt", "with --force and -o x.pt", "run --ema .pt"])
def test_errors_and_notes_suit_the_caller_and_keep_paths(cli, tmp_path, name):
    save_file({"w": np.ones(2, "float32")}, tmp_path / "in.safetensors")
    mapping, output = write_mapping(tmp_path, "rules: [{from: w, to: w}]"), tmp_path / name
    output.write_text("mine")
    with pytest.raises(tf2torch.Tf2TorchError) as caught:
        tf2torch.migrate("in.safetensors", mapping, output)
    assert f"{output} already exists. Pass `force=True`" in str(caught.value)
    assert "with `output`" in str(caught.value)
    note = tf2torch.migrate("in.safetensors", mapping, output, dry_run=True).notes[0]
    assert note.startswith(f"{output} exists, so the real run needs `force=True`.")
    refused = cli("migrate", "in.safetensors", "--mapping", mapping, "-o", output)
    assert f"{output} already exists. Pass --force" in refused.err
