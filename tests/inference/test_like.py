"""A recovered mapping must reproduce its port, and must also be right for other values of the same model."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tf2torch
from tests.shipped.transformers_cases import CASES
from tests.support import ROOT, random_tensors, randomise, save_named
from tf2torch import engine
from tf2torch.inference.hints import parse_hints
from tf2torch.inference.like import propose_like
from tf2torch.inference.proposal import flat_document
from tf2torch.mapping import make_plan
from tf2torch.readers import open_source


def propose(source, port, hints=()):
    with open_source(source) as ours, open_source(port) as theirs:
        return propose_like(ours, theirs, parse_hints(dict(hints)))


def written(rules, source, ignore=()):
    with open_source(source) as checkpoint:
        plan = make_plan(flat_document(rules, ignore), checkpoint)
        return {key: engine.compute(target.value) for key, target in plan.targets.items()}


def assert_writes(rules, source, expected, ignore=()):
    actual = written(rules, source, ignore)
    assert sorted(actual) == sorted(expected)
    for key, value in expected.items():
        assert (f"torch.{actual[key].dtype}", actual[key].shape) == (str(value.dtype), value.shape), key
        assert np.array_equal(actual[key].astype("float64"), value.double().numpy()), key


def rule_for(proposal, target):
    return next(rule for rule in proposal.rules if rule["to"] == target)


class Pair:
    """A base model with its port, and the same model with other values. `port` converts by hand, in torch."""

    def __init__(self, folder, shapes, port, base=None):
        self.base, self.tuned = (random_tensors(np.random.default_rng(seed), shapes) for seed in (0, 1))
        for name, value in (base(self.base) if callable(base) else base or {}).items():
            self.base[name] = np.broadcast_to(np.asarray(value, "float32"), shapes[name]).copy()
        self.source, self.other = save_named(folder / "base/c", self.base), save_named(folder / "tuned/c", self.tuned)
        self.ported, self.expected = (
            port({name: torch.from_numpy(value) for name, value in tensors.items()})
            for tensors in (self.base, self.tuned)
        )
        self.port = folder / "port.pt"
        torch.save(self.ported, self.port)

    def propose(self, *hints):
        return propose(self.source, self.port, hints)

    def recovered(self, *hints, ignore=()):
        proposal = self.propose(*hints)
        assert proposal.questions == []
        assert_writes(proposal.rules, self.other, self.expected, ignore)
        return proposal

    def asked(self, *targets):
        """Some choice of candidates must give the right mapping, so the rules that were settled are right too."""
        proposal = self.propose()
        assert sorted(question.target for question in proposal.questions) == sorted(targets)
        for choice in np.ndindex(*(len(question.candidates) for question in proposal.questions)):
            chosen = [question.candidates[at] for question, at in zip(proposal.questions, choice, strict=True)]
            try:
                assert_writes(proposal.rules + chosen, self.other, self.expected)
            except (AssertionError, tf2torch.MappingError):
                continue
            return proposal
        pytest.fail(f"No candidates are right: {proposal}")


def layer(name, *shape):
    return {f"{name}/kernel": shape, f"{name}/bias": shape[-1:]}


def batch_norm(name, width):
    return {f"{name}/{part}": (width,) for part in ("gamma", "beta", "moving_mean", "moving_variance")}


def defaults(name):
    return {f"{name}/gamma": 1, f"{name}/beta": 0, f"{name}/moving_mean": 0, f"{name}/moving_variance": 1}


def linear(t, name, to):
    return {f"{to}.weight": t[f"{name}/kernel"].T, f"{to}.bias": t[f"{name}/bias"]}


def conv(t, name, to):
    return {f"{to}.weight": t[f"{name}/kernel"].permute(3, 2, 0, 1), f"{to}.bias": t[f"{name}/bias"]}


def norm(t, name, to):
    names = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
    counter = {f"{to}.num_batches_tracked": torch.tensor(0)}
    return {f"{to}.{new}": t[f"{name}/{old}"] for new, old in names.items()} | counter


def each(tensors, change):
    return {key: change(value) if value.ndim else value for key, value in tensors.items()}


@pytest.mark.parametrize(
    ("source", "port", "recipes"),
    [
        ("keras_h5/crepe_tiny", "crepe_tiny/tiny.pth", {"conv", "batch_norm", "dense"}),
        ("keras_h5/dtln", "dtln/model.pth", {"lstm", "dense", "conv", None}),
        ("savedmodel_tf2/dtln", "dtln/model.pth", {"lstm", "dense", "conv", None}),
    ],
)
def test_published_ports_are_reproduced(source, port, recipes, shared):
    source, port = shared / "corpus" / source, shared / "corpus/torch" / port
    proposal = propose(source, port)
    assert proposal.questions == proposal.ignore == []
    assert {rule.get("layer") for rule in proposal.rules} == recipes
    assert_writes(proposal.rules, source, torch.load(port, weights_only=True, map_location="cpu"))


def assert_round_trip(mapping, base, tuned, folder, ignore=(), **options):
    for name, source in (("base", base), ("tuned", tuned)):
        tf2torch.migrate(source, mapping, folder / f"{name}.safetensors", **options)
    proposal = propose(base, folder / "base.safetensors")
    assert proposal.questions == []
    assert_writes(proposal.rules, tuned, load_file(folder / "tuned.safetensors"), ignore)
    return proposal


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("name", ["bert-pretraining", "h5-BertForPreTraining", "gpt2", "t5-v1.1"])
def test_transformers_round_trip(name, dtype, tmp_path):
    case = CASES[name]

    class Tuned(type(case)):
        def tensors(self):
            return random_tensors(np.random.default_rng(1), self.shapes)

    tuned = Tuned(**vars(case)).save(tmp_path / "tuned")
    assert_round_trip(case.mapping, case.save(tmp_path / "base"), tuned, tmp_path, dtype=dtype)


@pytest.mark.parametrize("mapping", ["centernet", "centernet-coco80"])
def test_centernet_round_trip(mapping, shared, tmp_path, rng):
    with open_source(shared / "centernet/garden") as stored:
        shapes = {path: tensor.shape for path, tensor in stored.tensors.items() if tensor.role == "weight"}
    base, tuned = (save_named(tmp_path / name / "c", random_tensors(rng, shapes)) for name in ("a", "b"))
    proposal = assert_round_trip(mapping, base, tuned, tmp_path)
    assert {rule.get("layer") for rule in proposal.rules} == {"conv", "batch_norm"}


def test_mobilenet_round_trip(tmp_path, rng):
    import tf_keras

    tf_keras.backend.clear_session()
    model = tf_keras.applications.MobileNetV2(weights=None, input_shape=(32, 32, 3), alpha=0.35, classes=7)
    for name in ("base.h5", "tuned.h5"):
        randomise(model, rng).save_weights(str(tmp_path / name))
    proposal = assert_round_trip("mobilenet-v2", tmp_path / "base.h5", tmp_path / "tuned.h5", tmp_path)
    assert {rule.get("layer") for rule in proposal.rules} == {"conv", "depthwise_conv", "batch_norm", "dense"}


def test_keras_layers_get_their_recipes(keras, tmp_path, rng):
    layers, image = keras.layers, keras.Input((6, 6, 3))
    x = layers.SeparableConv2D(4, 3, depth_multiplier=2, name="sep")(image)
    x = layers.PReLU(shared_axes=[1, 2], name="act")(layers.Conv2DTranspose(5, 2, name="up")(x))
    x = layers.Reshape((25, 5))(layers.DepthwiseConv2D(1, name="dw")(x))
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True), name="both")(x)
    x = layers.GRU(6, return_sequences=True, name="second")(layers.GRU(6, return_sequences=True, name="first")(x))
    x = layers.MultiHeadAttention(2, 3, name="fused")(x, x)
    model = keras.Model(image, layers.MultiHeadAttention(2, 4, name="apart")(x, x))
    for name in ("base.keras", "tuned.keras"):
        randomise(model, rng).save(str(tmp_path / name))
    (tmp_path / "m.yaml").write_text("""version: 1
