"""The faults of tools/plant_faults.py, on one seed."""

import functools
import re
from typing import get_args

import pytest

from tests.verification.advice import ADVICE
from tests.verification.faults import FAULTS, MODELS, Bench, blamed
from tf2torch.verification.report import Cause


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return functools.cache(lambda model: Bench(model, tmp_path_factory.mktemp(model)))


@pytest.fixture(scope="module")
def report_of(bench):
    faults = {str(fault): fault for fault in FAULTS}

    @functools.cache
    def verify(name):
        fault = faults[name]
        return bench(fault.model).verify(fault.name, fault.rules, fault.mode)

    return verify


@pytest.mark.parametrize("model", MODELS)
def test_right_port_passes_with_every_layer_checked(bench, model):
    report = bench(model).verify()
    assert report, str(report)
    assert {finding.status for finding in (*report.layers, *report.outputs)} == {"ok"}


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_fault_is_located_and_named(report_of, fault):
    report = report_of(str(fault))
    assert not report
    assert blamed(report)[0] == (fault.layer, fault.cause), str(report)
    if not fault.mode:
        assert {cause for _, cause in blamed(report)} == {fault.cause}
        assert len(blamed(report)) <= 1 + (fault.cause == "swapped_weights")


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if str(fault) in ADVICE], ids=str)
def test_following_the_advice_removes_the_finding(bench, report_of, fault):
    pattern, follow = ADVICE[str(fault)]
    fix = report_of(str(fault)).mismatches[0].fix
    advised = re.search(pattern, fix)
    assert advised, fix
    mended = bench(fault.model).verify(fault.name, **follow(*advised.groups()))
    assert mended, f"{fix}\n{mended}"


def test_the_advice_of_every_cause_is_followed():
    followed = {fault.cause for fault in FAULTS if str(fault) in ADVICE}
    assert followed == set(get_args(Cause)) - {"unknown"}


def test_independent_faults_come_in_one_run(bench):
    report = bench("cnn").verify("conv_padding+epsilon+lrn+pixel_shuffle")
    assert blamed(report) == [("conv1", "padding"), ("bn2", "epsilon"), ("mix", "lrn"), ("conv4", "depth_to_space")]


def test_two_faults_on_one_stretch_are_both_named(bench):
    report = bench("cnn").verify("leaky_slope+max_pool")
    assert blamed(report) == [("conv2", "activation")]
    assert "negative_slope=0.3" in report.mismatches[0].fix
    assert "SameMaxPool2d(3, 2)" in report.mismatches[0].fix


def test_two_faults_around_a_pad_are_both_named(bench):
    (finding,) = [finding for finding in bench("audio").verify("slope+pad").mismatches if finding.cause]
    assert "negative_slope=0.25" in finding.fix
    assert "F.pad(x, (1, 2))" in finding.fix


def test_a_cause_that_does_not_remove_the_error_is_not_named(bench):
    report = bench("cnn").verify("no_lrn")
    assert blamed(report) == [("mix", "unknown")]
    assert "Relu, LRN." in report.mismatches[0].fix


def test_momentum_is_only_a_warning(bench):
    report = bench("cnn").verify("momentum")
    assert report
    assert "bn1 has momentum=0.99" in report.warnings[0]
    assert not bench("cnn").verify().warnings
