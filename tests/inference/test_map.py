"""What `map` leaves open, hints, models that differ, and the commands."""

from pathlib import Path

import pytest
import tf_keras
import torch
from safetensors.torch import load_file
from tf_keras import layers
from torch import nn

import tf2torch
from tests.inference.pairs import Port, assert_same_outputs, mapped, saved

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, eps=1e-3, classes=2, scale=1):
        super().__init__()
        self.body, self.scale = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, eps, 0.01)), scale
        self.a, self.b = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, classes)) for _ in "ab")

    def forward(self, x):
        x = self.body(x).cumsum(1) if self.scale != 1 else self.body(x)
        return self.b(x), self.a(x)
"""
MODEL = ("--model", "net.py:Net")
HINT = ("--hint", "size=b.2")


def two_heads(named_outputs=False):
    given = tf_keras.Input((3,))
    x = layers.BatchNormalization(name="norm")(layers.Dense(4, name="body")(given))
    heads = {n: layers.Dense(2, name=n)(layers.Dense(4, "tanh", name=f"{n}_hidden")(x)) for n in ("size", "offset")}
    return tf_keras.Model(given, heads if named_outputs else list(heads.values()))


def head():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def body():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, 1e-3))


def chain(*widths):
    dense = [layers.Dense(width, "tanh", name=f"fc{n}") for n, width in enumerate(widths)]
    return tf_keras.Sequential([tf_keras.Input((3,)), *dense])


def torch_chain(*widths):
    sizes = zip((3, *widths), widths, strict=False)
    return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in sizes))


@pytest.fixture
def original(cli, tmp_path, rng):
    Path("net.py").write_text(NET)
    saved(model := two_heads(), tmp_path, rng)
    return model


def built():
    exec(NET, variables := {})
    return variables["Net"]()


def test_equal_heads_stay_undecided_until_a_candidate_is_uncommented(cli, original, rng):
    result = cli("map", "model.h5", *MODEL, "-o", "m.yaml")
    assert result.status == 1
    assert "INCOMPLETE, 4 targets undecided" in result.out
    refused = cli("migrate", "model.h5", "--mapping", "m.yaml")
    assert refused.status == 1
    assert "undecided" in refused.err
    assert not Path("m.safetensors").exists()

    text = Path("m.yaml").read_text()
    for pair in ("size_hidden, to: b.0", "size, to: b.2", "offset_hidden, to: a.0", "offset, to: a.2"):
        text = text.replace(f"# - {{from: {pair}", f"- {{from: {pair}")
    Path("m.yaml").write_text(text)
    assert_same_outputs(original, built(), "model.h5", "m.yaml", rng)


@pytest.mark.parametrize("hint", ["size=b.2", "offset_hidden=a.0", "size/kernel = b.2.weight"])
def test_one_hint_settles_both_heads(cli, original, rng, hint):
    result = cli("map", "model.h5", *MODEL, "-o", "m.yaml", "--hint", hint)
    assert (result.status, "complete, and verified" in result.out) == (0, True)
    assert_same_outputs(original, built(), "model.h5", "m.yaml", rng)


def test_a_hint_for_a_subtree(tmp_path, rng):
    given = tf_keras.Input((4,))
    heads = [tf_keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(2)], name=name) for name in ("left", "right")]
    original = tf_keras.Model(given, [each(given) for each in heads])
    port = Port(lambda m, x: (m.b(x), m.a(x)), a=head(), b=head())
    mapped(original, port, tmp_path, rng, hints={"left": "b"})


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        ("size", "not of the form FROM=TO"),
        ("sise=b", "the source has no weights at sise. Nearest: size"),
        ("size=c", "the torch model has no weights at c"),
    ],
)
def test_bad_hints(cli, original, hint, message):
    result = cli("map", "model.h5", *MODEL, "-o", "m.yaml", "--hint", hint)
    assert (result.status, message in result.err, Path("m.yaml").exists()) == (2, True, False)


def test_a_hint_that_cannot_hold_is_not_passed_over(cli, original):
    result = cli("map", "model.h5", *MODEL, "-o", "m.yaml", "--hint", "body=b.2")
    assert result.status == 1
    assert "\n  - {from: body," not in Path("m.yaml").read_text()


def test_output_names_tell_heads_apart(tmp_path, rng):
    port = Port(lambda m, x: {"offset": m.a(y := m.body(x)), "size": m.b(y)}, body=body(), a=head(), b=head())
    mapped(two_heads(named_outputs=True), port, tmp_path, rng, name="saved")


def test_layer_names_tell_heads_apart(tmp_path, rng):
    def run(m, x):
        offset = m.offset(m.offset_hidden(x := m.body(x)).tanh())
        return m.size(m.size_hidden(x).tanh()), offset

    heads = {f"{name}{end}": nn.Linear(4, 4 if end else 2) for name in ("offset", "size") for end in ("", "_hidden")}
    assert "names alone" in str(mapped(two_heads(), Port(run, body=body(), **heads), tmp_path, rng))


def test_another_head_size(tmp_path, rng):
    result = tf2torch.infer_mapping(saved(chain(5, 5, 10), tmp_path, rng), torch_chain(5, 5, 7))
    assert (result.complete, result.undecided) == (False, ("2.0",))
    assert (
        "fc2 does not fit 2.0: its weight would have the shape (10, 5), where the torch model has (7, 5)"
        in result.notes[-1]
    )
    assert [(rule["from"], rule["to"]) for rule in result._proposal.rules] == [("fc0", "0.0"), ("fc1", "1.0")]


@pytest.mark.parametrize(
    ("theirs", "ours", "account"),
    [
        ((5, 5, 6, 2), (5, 6, 2), "Only the source has fc1 (5, 5), after fc0."),
        ((5, 6, 2), (5, 5, 6, 2), "Only the torch model has 1.0 (5, 5), after 0.0."),
    ],
)
def test_a_missing_layer(tmp_path, rng, theirs, ours, account):
    result = tf2torch.infer_mapping(saved(chain(*theirs), tmp_path, rng), torch_chain(*ours))
    assert not result
    assert account in result.notes
    assert len(result._proposal.rules) == 3


def test_one_of_several_equal_layers_missing(tmp_path, rng):
    source, port = saved(chain(5, 5, 5, 5, 2), tmp_path, rng), torch_chain(5, 5, 5, 2)
    result = tf2torch.infer_mapping(source, port)
    assert result.undecided == ("1.0", "2.0")
    hint = next(note for note in result.notes if "hints=" in note).split("'")[-2]
    result = tf2torch.infer_mapping(source, port, hints=[hint])
    assert [rule["from"] for rule in result._proposal.rules] == ["fc0", "fc1", "fc2", "fc4"]
    assert not result.complete
    assert "Only the source has fc3 (5, 5), after fc2." in result.notes


def test_the_model_is_left_as_it_was(tmp_path, rng):
    port = torch_chain(5, 5, 2)
    before = {key: value.clone() for key, value in port.state_dict().items()}
    assert tf2torch.infer_mapping(saved(chain(5, 5, 2), tmp_path, rng), port)
    assert port.training
    assert all(torch.equal(value, before[key]) for key, value in port.state_dict().items())


def test_weights_only_is_marked_unverified(tmp_path, rng):
    original, port = chain(5, 5, 5, 2), torch_chain(5, 5, 5, 2)
    saved(original, tmp_path, rng)
    original.save_weights(source := tmp_path / "weights.h5")
    result = tf2torch.infer_mapping(source, port, tmp_path / "m.yaml")
    assert (bool(result), result.report) == (True, None)
    assert "UNVERIFIED" in result.text
    assert "2 pairs by the numbers in their names alone" in str(result)
    assert_same_outputs(original, port, source, tmp_path / "m.yaml", rng)


def test_weights_only_does_not_guess_a_flatten_or_an_order(tmp_path, rng):
    steps = [layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(6), layers.Dense(6), layers.Dense(6)]
    source = saved(tf_keras.Sequential([tf_keras.Input((5, 5, 2)), *steps]), tmp_path, rng)
    port = Port(None, conv=nn.Conv2d(2, 4, 3), fc=nn.Linear(36, 6), late=nn.Linear(6, 6), early=nn.Linear(6, 6))
    result = tf2torch.infer_mapping(source, port, weights_only=True)
    assert sorted(result.undecided) == ["early", "fc", "late"]
    assert "with: {flatten: 4}" in result.text


def test_migrate_without_a_mapping(cli, original, rng):
    result = cli("migrate", "model.h5", *MODEL, *HINT)
    assert (result.status, "PASSED" in result.out) == (0, True)
    assert_same_outputs(original, port := built(), "model.h5", "net.yaml", rng)
    assert all(torch.equal(port.state_dict()[key], value) for key, value in load_file("net.safetensors").items())
    Path("net.safetensors").unlink()
    assert "Pass --mapping net.yaml to use it" in cli("migrate", "model.h5", *MODEL, *HINT).err


@pytest.mark.parametrize(
    ("options", "message", "is_written"),
    [
        ((), "undecided", False),
        ((*HINT, "--model-args", '{"eps": 0.1}'), "Set eps=1e-3", True),
        ((*HINT, "--model-args", '{"scale": 2}'), "No weights were written", False),
    ],
)
def test_migrate_writes_no_weights_in_doubt(cli, original, options, message, is_written):
    result = cli("migrate", "model.h5", *MODEL, "-o", "out/net.pt", *options)
    assert (result.status, message in result.out, Path("out/net.pt").exists()) == (1, True, is_written)
    assert Path("out/net.yaml").exists()


def test_a_stock_container_is_named_after_its_file(cli, tmp_path, rng):
    saved(chain(4), tmp_path, rng)
    Path("small.py").write_text("from torch import nn\nmodel = nn.Sequential(nn.Linear(3, 4), nn.Tanh())")
    assert cli("migrate", "model.h5", "--model", "small.py:model").status == 0
    assert set(load_file("small.safetensors")) == {"0.weight", "0.bias"}


def test_a_dry_run_writes_nothing(cli, original):
    assert cli("migrate", "model.h5", *MODEL, *HINT, "--dry-run").status == 0
    assert not list(Path().glob("net.[sy]*"))


def test_like(cli, original):
    assert cli("migrate", "model.h5", *MODEL, *HINT).status == 0
    assert cli("map", "model.h5", "--like", "net.safetensors", "-o", "like.yaml").status == 0
    assert cli("migrate", "model.h5", "--mapping", "like.yaml").status == 0
    assert cli("diff", "like.safetensors", "net.safetensors").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("map", "model.h5", "-o", "m.yaml"), "--model file.py:name, or --like"),
        (("map", "model.h5", *MODEL, "-o", "net.py"), "never overwritten"),
        (("map", "model.h5", *MODEL, "-o", "m.yaml", "--weights-only", "--seed", "1"), "runs no model"),
        (("migrate", "model.h5"), "Pass --mapping"),
        (("migrate", "model.h5", "--mapping", "bert", *HINT), "serve to infer a mapping"),
    ],
)
def test_misuse(cli, original, arguments, message):
    result = cli(*arguments)
    assert (result.status, message in result.err) == (2, True)


def test_keep(cli, tmp_path, rng):
    saved(chain(2), tmp_path, rng)
    Path("net.py").write_text(
        "import torch\ndef net():\n    model = torch.nn.Linear(3, 2)\n"
        "    model.register_buffer('mask', torch.ones(5, 5).tril().bool())\n    return model\n"
    )
    rules = "version: 1\nrules: [{from: fc0, to: ., layer: dense}]\n"
    Path("m.yaml").write_text(rules + "keep: 'ma*'")
    assert "Pass --model" in cli("migrate", "model.h5", "--mapping", "m.yaml").err
    assert cli("migrate", "model.h5", "--mapping", "m.yaml", "--model", "net.py:net").status == 0
    assert torch.equal(load_file("m.safetensors")["mask"], torch.ones(5, 5).tril().bool())
    Path("m.yaml").write_text("version: 1\nignore: '**'\nkeep: '*'")
    assert (
        "which is a parameter"
        in cli("migrate", "model.h5", "--mapping", "m.yaml", "--model", "net.py:net", "--force").err
    )
