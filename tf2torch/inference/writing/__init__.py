"""Write a proposal down as a mapping file, with its repeats folded wherever that provably changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.errors import MappingError
from tf2torch.inference.proposal import NAME, Proposal, escaped, flat_document
from tf2torch.inference.writing.blocks import FOLDINGS, as_body, fold_rules
from tf2torch.inference.writing.file_text import Body, file_text
from tf2torch.inference.writing.globs import globs_for
from tf2torch.inference.writing.lines import Probe
from tf2torch.mapping.document import Document
from tf2torch.mapping.loading import parse_mapping
from tf2torch.mapping.patterns import escape_path
from tf2torch.mapping.problems import mapping_error
from tf2torch.mapping.resolver import Resolver
from tf2torch.mapping.rules import RuleWalker

__all__ = ["write_mapping"]


def write_mapping(proposal: Proposal, checkpoint: Checkpoint) -> str:
    """Write YAML that means exactly what the proposal's flat rules mean on this checkpoint."""
    flat = flat_document(proposal.rules, proposal.ignore)
    if flat.problems:
        raise mapping_error(flat.problems)
    wanted = meaning_of(flat, checkpoint)
    candidates = flat_document(rule for question in proposal.questions for rule in question.candidates)
    claimed = wanted.used | wanted.ignored | meaning_of(candidates, checkpoint).used
    left_over = [path for path, t in checkpoint.tensors.items() if t.role == "weight" and t not in claimed]
    suggested = globs_for(left_over, checkpoint)

    ignore = globs_for(proposal.ignore, checkpoint)
    if _ignores(ignore, checkpoint) != wanted.ignored:
        ignore = [escape_path(path) for path in proposal.ignore]
    # Rules that fail are left flat, so that `migrate` points at the very line.
    flat_body = Body([escaped(rule) for rule in proposal.rules])
    for body in [flat_body] if wanted.problems else chain(_folded_bodies(proposal, checkpoint), [flat_body]):
        text = file_text(proposal, body, ignore, suggested, checkpoint.computations)
        if meaning_of(parse_mapping(text, NAME), checkpoint) == wanted:
            return text
    raise MappingError("A name in the source or the model cannot be written in a mapping. Rename that layer.")


def _folded_bodies(proposal: Proposal, checkpoint: Checkpoint) -> Iterator[Body]:
    """Fold the rules in each way, the most compact first."""
    previous = None
    for folding in FOLDINGS:
        probe = Probe(checkpoint, len(proposal.rules))
        if (body := as_body(fold_rules(proposal.rules, probe, folding), probe)) != previous:
            yield (previous := body)


def _ignores(patterns: list[str], checkpoint: Checkpoint) -> set[Tensor]:
    text = file_text(Proposal(), Body([]), patterns, [])
    return meaning_of(parse_mapping(text, NAME), checkpoint).ignored


@dataclass
class Meaning:
    """What a mapping does to a checkpoint. Two mappings are interchangeable there if these are equal."""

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
