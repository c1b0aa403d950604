import pytest
import torch

from tf2torch.verification.tolerance import OutputCheck

EPSILON = torch.finfo(torch.float32).eps


@pytest.fixture
def boxes_and_scores():
    return torch.rand(8, 5, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e4, 1e4, 1e4, 1e4, 1e-2])


def test_small_wrong_values_are_seen_beside_large_ones(boxes_and_scores):
    rounded = boxes_and_scores * (1 + 4 * EPSILON)
    assert OutputCheck(rounded, boxes_and_scores, EPSILON).agrees
    rounded[:, 4] *= 1.01
    check = OutputCheck(rounded, boxes_and_scores, EPSILON)
    check.add_noise(rounded * (1 + 4 * EPSILON))
    assert check.error < 10 * EPSILON
    assert (check.agrees, check.wrong_slice) == (False, (1, 4))


@pytest.mark.parametrize(("error", "agrees"), [(1e-4, True), (1e-2, False)])
def test_a_noisy_model_widens_its_tolerance_only_up_to_a_limit(boxes_and_scores, error, agrees):
    check = OutputCheck(boxes_and_scores * (1 + error), boxes_and_scores, EPSILON)
    assert not check.agrees
    check.add_noise(boxes_and_scores * 2)
    assert check.agrees == agrees


def test_large_integers_must_be_equal():
    ids = torch.arange(10) + 10**8
    assert OutputCheck(ids.clone(), ids, EPSILON).agrees
    assert not OutputCheck(ids + 1, ids, EPSILON).agrees


@pytest.mark.parametrize(("error", "agrees"), [(0.015, True), (0.05, False)])
def test_a_quantised_source_has_its_own_floor(boxes_and_scores, error, agrees):
    assert OutputCheck(boxes_and_scores * (1 + error), boxes_and_scores, EPSILON, 0.01).agrees == agrees
