"""Score an inferred mapping by the values that it writes, so that its wording plays no part."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import yaml

import tf2torch
from tests.inference.disguise import disguise
from tf2torch import engine
from tf2torch.common.text import natural_key
from tf2torch.frontends.torch.state import describe
from tf2torch.mapping import load_mapping, make_plan

REQUIRED_SHARE = 0.99
_COUNTER = "num_batches_tracked"  # zero whatever the pairing, so it would only flatter a score


class Mode(NamedTuple):
    method: str
    disguised: bool
    hinted: bool = False


MODES = {
    "graph": Mode("graph", disguised=True),
    "graph-hints": Mode("graph", disguised=True, hinted=True),
    "weights": Mode("weights", disguised=True),
    "weights-named": Mode("weights", disguised=False),
    "order": Mode("order", disguised=True),
    "order-named": Mode("order", disguised=False),
}


class Written(NamedTuple):
    values: np.ndarray
    sources: tuple[str, ...]


@dataclass
class Score:
    """Tensors go by the port's own keys, and each that is wrong or open has its reason."""

    right: list = field(default_factory=list)
    wrong: dict = field(default_factory=dict)
    open: dict = field(default_factory=dict)
    excused: list = field(default_factory=list)  # open, and no graph could settle them
    faults: list = field(default_factory=list)  # where the result contradicts itself
    seconds: float | None = None
    lines: int | None = None

    @property
    def share(self):
        return len(self.right) / (len(self.right) + len(self.wrong) + len(self.open) - len(self.excused))

    @property
    def passes(self):
        return not self.wrong and not self.faults and self.share >= REQUIRED_SHARE

    def is_acceptable(self, mode):
        """Without a graph, `map` may leave anything open, but may pair nothing wrongly. The baseline is not judged."""
        method = MODES[mode].method
        if method == "graph":
            return self.passes
        return method == "order" or not (self.wrong or self.faults)

    def details(self):
        groups = {"wrong": self.wrong, "open": self.open}
        listed = [f"{word} {key}: {why}" for word, reasons in groups.items() for key, why in reasons.items()]
        return "\n".join([*self.faults, *listed])


def score(case, mode="graph", seed=0, infer=None):
    """`infer` is called as `tf2torch.infer_mapping` is, which is the default."""
    method, disguised, hinted = MODES[mode]
    model = case.model()
    names = disguise(model, seed) if disguised else {name: name for name in model.state_dict()}
    with tf2torch.read(case.source) as checkpoint:
        truths = _truths(case, checkpoint)
        if method == "order":
            return _judge(_by_order(checkpoint, model, names, truths[0]), truths)
    options = {"trace": case.trace} if method == "graph" else {"weights_only": True}
    hints = [f"{source}={names[target]}" for source, target in case.architecture.hints * hinted]
    infer, start = infer or tf2torch.infer_mapping, time.perf_counter()
    result = infer(case.source, model, hints=hints, verify=False, **options)
    seconds = time.perf_counter() - start

    old_names = {new: old for old, new in names.items()}
    with tf2torch.read(case.source) as checkpoint:
        written = _of_rules(checkpoint, result._proposal.rules, model)
        outcome = _judge({old_names.get(key, key): value for key, value in written.items()}, truths)
        outcome.faults = _contradictions(checkpoint, result, written, model)
    for key in outcome.open:
        asked = (question.reason for question in result._proposal.questions if _within(names[key], [question.target]))
        outcome.open[key] = next(asked, "no rule and no question")
    excusable = case.architecture.symmetric + case.architecture.alike * (not hinted)
    outcome.excused = [key for key in outcome.open if _within(key, excusable)]
    outcome.seconds, outcome.lines = seconds, len(result.text.splitlines())
    return outcome


def values_of(plan):
    return {
        key: Written(engine.compute(target.value), tuple(tensor.path for tensor in target.value.sources()))
        for key, target in plan.targets.items()
        if not key.endswith(_COUNTER)
    }


def _truths(case, checkpoint):
    parameters = describe(case.model())
    truths = [values_of(make_plan(load_mapping(path), checkpoint, parameters)) for path in case.true_mappings]
    if pair := case.architecture.symmetric:
        truths += [{exchanged(key, *pair): value for key, value in truth.items()} for truth in truths]
    return truths


def exchanged(key, first, second):
    for old, new in ((first, second), (second, first)):
        if _within(key, [old]):
            return new + key.removeprefix(old)
    return key


def _within(key, modules):
    return any(f"{key}.".startswith(f"{module}.") for module in modules)


def _plan_of_text(checkpoint, text, parameters=None):
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "inferred.yaml").write_text(text, encoding="utf-8")
        return make_plan(load_mapping(path), checkpoint, parameters)


def _of_rules(checkpoint, rules, model):
    if not rules:
        return {}
    plan = _plan_of_text(checkpoint, yaml.safe_dump({"version": 1, "rules": rules, "ignore": "**"}, sort_keys=False))
    keys = model.state_dict().keys()
    plan.targets = {key: target for key, target in plan.targets.items() if key in keys or not target.supplied}
    return values_of(plan)


def _contradictions(checkpoint, result, written, model):
    """The text must migrate exactly if the result is complete, and then to the rules' values."""
    try:
        migrated = values_of(_plan_of_text(checkpoint, result.text, describe(model)))
    except tf2torch.MappingError as error:
        return [f"The result is complete, but its text is refused: {error}"] if result.complete else []
    if not result.complete:
        return ["The result is incomplete, but its text migrates."]
    differing = [key for key, value in migrated.items() if key not in written or not _same(value, written[key])]
    return [f"The text and the rules differ in {', '.join(differing)}."] if differing else []


def _same(first, second):
    return np.array_equal(first.values, second.values)


def _judge(written, truths):
    """Against one whole truth, the nearest: half of an exchange is wrong under both."""
    return min((_against(written, truth) for truth in truths), key=lambda outcome: len(outcome.wrong))


def _against(written, truth):
    outcome = Score(open={key: "" for key in truth if key not in written})
    for key, value in written.items():
        if key not in truth:
            outcome.wrong[key] = "the model has no such key"
        elif _same(value, truth[key]):
            outcome.right.append(key)
        elif value.sources == truth[key].sources:
            outcome.wrong[key] = f"the right source, {', '.join(value.sources)}, converted wrongly"
        else:
            outcome.wrong[key] = f"from {', '.join(value.sources)}, not {', '.join(truth[key].sources)}"
    return outcome


def _by_order(checkpoint, model, names, truth):
    """The baseline: the n-th source layer of a kind and shape goes to the n-th torch module of it.

    It is given every conversion for free, flattening and joining included, and can only get the pairs wrong.
    """
    paths = list(checkpoint.tensors)
    if paths == sorted(paths):  # the file keeps no order of its own
        paths.sort(key=natural_key)
    places, layers = {path: place for place, path in enumerate(paths)}, defaultdict(dict)
    in_model = {key: place for place, key in enumerate(model.state_dict())}
    for key in sorted(truth, key=lambda key: in_model[names[key]]):
        layers[key.rpartition(".")[0]][key] = truth[key]
    groups = defaultdict(list)
    for layer in layers.values():
        module = model.get_submodule(names[next(iter(layer))].rpartition(".")[0])
        groups[type(module), tuple(value.values.shape for value in layer.values())].append(layer)

    def place_in_source(layer):
        return min(places[path] for value in layer.values() for path in value.sources)

    return {
        key: value
        for group in groups.values()
        for ours, theirs in zip(group, sorted(group, key=place_in_source), strict=True)
        for key, value in zip(ours, theirs.values(), strict=True)
    }
