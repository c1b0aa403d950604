import random
import re

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import tf2torch
from tests.support import assert_same_tensors, random_tensors, save_named
from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.dtypes import DTYPES
from tf2torch.inference import writing
from tf2torch.inference.proposal import Proposal, Question, flat_document
from tf2torch.inference.writing import write_mapping
from tf2torch.mapping import load_mapping, make_plan
from tf2torch.mapping.loading import parse_mapping

TENSORS = {
    "dense": {"kernel": (2, 3), "bias": (3,)},
    "conv": {"kernel": (1, 1, 2, 3)},
    "depthwise_conv": {"depthwise_kernel": (3, 3, 3, 1)},
    "layer_norm": {"gamma": (3,), "beta": (3,)},
    "batch_norm": dict.fromkeys(["gamma", "beta", "moving_mean", "moving_variance"], (3,)),
    "embedding": {"embeddings": (5, 3)},
}


def rule(source, target, layer="dense", **more):
    return {"from": source, "to": target, "layer": layer, **more}


def shapes_of(rules):
    return {f"{r['from']}/{name}": shape for r in rules for name, shape in TENSORS[r["layer"]].items()}


def listing(shapes):
    """Folding reads no values, so names and shapes are enough."""
    return Checkpoint("listing", "", [Tensor(path, shape, DTYPES["float32"], None) for path, shape in shapes.items()])


def values(document, checkpoint):
    return {key: target.value for key, target in make_plan(document, checkpoint).targets.items()}


def written(rules, checkpoint=None, ignore=()):
    checkpoint = checkpoint or listing(shapes_of(rules))
    text = write_mapping(Proposal(rules, ignore=list(ignore)), checkpoint)
    assert values(parse_mapping(text, "m"), checkpoint) == values(flat_document(rules, ignore), checkpoint)
    return text


def rules_in(text):
    content = yaml.safe_load(text)
    return [r for rules in [content["rules"], *content.get("blocks", {}).values()] for r in rules]


def flattened(mapping, checkpoint):
    """A shipped mapping as one literal rule for each layer."""
    rules = {}
    for target in make_plan(load_mapping(mapping), checkpoint).targets.values():
        module = target.key.rpartition(".")[0]
        more = {"ops": [{"flip": 0}]} if any("flip" in step for step in target.steps) else {}
        if options := re.search(r"equation: (.*)\}", target.steps[0]):
            more["with"] = {"equation": options[1]}
        rules[module] = rule(target.source, module, target.layer, **more)
    return list(rules.values())


def renamed(rules):
    rng, names = random.Random(0), {}

    def word(name):
        return name if name.isdigit() else names.setdefault(name, "".join(rng.choices("bdgklmnprstaeiou", k=7)))

    return [{**r, "to": ".".join(map(word, r["to"].split(".")))} for r in rules]


def bert(names):
    parts = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
    parts += ["attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"]
    keys = [f"embeddings.{name}_embeddings" for name in ("word", "position", "token_type")] + ["embeddings.LayerNorm"]
    keys += [f"encoder.layer.{i}.{part}" for i in range(12) for part in parts] + ["pooler.dense"]
    layers = ["layer_norm" if "Norm" in key else "embedding" if "_emb" in key else "dense" for key in keys]
    if names == "tf1":
        paths = ["bert/" + key.replace("layer.", "layer_").replace(".", "/") for key in keys]
    elif names == "hub":
        inner = [f"self_attention/{name}" for name in ("query", "key", "value", "attention_output")]
        inner += ["self_attention_layer_norm", "intermediate", "output", "output_layer_norm"]
        paths = ["word_embeddings", "position_embedding", "type_embeddings", "embeddings/layer_norm"]
        paths += [f"transformer/layer_{i}/{name}" for i in range(12) for name in inner] + ["pooler_transform"]
    else:
        paths = [f"{layer}_{layers[:at].count(layer)}".removesuffix("_0") for at, layer in enumerate(layers)]
    return list(map(rule, paths, keys, layers))


@pytest.mark.parametrize("rename", [list, renamed])
@pytest.mark.parametrize("names", ["tf1", "hub", "automatic"])
def test_bert_is_short(names, rename):
    lines = written(rename(bert(names))).splitlines()
    assert len(lines) < 50
    assert max(map(len, lines)) <= 120


