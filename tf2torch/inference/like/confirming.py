"""Run the finished rules as a migration would, and compare what they write with the port."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tf2torch.common.errors import CheckError
from tf2torch.inference.flat import flat_document
from tf2torch.inference.like.sides import Port, Source
from tf2torch.inference.like.values import load
from tf2torch.inference.proposal import RuleText
from tf2torch.mapping.resolver import Resolver
from tf2torch.mapping.rules import RuleWalker


def writes_the_port(
    rules: list[RuleText], keys: Collection[str], by_shape: Collection[str], source: Source, port: Port
) -> bool:
    """Whether the rules write just these keys, with the port's values. Those in `by_shape` may hold others."""
    document = flat_document(rules)
    outcome = RuleWalker(document, Resolver(source.checkpoint, {})).walk(document.rules)
    if document.problems or outcome.problems or sorted(target.key for target in outcome.targets) != sorted(keys):
        return False
    try:
        return all(
            target.value.shape == port.tensors[target.key].shape
            and (target.key in by_shape or np.array_equal(load(target.value), port.load(target.key)))
            for target in outcome.targets
        )
    except CheckError:  # a cast that overflows
        return False
