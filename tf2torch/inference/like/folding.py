"""Find the biases that a port without them subtracted from its batch norms' means."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.inference.like.fit import Fit, Match
from tf2torch.inference.like.judging import Judge
from tf2torch.inference.like.leads import MAX_LEADS
from tf2torch.inference.like.sides import Place, Port, Source
from tf2torch.inference.like.values import load
from tf2torch.inference.proposal import Question
from tf2torch.mapping.conversion import join_keys
from tf2torch.plan.expr import Expr
from tf2torch.recipes import RECIPES, Layer
from tf2torch.recipes.layer import BIAS

_IN_DOUBT = "the port lacks a bias of this width, and the values do not show which, if any, was folded into this mean"


def fold_biases(source: Source, port: Port, judge: Judge) -> list[tuple[Question, list[str]]]:
    """Adds `fold_bias` where it is proven. Returns a question, with its keys, for each batch norm left open."""
    spare: dict[tuple[int, ...], dict[Tensor, Place]] = defaultdict(dict)
    for layer, tensors in source.layers.items():
        bias = Layer(layer.node).get(BIAS)
        if bias and bias.ndim == 1 and judge.used.isdisjoint(bias.sources()) and not judge.used.isdisjoint(tensors):
            spare[bias.shape][bias.sources()[0]] = layer
    firsts = {bias: float(bias.read().flat[0]) for biases in spare.values() for bias in biases}

    questions = []
    for fit in dict.fromkeys(judge.settled.values()):
        key = join_keys(fit.module, "running_mean")
        reading = fit.reading
        if not reading or reading.recipe != "batch_norm" or len(reading.places) > 1 or key not in port.fingerprints:
            continue
        mean, dtype, wanted = reading.values["running_mean"][0], port.tensors[key].dtype, port.load(key)
        if judge.settled.get(key, fit) is not fit or mean.shape != wanted.shape:
            continue
        folds, first = [], float(load(mean)[0])
        for tensor, layer in spare[mean.shape].items():
            if abs(first - firsts[tensor] - wanted[0]) <= 0.01 * abs(wanted[0]) + 1e-6:  # spares most of the reads
                value = RECIPES["batch_norm"].convert(Layer(reading.places[0].node), Layer(layer.node))["running_mean"]
                if isinstance(value, Expr) and np.array_equal(load(value, dtype), wanted):
                    match = Match(
                        "running_mean", tuple(value.sources()), [[{"cast": dtype.name}] * (dtype != mean.dtype)]
                    )
                    options = {"fold_bias": layer.scope or "."}
                    folds.append(Fit(replace(reading, options=options), fit.module, fit.matches | {key: match}))
        if not folds:
            continue
        keys = [own for own in fit.matches if judge.settled.get(own) is fit]
        if len(folds) == 1 and (key not in keys or fit.matches[key].unconfirmed):
            judge.settled |= dict.fromkeys([*keys, key], folds[0])
            judge.used.update(folds[0].matches[key].sources)
            continue
        at = source.rank[mean.sources()[0]]
        folds.sort(key=lambda fold: abs(source.rank[fold.matches[key].sources[-1]] - at))
        options_left = folds[:MAX_LEADS] + ([fit] if key in keys else [])
        candidates = [rule for option in options_left for rule in option.rules([*keys, key], source.spellings)]
        questions.append((Question(fit.module or key, _IN_DOUBT, candidates), [*keys, key]))
    judge.withdraw([key for _, keys in questions for key in dict.fromkeys(keys) if key in judge.settled])
    return questions