@pytest.mark.parametrize("rename", [list, renamed])
@pytest.mark.parametrize("layout", ["garden", "odapi"])
def test_centernet_is_short_and_recursive(shared, layout, rename):
    with tf2torch.read(shared / "centernet" / layout) as checkpoint:
        rules = rename(flattened("centernet.yaml", checkpoint))
        text = written(rules, checkpoint)
    assert len(rules) == 332
    assert len(text.splitlines()) < 60
    assert max(map(len, text.splitlines())) <= 120
    assert any(r.get("block") == name for name, block in yaml.safe_load(text)["blocks"].items() for r in block)


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(f"dense_{i}".removesuffix("_0"), f"net.{2 * i}") for i in range(4)], [("dense{i:suffix}", "net.{2*i}")]),
        ([(f"block_{i}_expand", f"b.{i - 1}.up") for i in range(1, 5)], [("block_{i:int}_expand", "b.{i-1}.up")]),
        ([(f"fc{i}", f"b.{i // 2}.fc{i % 2 + 1}") for i in range(8)], [("fc{i:int}", "b.{i//2}.fc{i%2+1}")]),
        ([(f"up_{i}", f"ups.{3 - i}") for i in range(4)], [("up_{i:int}", "ups.{3-i}")]),
        ([(f"block_{i:03}", f"b.{i}") for i in range(4)], [("block_{i:int}", "b.{i}")]),
        ([(f"a/{w}", f"b.{w}_proj") for w in "qkv"], [("a/{part:q|k|v}", "b.{part}_proj")]),
        (
            [("fc0", "stem"), *((f"fc{i}", f"b.{i}") for i in (1, 2, 3))],
            [("fc0", "stem"), ("fc{i:1|2|3}", "b.{i}")],
        ),
    ],
)
def test_patterns_are_found(pairs, expected):
    assert [(r["from"], r["to"]) for r in rules_in(written([rule(*pair) for pair in pairs]))] == expected


def test_layers_without_a_pattern_keep_a_line_each_in_order():
    rules = [rule(f"conv2d_{i}", f"net.{n}", "conv") for i, n in [(7, 0), (2, 3), (9, 4), (1, 9), (4, 11)]]
    assert rules_in(written(rules)) == rules


def test_a_numbering_that_several_rules_share_becomes_a_table():
    parts = {"dwconv": "depthwise_conv", "bn": "batch_norm", "project_bn": "batch_norm", "project": "conv"}
    blocks = list(enumerate(["1a", "2a", "2b", "3a", "3b"]))
    text = written([rule(f"block{b}_{part}", f"blocks.{n}.{part}", parts[part]) for n, b in blocks for part in parts])
    assert yaml.safe_load(text)["tables"] == {"blocks": {name: number for number, name in blocks}}
    assert len(rules_in(text)) == 4


def test_joins_constants_and_folded_biases_go_into_blocks():
    rules, shapes = [], {}
    for i in range(5):
        shapes |= shapes_of([*(rule(f"l{i}/{name}", "") for name in "qkc"), rule(f"l{i}/bn", "", "batch_norm")])
        shapes[f"l{i}/act/alpha"] = (3,)
        rules += [
            rule([f"l{i}/q", f"l{i}/k"], f"h.{i}.qk", ops=[{"concat": 0}]),
            rule(f"l{i}/c", f"h.{i}.c", omit="bias"),
            rule(f"l{i}/bn", f"h.{i}.bn", "batch_norm", **{"with": {"fold_bias": f"l{i}/c"}}),
            {"from": f"l{i}/act/alpha", "to": f"h.{i}.act.weight"},
            {"to": f"h.{i}.act.scale", "constant": 1e-7},
        ]
    assert len(rules_in(written(rules, listing(shapes)))) == 6


def test_an_optional_rule_never_picks_up_a_weight_that_the_flat_rules_leave():
    rules = [rule(f"b{i}/{name}", f"b.{i}.{name}x") for i in range(4) for name in ("a", "b", "c", "skip")]
    kept = [r for r in rules if r["from"] != "b2/skip"]
    assert "optional: true" in written(kept)
    assert "optional" not in written(kept, listing(shapes_of(rules)), ["b2/skip/kernel", "b2/skip/bias"])


def test_a_long_choice_is_spread_over_lines():
    text = written([rule(f"dense_{i}", "head" if i == 7 else f"net.{i}") for i in range(100)])
    assert len(rules_in(text)) < 8
    assert max(map(len, text.splitlines())) <= 120


def test_a_recursive_block_never_picks_up_a_layer_that_is_ignored_on_one_level():
    rules = [rule("net/" + "inner/" * n + name, "m." + "low." * n + name * 2) for n in range(5) for name in "ab"]
    assert "block:" in written(rules)
    left = rules.pop(5)["from"]
    assert "block:" not in written(rules, listing(shapes_of([*rules, rule(left, "")])), shapes_of([rule(left, "")]))


def test_a_wrong_formula_never_reaches_the_file(monkeypatch):
    monkeypatch.setattr(writing.captures, "formula", lambda given, wanted: "i+1")
    rules = [rule(f"fc{i}", f"net.{i}") for i in range(4)]
    assert rules_in(written(rules)) == rules


