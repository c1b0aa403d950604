"""A few of the trials that tools/mutate_ports.py runs in full, and checks of the measurement itself."""

import ast
import random

import numpy as np
import pytest

from tests.random_models import keras_model, random_design
from tests.random_models.mutations import mutants
from tests.random_models.trials import Bench
from tests.random_models.twins import STYLES, write_twin

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model")


@pytest.mark.parametrize("seed", [1, 2, 23])
def test_right_twins_pass_and_mutants_that_differ_do_not(seed, tmp_path):
    trials = list(Bench(seed, tmp_path).trials(1))
    assert len(trials) == 2 * len(STYLES)
    misses = [trial for trial in trials if trial.outcome not in ("right", "located", "misplaced")]
    assert not misses, "\n".join(map(str, misses))


@pytest.mark.parametrize("seed", [200055, 400059, 500096])  # two inputs; both ends; a free axis
def test_right_twins_with_as_many_steps_as_channels(seed, tmp_path):
    (twin,) = Bench(seed, tmp_path).trials(0, ["flat"])
    assert twin.outcome == "right", str(twin)


# A loose mask; a fault after a hand-written GRU; a missing threshold before a maximum; padding behind a stride of 3;
# padding that mixes up height and width.
@pytest.mark.parametrize("name", ["1002/blocks/11", "1023/flat/2", "200103/list/5", "300005/flat/2", "400001/blocks/0"])
def test_mutants_that_are_hard_to_locate(name, tmp_path):
    seed, style, draw = name.split("/")
    twin, mutant = Bench(int(seed), tmp_path).trials(1, [style], int(draw))
    assert (twin.outcome, mutant.outcome) == ("right", "located"), str(mutant)


def test_a_seed_gives_the_same_model_every_time():
    first, second = keras_model(5), keras_model(5)
    assert [weight.shape for weight in first.weights] == [weight.shape for weight in second.weights]
    assert all(map(np.array_equal, first.get_weights(), second.get_weights()))


def test_a_mutant_changes_one_line_of_the_layer_that_it_names():
    twin = write_twin(random_design(1), "flat")
    count = 0
    for mutant in mutants(twin, random.Random(0)):
        ast.parse(mutant.source)
        pairs = zip(twin.lines, mutant.source.splitlines(), strict=True)
        assert [line for line, text in pairs if line.text != text] == [mutant.line]
        count += 1
    assert count > 100
