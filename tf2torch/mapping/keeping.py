"""`keep`: buffers that the torch model computes for itself, and that a strict load still expects in the file."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tf2torch.common.text import some
from tf2torch.mapping.document import Document
from tf2torch.mapping.model_check import Parameter
from tf2torch.mapping.problems import Problem
from tf2torch.mapping.wildcards import Matcher, Names, Wild
from tf2torch.plan import Plan, Target
from tf2torch.plan.expr import Held


def matching_keys(glob: str, keys: Names) -> list[str]:
    """List the keys that match the glob, in order. `*` matches anything."""
    pieces = [Wild("", "*") if piece[0] == "*" else piece for piece in re.findall(r"\*+|[^*]+", glob)]
    matcher = Matcher(pieces, {})
    return [key for key in min(map(keys.candidates, glob.split("*")), key=len) if matcher.split(key) is not None]


def keep_own_values(plan: Plan, document: Document, model: Mapping[str, Parameter] | None) -> list[Problem]:
    """A key that a rule writes is not kept."""
    if not document.keep:
        return []
    if model is None:
        fault = f"`keep` takes {some(document.keep)} from the torch model. Pass --model."
        return [Problem(document.name, (fault,), "keep")]
    faults, kept, names = [], [], Names(model)
    for glob in document.keep:
        keys = matching_keys(glob, names)
        faults += [] if keys else [f"`keep` names {glob}, but the model has no such key."]
        for key in (key for key in keys if key not in plan.targets):
            parameter = model[key]
            if parameter.is_trained:
                faults.append(f"`keep` names {key}, which is a parameter. Only buffers are kept: write a rule for it.")
            elif parameter.read is None:
                faults.append(f"`keep` names {key}, which is on the meta device and has no values. Use a `constant`.")
            else:
                value = Held(parameter.shape, parameter.dtype, key, parameter.read())
                plan.targets[key] = Target(key, value, document.name, ("kept from the model",))
                kept.append(key)
    plan.notes += [f"Kept the torch model's own values of {some(kept)}."] if kept else []
    return [Problem(document.name, (fault,), "keep") for fault in faults]