NAMES = ["a", "b", "a_1", "a_2", "a_01", "c1", "c2", "c3", "0", "1", "2a", "*", "**", "{i}", "}", "on", "é #:", '"\\\n']


@settings(max_examples=150)
@given(st.data())
def test_any_rules_keep_their_meaning(data):
    names = st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True)
    routes = [(a, b, c) for a in data.draw(names) for b in data.draw(names) for c in ("x", "y1", "y2")]
    rules = [rule("/".join(route), ".".join(route[:: data.draw(st.sampled_from([1, 1, 1, -1]))])) for route in routes]
    left = data.draw(st.sets(st.sampled_from(range(1, len(rules))), max_size=3))
    kept = [r for at, r in enumerate(rules) if at not in left]
    written(kept, listing(shapes_of(rules)), shapes_of([rules[at] for at in sorted(left)]))


def test_flat_names_are_literal():
    rules = [rule("a*", "{x}"), rule("ab", "y"), rule("{a}/**", "z}")]
    plan = make_plan(flat_document(rules), listing(shapes_of(rules)))
    origins = {key: target.origin for key, target in plan.targets.items() if key.endswith("bias")}
    assert origins == {"{x}.bias": "a*/bias", "y.bias": "ab/bias", "z}.bias": "{a}/**/bias"}


def test_ignored_paths_become_globs_only_where_exact():
    rules = [rule("fc", "fc"), rule("cls/kept", "head")]
    unused = shapes_of([rule(path, "") for path in ("aux/a", "aux/b", "cls/old", "p_1", "p_2", "p_3")])
    text = written(rules, listing(shapes_of(rules) | unused), unused)
    assert yaml.safe_load(text)["ignore"] == ["aux/**", "cls/old/**", "p_*/**"]


def test_notes_become_a_wrapped_comment():
    notes = ["word " * 60, "two\nlines: \x07\u2028rules: 1"]
    text = write_mapping(Proposal(notes=notes), listing({}))
    assert max(map(len, text.splitlines())) <= 120
    assert text.count("word") == 60
    assert yaml.safe_load(text) == {"version": 1, "rules": None}


def test_a_rule_that_fails_stays_a_line_of_its_own():
    rules = [rule(f"fc{i}", f"net.{i}") for i in range(4)]
    assert rules_in(write_mapping(Proposal(rules), listing(shapes_of(rules[:3])))) == rules


def uncommented(text, *starts):
    for start in starts:
        assert f"# - {start}" in text
        text = text.replace(f"# - {start}", f"- {start}")
    return text


@pytest.mark.parametrize("decided", [[], [rule("fc", "fc")]])
def test_questions_block_the_migration_until_they_are_settled(decided, cli, tmp_path, rng):
    tensors = random_tensors(rng, shapes_of([*decided, *(rule(name, "") for name in ("left", "right", "old"))]))
    source, mapping = save_named(tmp_path / "m", tensors), tmp_path / "m.yaml"
    questions = [Question(to, "Both fit", [rule("left", to), rule("right", to)]) for to in ("wh", "reg")]
    with tf2torch.read(source) as checkpoint:
        text = write_mapping(Proposal(decided, questions), checkpoint)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 3) for name in ["wh", "reg", *(r["to"] for r in decided)]})

    def migrate(text):
        mapping.write_text(text)
        return cli("migrate", source, "--mapping", mapping, "-o", "out.safetensors")

    status, _, error = migrate(text)
    assert status == 1
    assert "2 targets are undecided" in error
    assert "--hint FROM=TO" in error
    assert "left/" not in error
    with pytest.raises(tf2torch.MappingError, match="undecided") as raised:
        tf2torch.load_into(model, source, mapping)
    assert "missing" not in str(raised.value)

    text = uncommented(text, "{from: right, to: wh")
    assert "1 target is undecided" in migrate(text).err
    text = uncommented(text, "{from: left, to: reg")
    status, _, error = migrate(text)
    assert status == 1
    assert "old/kernel" in error
    assert migrate(uncommented(text, '"old/**"')).status == 0
    tf2torch.load_into(model, source, mapping)
    assert_same_tensors({"wh": model.wh.weight.detach().numpy()}, {"wh": tensors["right/kernel"].T})


def test_a_long_candidate_cannot_be_uncommented_by_half():
    candidate = rule("a" * 60, "b" * 40, ops=[{"flip": 0}])
    questions = [Question("b" * 40, "", [candidate]), Question("extra", "The source has nothing like it.")]
    text = write_mapping(Proposal(questions=questions), listing(shapes_of([candidate])))
    half = uncommented(text, "{from")
    assert parse_mapping(half, "m").problems
    assert rules_in(half.replace("#    ", "   ")) == [candidate]
    assert parse_mapping(text, "m").undecided == ["b" * 40, "extra"]
