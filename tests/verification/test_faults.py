"""The faults of tools/plant_faults.py, on one seed."""

import functools

import pytest

from tests.verification.faults import FAULTS, MODELS, Bench, blamed


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return functools.cache(lambda model: Bench(model, tmp_path_factory.mktemp(model)))


@pytest.mark.parametrize("model", MODELS)
def test_right_port_passes_with_every_layer_checked(bench, model):
    report = bench(model).verify()
    assert report, str(report)
    assert {finding.status for finding in (*report.layers, *report.outputs)} == {"ok"}


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_fault_is_located_and_named(bench, fault):
    report = bench(fault.model).verify(fault.name, fault.rules, fault.mode)
    assert not report
    assert blamed(report)[0] == (fault.layer, fault.cause), str(report)
    if not fault.mode:
        assert {cause for _, cause in blamed(report)} == {fault.cause}
        assert len(blamed(report)) <= 1 + (fault.cause == "swapped_weights")


def test_independent_faults_come_in_one_run(bench):
    report = bench("cnn").verify("conv_padding+epsilon+lrn+pixel_shuffle")
    assert blamed(report) == [("conv1", "padding"), ("bn2", "epsilon"), ("mix", "lrn"), ("conv4", "depth_to_space")]


def test_two_faults_on_one_stretch_are_both_named(bench):
    report = bench("cnn").verify("leaky_slope+max_pool")
    assert blamed(report) == [("conv2", "activation")]
    assert "negative_slope=0.3" in report.mismatches[0].fix
    assert "SameMaxPool2d(3, 2)" in report.mismatches[0].fix


def test_a_cause_that_does_not_remove_the_error_is_not_named(bench):
    report = bench("cnn").verify("no_lrn")
    assert blamed(report) == [("mix", "unknown")]
    assert "Relu, LRN." in report.mismatches[0].fix


def test_momentum_is_only_a_warning(bench):
    report = bench("cnn").verify("momentum")
    assert report
    assert "bn1 has momentum=0.99" in report.warnings[0]
    assert not bench("cnn").verify().warnings
