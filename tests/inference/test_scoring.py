"""A quick part of tools/score_map.py, and checks of the scorer itself."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml

from tests.inference.architectures import ARCHITECTURES, prepare
from tests.inference.disguise import disguise
from tests.inference.scoring import exchanged, score
from tf2torch.inference.proposal import Proposal, Question

QUICK = ["inception", "birnn", "cross_attention", "gpt_join_qkv", "biased_convs"]
TWINS = {"stem": "stem", "a1": "left.0", "a2": "left.2", "b1": "right.0", "b2": "right.2", "head": "head"}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return partial(prepare, cache=tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("name", [*QUICK, "twins"])
def test_graph_pairs_everything_rightly(case, name):
    result = score(case(name), "graph")
    assert result.passes, result.details()


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize("mode", ["weights", "weights-named"])
def test_weights_alone_pair_nothing_wrongly(case, name, mode):
    result = score(case(name), mode)
    assert result.is_acceptable(mode), result.details()


def planted(twins, pairs, text_pairs=None, complete=True, **changes):
    """The score of a result that holds these pairs."""
    names = disguise(twins.model(), 0)

    def rules(pairs):
        return [{"from": a, "to": names.get(b, b), "layer": "dense", **changes.get(a, {})} for a, b in pairs.items()]

    questions = [Question(names[module], "unsure") for module in TWINS.values() if module not in pairs.values()]
    text = yaml.safe_dump({"version": 1, "rules": rules(text_pairs or pairs)})
    result = SimpleNamespace(_proposal=Proposal(rules(pairs), questions), text=text, complete=complete)
    return score(twins, infer=lambda *arguments, **options: result)


@pytest.mark.parametrize("sides", [("left", "right"), ("left", "left")])
def test_symmetric_branches_are_right_either_way(case, sides):
    result = planted(case("twins"), {source: exchanged(module, *sides) for source, module in TWINS.items()})
    assert (len(result.right), result.passes) == (12, True)


def test_half_an_exchange_is_wrong(case):
    result = planted(case("twins"), TWINS | {"a1": "right.0", "b1": "left.0"})
    assert sorted(result.wrong) == ["left.0.bias", "left.0.weight", "right.0.bias", "right.0.weight"]
    assert result.wrong["left.0.weight"].startswith("from b1/")
    assert result.faults == []
    assert not any(map(result.is_acceptable, ["graph", "weights", "weights-named"]))


def test_a_wrong_conversion_of_the_right_layer_is_wrong(case):
    result = planted(case("twins"), TWINS, a1={"ops": {"weight": [{"rearrange": "o i -> i o"}]}})
    assert list(result.wrong) == ["left.0.weight"]
    assert "converted wrongly" in result.wrong["left.0.weight"]


def test_a_key_that_the_model_lacks_is_wrong(case):
    result = planted(case("twins"), TWINS | {"head": "elsewhere"}, complete=False)
    assert sorted(result.wrong) == ["elsewhere.bias", "elsewhere.weight"]


def test_only_symmetric_tensors_may_stay_open(case):
    result = planted(case("twins"), {"stem": "stem", "head": "head"}, complete=False)
    assert (len(result.open), len(result.excused), result.passes) == (8, 8, True)
    result = planted(case("twins"), {"stem": "stem"}, complete=False)
    assert (result.open["head.bias"], result.wrong, result.passes) == ("unsure", {}, False)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"text_pairs": TWINS | {"a1": "left.2", "a2": "left.0"}}, "The text and the rules differ"),
        ({"text_pairs": {"stem": "stem"}}, "its text is refused"),
        ({"complete": False}, "its text migrates"),
    ],
)
def test_the_text_must_agree_with_the_rules(case, options, fault):
    result = planted(case("twins"), TWINS, **options)
    assert fault in result.details()
    assert not result.passes


def test_order_is_right_only_where_both_sides_keep_it(case):
    assert score(case("biased_convs"), "order-named").passes
    assert score(case("inception"), "order-named").wrong


def test_exchanging_symmetric_branches_changes_no_output():
    twins, x = ARCHITECTURES["twins"], torch.linspace(-1, 1, 10).view(2, 5)
    model, other = twins.port(), twins.port()
    other.load_state_dict({exchanged(key, *twins.symmetric): value for key, value in model.state_dict().items()})
    assert torch.equal(model(x), other(x))


@pytest.mark.parametrize(
    ("name", "shape"), [("bert_12", None), ("birnn", None), ("transformer", (2, 6, 5)), ("inception", (2, 3, 8, 8))]
)
def test_a_disguise_hides_names_and_order_but_computes_the_same(name, shape):
    torch.manual_seed(1)
    plain, x = ARCHITECTURES[name].port().eval(), torch.randn(shape) if shape else torch.randint(30, (2, 6))
    names = disguise(hidden := copy.deepcopy(plain), 0)
    hidden, state = copy.deepcopy(hidden), plain.state_dict()

    def words(model):
        return {part for name, _ in model.named_modules() for part in name.split(".") if not part.isdigit()}

    assert words(hidden) & words(plain) <= {"", "out_proj"}  # which belongs to nn.MultiheadAttention
    assert list(hidden.state_dict()) != [names[key] for key in state]
    assert not any(torch.equal(hidden.state_dict()[names[k]], v) for k, v in state.items() if v.ndim > 1)
    hidden.load_state_dict({names[key]: value for key, value in state.items()})
    assert torch.equal(hidden(x)[0], plain(x)[0])


def test_a_disguise_is_consistent_and_seeded():
    first, again, other = (disguise(ARCHITECTURES["inception"].port(), seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first["mixed.1.left.0.bn.weight"] == first["mixed.0.left.0.bn.weight"].replace(".0.", ".1.", 1)
    assert first["mixed.0.left.1.bn.running_var"].endswith(".running_var")