rules:
  - {from: sep, to: a, layer: separable_conv, rename: {depthwise: 0, pointwise: 1}}
  - {from: up, to: b, layer: conv_transpose}
  - {from: act, to: c, layer: prelu}
  - {from: dw, to: d, layer: depthwise_conv}
  - {from: both, to: e, layer: lstm}
  - {from: first, to: f, layer: gru}
  - {from: second, to: f, layer: gru, with: {index: 1}}
  - {from: fused, to: g, layer: attention}
  - {from: apart, to: h, layer: attention, with: {separate: true}, rename: {q_proj: self.query, out_proj: out}}
""")
    proposal = assert_round_trip(tmp_path / "m.yaml", tmp_path / "base.keras", tmp_path / "tuned.keras", tmp_path)
    recipes = ["separable_conv", "conv_transpose", "prelu", "depthwise_conv", "lstm", "gru", "gru", *["attention"] * 2]
    assert [rule["layer"] for rule in proposal.rules] == recipes
    assert not any("ops" in rule for rule in proposal.rules)


@pytest.mark.parametrize("forget_bias", [0, 1])
@pytest.mark.parametrize("base", [{}, {"rnn/lstm_cell/bias": 0}])
def test_tf1_lstm_cell(forget_bias, base, tmp_path):
    def port(t):
        i, j, f, o = t["rnn/lstm_cell/kernel"].chunk(4, 1)
        kernel = torch.cat([i, f, j, o], 1).T
        i, j, f, o = t["rnn/lstm_cell/bias"].chunk(4)
        bias = torch.cat([i, f + forget_bias, j, o])
        parts = {"weight_ih": kernel[:, :5], "weight_hh": kernel[:, 5:], "bias_ih": bias, "bias_hh": torch.zeros(12)}
        return {f"step.{name}": value for name, value in parts.items()}

    (rule,) = Pair(tmp_path, layer("rnn/lstm_cell", 8, 12), port, base).recovered().rules
    assert rule["layer"] == "lstm"


def test_tf1_gru_cell(tmp_path):
    def port(t):
        kernel, bias = (
            torch.cat([t[f"gru_cell/{p}/{n}"] for p in ("gates", "candidate")], -1) for n in ("kernel", "bias")
        )
        parts = {"weight_ih": kernel[:5].T, "weight_hh": kernel[5:].T, "bias_ih": bias, "bias_hh": torch.zeros(9)}
        return {f"gru.{name}_l0": value for name, value in parts.items()}

    shapes = layer("gru_cell/gates", 8, 6) | layer("gru_cell/candidate", 8, 3)
    pair = Pair(tmp_path, shapes, port, {"gru_cell/gates/bias": 1, "gru_cell/candidate/bias": 0})
    assert pair.recovered().rules == [{"from": "gru_cell", "to": "gru", "layer": "gru", "with": {"reset_after": False}}]


def hand_written(t):
    fused = [linear(t, name, "qkv") for name in "qkv"]
    by_head = {
        key: torch.stack([part[key].unflatten(0, (2, 3)) for part in fused], 1).flatten(0, 2) for key in fused[0]
    }
    return {
        **conv(t, "stem", "stem"),
        "stem.weight": t["stem/kernel"].permute(3, 2, 0, 1).flip(1),
        **each(conv(t, "offsets", "offsets"), lambda value: value.flip(0)),
        **each(conv(t, "shuffle", "shuffle"), lambda value: value.unflatten(0, (4, 3)).transpose(0, 1).flatten(0, 1)),
        **each(conv(t, "classes", "classes"), lambda value: value[[0, 1, 2, 4, 5, 7, 8]]),
        **each(norm(t, "pruned", "pruned"), lambda value: value[2:]),
        "fc.weight": t["fc/kernel"].reshape(2, 3, 4, 5).permute(3, 2, 0, 1).flatten(1),
        "fc.bias": t["fc/bias"],
        **{key: torch.cat([part[key] for part in fused]) for key in fused[0]},
        **{f"heads.{key}": value for key, value in by_head.items()},
        **each(linear(t, "joined", "left"), lambda value: value[:4]),
        **each(linear(t, "joined", "right"), lambda value: value[4:]),
        "words.weight": torch.cat([t["words/embeddings"], torch.zeros(3, 6)]),
        "decoder.weight": t["words/embeddings"],
        "mix.weight": t["mix/kernel"].T[:, :, None, None],
        "mix.bias": t["mix/bias"],
        "plain.weight": t["plain/kernel"].T,
        "plain.bias": torch.zeros(7),
        "table": t["table"].permute(2, 0, 1)[None],
        "experts": torch.stack([t["expert0/w"], t["expert1/w"]]),
        "position_ids": torch.arange(20)[None],
    }


HAND_WRITTEN = {
    **layer("stem", 3, 3, 3, 4),
    **layer("offsets", 1, 1, 3, 2),
    **layer("shuffle", 3, 3, 2, 12),
    **layer("classes", 1, 1, 9, 9),
    **batch_norm("pruned", 12),
    **layer("fc", 24, 5),
    **(layer("q", 6, 6) | layer("k", 6, 6) | layer("v", 6, 6)),
    **layer("joined", 5, 10),
    **layer("mix", 4, 4),
    "words/embeddings": (13, 6),
    "plain/kernel": (3, 7),
    "table": (4, 4, 4),
    "expert0/w": (3, 5),
    "expert1/w": (3, 5),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("zero_biases", [False, True])
def test_a_port_written_by_hand(dtype, zero_biases, tmp_path):
    def port(t):
        return {key: value.to(dtype) if value.is_floating_point() else value for key, value in hand_written(t).items()}

    zeros = {name: 0 for name in HAND_WRITTEN if name.endswith(("bias", "beta")) and zero_biases}
    proposal = Pair(tmp_path, HAND_WRITTEN, port, zeros).recovered()
    assert rule_for(proposal, "fc")["with"] == {"flatten": 4}
    assert rule_for(proposal, "qkv")["from"] == ["q", "k", "v"]
    assert [rule_for(proposal, name)["layer"] for name in ("stem", "offsets", "classes")] == ["conv"] * 3


@pytest.mark.parametrize("seed", range(12))
def test_any_permutation_flip_and_reshape(seed, tmp_path):
    rng = np.random.default_rng(seed)
    factors = rng.choice([2, 3, 4, 5], 5).tolist()
    order, flipped = rng.permutation(5).tolist(), rng.choice(3, seed % 3, replace=False).tolist()
    shape = (factors[0] * factors[1], factors[2], factors[3] * factors[4])

    def port(t):
        return {"x": t["v"].flip(flipped).reshape(factors).permute(order).reshape(-1, 1, factors[seed % 5])}

    Pair(tmp_path, {"v": shape}, port).recovered()


def folded(t):
    port = {}
    for name in "ab":
        port |= {f"{name}.0.weight": conv(t, f"{name}/conv", "c")["c.weight"]} | norm(t, f"{name}/bn", f"{name}.1")
        port[f"{name}.1.running_mean"] = t[f"{name}/bn/moving_mean"] - t[f"{name}/conv/bias"]
    return port


FOLDED = layer("a/conv", 3, 3, 2, 4) | batch_norm("a/bn", 4) | layer("b/conv", 3, 3, 4, 4) | batch_norm("b/bn", 4)


def test_folded_biases(tmp_path):
    assert rule_for(Pair(tmp_path, FOLDED, folded).recovered(), "b.1")["with"] == {"fold_bias": "b/conv"}


def test_a_hint_does_not_hide_a_folded_bias(tmp_path):
    Pair(tmp_path, FOLDED, folded).recovered(("a/bn", "a.1"))


def test_a_bias_of_zeros_does_not_show_that_it_was_folded(tmp_path):
    Pair(tmp_path, FOLDED, folded, {"a/conv/bias": 0}).asked("a.1")


def two_layers(t):
    return linear(t, "a", "y") | linear(t, "b", "x")


TWO = layer("a", 4, 4) | layer("b", 4, 4)


def test_equal_kernels_are_told_apart_by_their_biases(tmp_path):
    Pair(tmp_path, TWO, two_layers, lambda t: {"b/kernel": t["a/kernel"]}).recovered()


def test_equal_layers_are_asked_about_until_one_is_hinted(tmp_path):
    pair = Pair(tmp_path, TWO, two_layers, lambda t: {"b/kernel": t["a/kernel"], "a/bias": 0, "b/bias": 0})
    assert pair.asked("x", "y").rules == []
    pair.recovered(("a", "y"))
    pair.recovered(("b/kernel", "x.weight"))


def test_a_hint_confines_a_subtree(tmp_path):
    shapes = {f"{tower}/{name}": shape for tower in "pq" for name, shape in TWO.items()}

    def port(t):
        towers = {"right": "p", "left": "q"}
        return {k: v for to, at in towers.items() for n in "ab" for k, v in linear(t, f"{at}/{n}", f"{to}.{n}").items()}

    pair = Pair(tmp_path, shapes, port, lambda t: {f"q/{name}": t[f"p/{name}"] for name in TWO})
    pair.asked("left.a", "left.b", "right.a", "right.b")
    pair.recovered(("p", "right"))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_symmetric_matrix_is_asked_about(transposed, tmp_path):
    def port(t):
        return two_layers(t) | ({} if transposed else {"y.weight": t["a/kernel"]})

    Pair(tmp_path, TWO, port, lambda t: {"a/kernel": t["a/kernel"] + t["a/kernel"].T}).asked("y.weight")


def test_equal_input_channels_hide_a_flip(tmp_path):
    def port(t):
        return conv(t, "c", "c") | {"c.weight": t["c/kernel"].permute(3, 2, 0, 1).flip(1)}

    Pair(tmp_path, layer("c", 2, 2, 3, 4), port, lambda t: {"c/kernel": t["c/kernel"][:, :, :1]}).asked("c.weight")


@pytest.mark.parametrize("transposed", [False, True])
def test_a_square_kernel_does_not_show_whether_its_zero_bias_is_flipped(transposed, tmp_path):
    def port(t):
        weight, bias = conv(t, "c", "c").values()
        return {"c.weight": weight.flip(0), "c.bias": bias if transposed else bias.flip(0)}

    Pair(tmp_path, layer("c", 1, 1, 2, 2), port, {"c/bias": 0}).asked("c.bias")


def test_padding_may_be_an_untrained_weight(tmp_path):
    pair = Pair(tmp_path, {"old": (6, 4), "new": (2, 4)}, lambda t: {"e": torch.cat([t["old"], t["new"]])}, {"new": 0})
    proposal = pair.propose()
    assert proposal.rules == []
    assert "padding" in proposal.questions[0].reason


def test_equal_rows_hide_which_was_kept(tmp_path):
    pair = Pair(
        tmp_path, {"e": (6, 4)}, lambda t: {"e": t["e"][[0, 2, 5]]}, lambda t: {"e": t["e"][[0, 1, 2, 3, 4, 3]]}
    )
    pair.asked("e")


def test_untrained_norms_are_asked_about(tmp_path):
    def port(t):
        return two_layers(t) | norm(t, "m", "second") | norm(t, "n", "first")

    pair = Pair(tmp_path, TWO | batch_norm("m", 4) | batch_norm("n", 4), port, defaults("m") | defaults("n"))
    pair.asked("first", "second")
    pair.recovered(("m", "second"), ("n", "first"))


def test_one_trained_statistic_settles_its_norm(tmp_path):
    base = {name: value for name, value in (defaults("m") | defaults("n")).items() if "variance" not in name}
    shapes = batch_norm("m", 4) | batch_norm("n", 4)
    Pair(tmp_path, shapes, lambda t: norm(t, "m", "second") | norm(t, "n", "first"), base).recovered()


def test_zeros_that_may_be_a_weight_are_not_a_constant(tmp_path):
    def port(t):
        return {"fc.weight": t["fc/kernel"].T, "fc.bias": t["elsewhere/offset"]}

    pair = Pair(tmp_path, {"fc/kernel": (3, 5), "elsewhere/offset": (5,)}, port, {"elsewhere/offset": 0})
    pair.asked("fc.bias")
    pair.recovered(("elsewhere/offset", "fc.bias"))


def test_unknown_names_and_a_zero_bias_go_by_their_layer(tmp_path):
    shapes = {f"{name}/{part}": shape for name in "ab" for part, shape in (("M", (3, 5)), ("c", (5,)))}

    def port(t):
        return {"x.A": t["b/M"].T.flip(0), "x.d": t["b/c"].flip(0), "y.A": t["a/M"], "y.d": t["a/c"]}

    Pair(tmp_path, shapes, port, {"a/c": 0, "b/c": 0}).recovered()


def test_models_that_differ(tmp_path):
    def port(t):
        return linear(t, "a", "y") | {
            "x.weight": t["b/kernel"].T * 1.01,
            "x.bias": t["b/bias"] + 1,
            "t": torch.ones(()),
        }

    pair = Pair(tmp_path, TWO, port)
    proposal = pair.propose()
    assert proposal.rules == [{"from": "a", "to": "y", "layer": "dense"}]
    assert [question.target for question in proposal.questions] == ["x.weight", "x.bias", "t"]
    assert proposal.ignore == []
    assert "b/bias; b/kernel" in proposal.notes[-1]

    hinted = pair.propose(("b", "x"))
    assert rule_for(hinted, "x") == {"from": "b", "to": "x", "layer": "dense"}
    assert any("do not confirm" in note and "x.weight" in note for note in hinted.notes)


def test_one_changed_value_is_no_match(tmp_path):
    def port(t):
        swapped = t["b/kernel"].T.clone()
        swapped[1, 2], swapped[3, 1] = swapped[3, 1].item(), swapped[1, 2].item()
        return two_layers(t) | {"x.weight": swapped}

    (question,) = Pair(tmp_path, TWO, port).propose().questions
    assert question.target == "x.weight"
    assert "b/kernel" in question.reason


def test_round_numbers_alone_prove_nothing(tmp_path):
    pair = Pair(tmp_path, {"a": (1,), "b": (1,)}, lambda t: {"x": t["a"], "y": t["b"]}, {"a": 0.5, "b": 2})
    assert pair.asked("x", "y").rules == []


def test_a_port_of_other_weights_is_refused(tmp_path):
    pair = Pair(tmp_path, TWO, two_layers, {"a/bias": 0})
    other = save_named(tmp_path / "other/c", pair.tuned | {"a/bias": pair.base["a/bias"]})
    with pytest.raises(tf2torch.MappingError, match="port of other weights") as caught:
        propose(other, pair.port)
    assert caught.value.exit_status == 1


@pytest.mark.parametrize(("hint", "message"), [(("a/kernal", "x"), "source .*: a/kernel"), (("a", "z.weight"), "port")])
def test_a_hint_that_names_nothing(hint, message, tmp_path):
    with pytest.raises(tf2torch.Tf2TorchError, match=f"In the hint .*, the {message}"):
        Pair(tmp_path, TWO, two_layers).propose(hint)


def test_no_framework_is_imported(tmp_path):
    pair = Pair(tmp_path, TWO, two_layers)
    script = (
        "import sys, tf2torch; from tf2torch.inference.like import propose_like\n"
        "assert len(propose_like(*map(tf2torch.read, sys.argv[1:])).rules) == 2\n"
        "assert not {'torch', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, pair.source, pair.port], check=True, cwd=ROOT)
