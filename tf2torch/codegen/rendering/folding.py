"""Fold runs of steps that recur into classes, the one that saves the most lines first.

Runs are alike if they have the same code, and modules of the same classes. The modules' arguments may differ.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from tf2torch.codegen.rendering.parameters import signature_of
from tf2torch.codegen.rendering.tree import (
    MAX_BLOCK_INPUTS,
    PENDING,
    Block,
    BlockClass,
    Body,
    Tree,
    is_major,
    module_class,
)
from tf2torch.codegen.syntax import call, code, names_in, replace_names, source
from tf2torch.codegen.translation import Step, hint_of, is_member, is_variable

_CLASS_LINES = 10  # that a class costs beyond its members and statements, with the reader's jump to it
_SMALL_CLASS = 12  # members; it reads best as it is
_SEARCHED_STEPS = 30_000  # over all rounds, so that a graph of thousands of ops gets only its best few classes
_LINES_PER_STEP = 0.3  # several steps share a line


class _Sequence:
    """The steps of a `forward`, indexed for the search."""

    def __init__(self, tree: Tree, bodies: list[Body]) -> None:
        self.bodies, self.steps = bodies, bodies[0].steps
        self.names = [[*step.results, *step.variables, *step.members] for step in self.steps]
        self.templates = [self._template(tree, at) for at in range(len(self.steps))]
        self.first: dict[str, int] = dict.fromkeys(bodies[0].inputs, -1)
        self.last: dict[str, int] = {}
        for at, names in enumerate(self.names):
            for name in names:
                self.first.setdefault(name, at)
                self.last[name] = at
        self.last |= dict.fromkeys(names_in(bodies[0].result), len(self.steps))
        self.uses = Counter(name for step in self.steps for name in step.members)
        self.uses.update(name for name in names_in(bodies[0].result) if is_member(name))
        self.is_major = [any(is_major(tree.members[name]) for name in step.members) for step in self.steps]
        self.members_before = [0, *accumulate(len(step.members) for step in self.steps)]
        self.is_small_class = bodies[0] is not tree.root and self.members_before[-1] <= _SMALL_CLASS
        self.blocks = [
            next((block for name in step.members if isinstance(block := tree.members[name], Block)), None)
            for step in self.steps
        ]
        self.cuts_a_layer = {at for at in range(1, len(self.steps)) if self._goes_on(tree, at)}

    def _goes_on(self, tree: Tree, at: int) -> bool:
        """Whether this step finishes the layer of the step before it, or is the norm of that convolution."""
        before, step = self.steps[at - 1], self.steps[at]
        is_norm = any("Norm" in module_class(tree.members[name]) for name in step.members)
        is_only_reader = len(before.results) == 1 and self.last[before.results[0]] == at
        is_same_layer = before.node is step.node and not self.blocks[at]
        return is_only_reader and not self.blocks[at - 1] and (is_same_layer or (self.is_major[at - 1] and is_norm))

    def _template(self, tree: Tree, at: int) -> Hashable:
        step = self.steps[at]
        if tree.is_pinned(step):
            return step
        numbered = {name: code(f"n{number}") for number, name in enumerate(self.names[at])}
        members = (tree.members[name] for name in step.members)
        kinds = tuple(member.of if isinstance(member, Block) else signature_of(member) for member in members)
        return source(replace_names(step.statement, numbered.get)), kinds


@dataclass
class _Run:
    """Steps from `start` on, which grow while other runs are still like them."""

    sequence: _Sequence
    start: int
    numbers: dict[str, int]  # its variables and members, in the order of their first use
    inputs: list[str]

    def extend(self, length: int) -> Hashable:
        """Take the next step, and return what another run must have there to stay alike."""
        at = self.start + length
        for name in self.sequence.names[at]:
            if name not in self.numbers:
                self.numbers[name] = len(self.numbers)
                if is_variable(name) and self.sequence.first[name] < self.start:
                    self.inputs.append(name)
        return self.sequence.templates[at], *(self.numbers[name] for name in self.sequence.names[at])

    def has_one_result(self, length: int) -> bool:
        end, sequence = self.start + length, self.sequence
        inner = (name for step in reversed(sequence.steps[self.start : end - 1]) for name in step.results)
        return len(sequence.steps[end - 1].results) == 1 and all(sequence.last[name] < end for name in inner)

    def members(self, length: int) -> tuple[str, ...]:
        return tuple(name for step in self.sequence.steps[self.start : self.start + length] for name in step.members)


@dataclass
class _Pattern:
    branches: bool
    saving: float
    length: int
    places: list[tuple[_Sequence, int]]


def fold(tree: Tree) -> None:
    for _ in range(max(_SEARCHED_STEPS // (len(tree.root.steps) + 1), 4)):
        sequences = [_Sequence(tree, bodies) for bodies in tree.families()]
        worthwhile = [pattern for pattern in _patterns(sequences) if pattern.saving > 0]
        if not worthwhile:
            return
        # Plain runs come last, or they would cut up the blocks that the model's author had in mind.
        _apply(tree, max(worthwhile, key=lambda pattern: (pattern.branches, pattern.saving)))


def _patterns(sequences: list[_Sequence]) -> Iterator[_Pattern]:
    groups = [[_Run(sequence, at, {}, []) for sequence in sequences for at in range(len(sequence.steps))]]
    length = 0
    while groups:
        alike: dict[Hashable, list[_Run]] = {}
        for number, group in enumerate(groups):
            for run in group:
                if run.start + length < len(run.sequence.steps):
                    alike.setdefault((number, run.extend(length)), []).append(run)
        length += 1
        groups = [group for group in alike.values() if len(_apart(group, length)) > 1]
        for group in groups:
            if pattern := _pattern(group, length):
                yield pattern


def _apart(runs: list[_Run], length: int) -> list[_Run]:
    """As many as do not overlap."""
    kept = runs[:1]
    for run in runs[1:]:
        if run.sequence is not kept[-1].sequence or run.start >= kept[-1].start + length:
            kept.append(run)
    return kept


def _pattern(group: list[_Run], length: int) -> _Pattern | None:
    sequence, start, inputs = group[0].sequence, group[0].start, len(group[0].inputs)
    members = sequence.members_before[start + length] - sequence.members_before[start]
    if members < 2 or not 0 < inputs <= MAX_BLOCK_INPUTS:
        return None
    whole = (run for run in group if length < len(run.sequence.steps) and run.has_one_result(length))
    whole = (run for run in whole if not run.sequence.cuts_a_layer & {run.start, run.start + length})
    branches = _branches(sequence.steps[start : start + length])
    if not branches:
        whole = (run for run in whole if not run.sequence.is_small_class)
    runs = _owning_their_members(_apart(list(whole), length), length)
    if len(runs) < 2 or not _is_one_unit(sequence, start, length):
        return None
    # Instances that follow one another go in one nn.Sequential, which is also how a reader thinks of them.
    following = sum(a.sequence is b.sequence and a.start + length == b.start for a, b in pairwise(runs))
    is_stack = following >= max(2, len(runs) / 2)
    cost = (len(runs) - following) * (1 + _LINES_PER_STEP) + (0 if is_stack else _CLASS_LINES)
    saving = (len(runs) - 1) * (members + _LINES_PER_STEP * length) - cost
    # Of the rotations of a repeat, a person would choose one that starts and ends where a layer does.
    clean_ends = sum(_is_boundary(run.sequence, at) for run in runs for at in (run.start, run.start + length))
    # A skip connection belongs to the block that it passes.
    passed = sum(run.sequence.last[run.inputs[0]] >= run.start + length for run in runs)
    saving *= (0.6 + 0.2 * clean_ends / len(runs)) * (1 - 0.5 * passed / len(runs)) * 0.7 ** (inputs - 1)
    return _Pattern(branches, saving, length, [(run.sequence, run.start) for run in runs])


def _is_one_unit(sequence: _Sequence, start: int, length: int) -> bool:
    """False for several blocks in a row, which make a stage and not a class."""
    templates = sequence.templates[start : start + length]
    if any(templates[period:] == templates[:-period] for period in range(1, length // 2 + 1) if length % period == 0):
        return False
    steps, blocks = sequence.steps[start : start + length], sequence.blocks[start : start + length]
    if not _branches(steps):
        return not all(blocks) and not any(block and _branches(block.body.steps) for block in blocks)
    first, last = blocks[0], blocks[-1]
    starts_with_stage = first and _branches(first.body.steps) and sequence.last[steps[0].variables[0]] == start
    return not starts_with_stage and not (last and _branches(last.body.steps))


def _branches(steps: list[Step]) -> bool:
    """Whether two of the steps read one tensor."""
    reads = Counter(name for step in steps for name in step.variables if not hint_of(name))
    return any(number > 1 for number in reads.values())


def _is_boundary(sequence: _Sequence, at: int) -> bool:
    if at in (0, len(sequence.steps)) or sequence.is_major[at]:
        return True
    before = sequence.steps[at - 1]
    return before.node is not sequence.steps[at].node and any(sequence.last[name] > at for name in before.results)


def _owning_their_members(runs: list[_Run], length: int) -> list[_Run]:
    """A layer that is shared can move into a block only if the whole block is shared."""
    held = [run.members(length) for run in runs]
    calls = Counter(held)
    return [
        run
        for run, members in zip(runs, held, strict=True)
        if all(run.sequence.uses[name] == number * calls[members] for name, number in Counter(members).items())
    ]


def _apply(tree: Tree, pattern: _Pattern) -> None:
    cls, blocks = BlockClass(), {}
    tree.classes.append(cls)
    for sequence, start in reversed(pattern.places):
        for body in reversed(sequence.bodies):
            steps = body.steps[start : start + pattern.length]
            known = {*body.inputs, *(name for step in body.steps[:start] for name in step.results)}
            read = dict.fromkeys(name for step in steps for name in step.variables if name in known)
            inputs = sorted(read, key=lambda name: bool(hint_of(name)))
            result = ast.Name(steps[-1].results[0], ast.Load())
            members = tuple(name for step in steps for name in step.members)
            if members not in blocks:
                block = Block(tree.new_reference(), "module", PENDING, "", body=Body(inputs, steps, result), of=cls)
                blocks[members] = tree.members[block.code.id] = block
                cls.instances.insert(0, block)
            called = call(blocks[members], *(ast.Name(name, ast.Load()) for name in inputs))
            step = Step(ast.Assign([result], called), (result.id,), steps[-1].node)
            body.steps[start : start + pattern.length] = [step]
