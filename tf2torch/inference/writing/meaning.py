"""What a mapping does on one checkpoint, in a form that can be compared. It need not be complete."""

from __future__ import annotations

from dataclasses import dataclass

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.mapping.document import Document
from tf2torch.mapping.resolver import Resolver
from tf2torch.mapping.rules import RuleWalker


@dataclass
class Meaning:
    writes: dict[str, list[tuple[object, ...]]]  # for each key, everything that is written there
    used: set[Tensor]
    ignored: set[Tensor]
    problems: int


def meaning_of(document: Document, checkpoint: Checkpoint) -> Meaning:
    resolver = Resolver(checkpoint, document.tables)
    outcome = RuleWalker(document, resolver).walk(document.rules)
    writes: dict[str, list[tuple[object, ...]]] = {}
    used = set(outcome.attempted)
    for overrides, targets in ((False, outcome.targets), (True, outcome.overrides)):
        for target in targets:
            write = (target.value, target.layer, target.supplied, target.remarks, overrides)
            writes.setdefault(target.key, []).append(write)
            used.update(target.value.sources())
    ignored = {t for pattern in document.ignore for t in resolver.tensors(pattern) if t.role == "weight"}
    return Meaning(writes, used, ignored, len(document.problems) + len(outcome.problems))
