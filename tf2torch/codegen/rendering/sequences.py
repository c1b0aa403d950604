"""Gather blocks that follow one another into an nn.Sequential, or into a loop if they share further inputs."""

from __future__ import annotations

import ast
from collections import Counter
from itertools import groupby
from typing import NamedTuple

from tf2torch.codegen.rendering.member_names import stage_of
from tf2torch.codegen.rendering.tree import PENDING, Block, Body, Chain, Tree
from tf2torch.codegen.syntax import call, source, statements
from tf2torch.codegen.translation import Step

_LOOP = """
result = first
for block in blocks:
    result = called
"""


class _Link(NamedTuple):
    block: Block
    taken: ast.expr
    others: list[ast.expr]


def gather_sequences(tree: Tree) -> None:
    for bodies in tree.families():
        for run in reversed(_runs(tree, bodies[0])):
            for body in bodies:
                body.steps[run.start : run.stop] = _gathered(tree, body.steps[run.start : run.stop])


def _link(tree: Tree, step: Step) -> _Link | None:
    made = step.statement.value if isinstance(step.statement, ast.Assign) else None
    if not isinstance(made, ast.Call) or not isinstance(block := tree.members.get(source(made.func)), Block):
        return None
    return _Link(block, made.args[0], made.args[1:])


def _runs(tree: Tree, body: Body) -> list[range]:
    reads, uses = body.reads(), Counter(name for step in body.steps for name in step.members)
    links = {
        at: link for at, step in enumerate(body.steps) if (link := _link(tree, step)) and uses[link.block.code.id] == 1
    }
    chains: list[list[int]] = []
    for at, link in links.items():
        before = body.steps[at - 1].results[0] if at - 1 in links else ""
        follows = before == source(link.taken) and reads[before] == 1
        if follows and list(map(source, links[at - 1].others)) == list(map(source, link.others)):
            chains[-1].append(at)
        else:
            chains.append([at])
    runs = []
    for chain in chains:
        stages = [list(part) for _, part in groupby(chain, lambda at: stage_of(tree, links[at].block))]
        has_stages = 2 * sum(len(stage) for stage in stages if len(stage) > 1) > len(chain)
        runs += [range(part[0], part[-1] + 1) for part in (stages if has_stages else [chain]) if len(part) > 1]
    return runs


def _gathered(tree: Tree, steps: list[Step]) -> list[Step]:
    links = [link for step in steps if (link := _link(tree, step))]
    first, result = links[0], ast.Name(steps[-1].results[0], ast.Load())
    container = "nn.ModuleList" if first.others else "nn.Sequential"
    chain = Chain(tree.new_reference(), "module", PENDING, "", items=[x.block for x in links], container=container)
    tree.members[chain.code.id] = chain
    if not first.others:
        return [Step(ast.Assign([result], call(chain, first.taken)), (result.id,), steps[-1].node)]
    block = ast.Name(f"_v{len(tree.members)}c_block", ast.Load())
    called = call(block, result, *first.others)
    written = statements(_LOOP, result=result, first=first.taken, block=block, blocks=chain, called=called)
    return [Step(statement, (result.id,), steps[-1].node) for statement in written]
