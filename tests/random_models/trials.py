"""Give `verify` the right twins of one random model, and their mutants that differ from TensorFlow."""

import json
import random
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
import yaml

import tf2torch
from tests.random_models.models import random_design
from tests.random_models.mutations import Mutant, mutants
from tests.random_models.oracle import CLEARLY, Oracle
from tests.random_models.twins import STYLES, Twin, write_twin
from tf2torch.common.errors import Tf2TorchError

DRAWS = 60  # of mutants for each twin, at most


@dataclass
class Trial:
    """`outcome` is "right" or "alarm" for a twin; "located", "misplaced" or "passed" for a mutant; or "crashed".

    It is "unfit" if the twin itself is not right, and so says nothing about the verifier.
    """

    name: str  # seed/style, and for a mutant /draw
    outcome: str
    twin: Twin
    report: object
    mutant: Mutant | None = None
    errors: list | None = None  # the oracle's

    def __str__(self):
        head = f"{self.outcome.upper()} {self.name}"
        if self.mutant:
            head += f" in {self.mutant.line.step.name}: {self.mutant.change}"
        errors = " ".join("raises" if error is None else f"{error:.0e}" for error in self.errors)
        return f"{head}\nErrors against TensorFlow: {errors}\n{self.report}"


def build(source):
    namespace = {"__name__": "twin"}
    exec(compile(source, "twin.py", "exec"), namespace)
    return namespace["Twin"]().eval()


class Bench:
    """One model, saved and recorded once."""

    def __init__(self, seed, folder):
        self.design, self.folder = random_design(seed), folder
        self.source = folder / ("model.keras" if self.design.is_keras3 else "model.h5")
        self.design.model.save(self.source)
        self.oracle = Oracle(self.design)
        self.trace = tf2torch.record(self.source, folder / "model.trace", force=True)
        self.left_out = Counter()

    def trials(self, count, styles=STYLES, only=None):
        """Each style's twin, and then `count` of its mutants that differ, or `only` that of one draw."""
        for style in styles:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                trials = list(self._trials_of(write_twin(self.design, style), count, only))
            yield from trials

    def _trials_of(self, twin, count, only):
        name, mapping = f"{self.design.seed}/{twin.style}", self.folder / f"{twin.style}.yaml"
        mapping.write_text(json.dumps(twin.mapping), encoding="utf-8")
        torch.manual_seed(self.design.seed)
        right = build(twin.source)
        try:
            tf2torch.load_into(right, self.source, mapping)
        except Tf2TorchError as error:
            yield Trial(name, "alarm", twin, f"The mapping was refused: {error}", errors=[])
            return
        twin_errors = list(self.oracle.errors(right, twin.layout))
        # Large inputs can make rounding large, so only the first cases must agree closely.
        if None in twin_errors or max(twin_errors[:3]) > CLEARLY or max(twin_errors) > 100 * CLEARLY:
            yield Trial(name, "unfit", twin, "", errors=twin_errors)
            return
        outcome, report = self._verify(twin.source, mapping)
        if outcome == "failed" and report.proposed_interface and twin.layout == "first" and self._has_square_end():
            # No verifier can tell this layout from a stray transpose. A user accepts the lines that are offered.
            mapping.write_text(json.dumps(twin.mapping | yaml.safe_load(report.proposed_interface)), encoding="utf-8")
            self.left_out["declared"] += 1
            outcome, report = self._verify(twin.source, mapping)
        yield Trial(
            name, {"passed": "right", "crashed": "crashed"}.get(outcome, "alarm"), twin, report, None, twin_errors
        )

        for draw, mutant in zip(range(DRAWS), mutants(twin, random.Random(name)), strict=False):
            if not count:
                return
            if only not in (None, draw):
                continue
            try:
                model = build(mutant.source)
                model.load_state_dict(right.state_dict())
            except Exception:
                self.left_out["broken"] += 1
                continue
            kind, errors = self.oracle.compare(model, twin.layout, twin_errors)
            if kind != "different":
                self.left_out[kind] += 1
                continue
            count -= 1
            outcome, report = self._verify(mutant.source, mapping)
            if outcome == "failed":
                outcome = "located" if self._is_located(twin, mutant, report) else "misplaced"
            elif outcome == "refused":
                outcome = "located" if self._is_named(twin, mutant, report) else "misplaced"
            yield Trial(f"{name}/{draw}", outcome, twin, report, mutant, errors)

    def _has_square_end(self):
        ends = (step for step in (*self.design.inputs, *self.design.outputs) if step.holds != "ids")
        return any(step.rank and step.channels in step.sizes for step in ends)

    def _verify(self, source, mapping):
        try:
            report = tf2torch.verify(self.source, mapping, build(source), trace=self.trace)
            if any("to find the layer" in warning for warning in report.warnings):  # do as it says
                report = tf2torch.verify(self.source, mapping, build(source))
        except Tf2TorchError as error:
            return "refused", str(error)
        except Exception:
            return "crashed", traceback.format_exc()
        return ("passed" if report.ok else "failed"), report

    def _is_named(self, twin, mutant, message):
        return any(path in message for path, step in twin.modules.items() if step is mutant.line.step)

    def _is_located(self, twin, mutant, report):
        """Whether the first mismatch is the mutated layer, or the next place where the two models can be compared.

        A change in the constructor of a module with weights must be reported at that module. Any other may also be
        reported at the nearest layer with weights that it feeds, or at an output that it reaches before one.
        """
        if not report.mismatches:
            return False
        first, step = report.mismatches[0], mutant.line.step
        layers, outputs = (set(), set()) if mutant.line.builds_weights else self.design.fed_by(step)
        for output, finding in zip(self.design.outputs, report.outputs, strict=False):
            if finding is first:
                return output in outputs
        return twin.step_of(first.name) in {step, *layers}
