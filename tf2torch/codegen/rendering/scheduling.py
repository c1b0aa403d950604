"""Order the steps so that each branch is finished before the next begins."""

from __future__ import annotations

from tf2torch.codegen.rendering.tree import Body, Tree
from tf2torch.codegen.syntax import as_code, names_in, source
from tf2torch.codegen.translation import Step, Translation
from tf2torch.graph.core import post_order


def schedule(translation: Translation) -> Tree:
    outputs = translation.outputs
    result = as_code(next(iter(outputs.values())) if len(outputs) == 1 else dict(outputs))
    root = Body([source(value.code) for value in translation.inputs.values()], translation.steps, result)
    tree = Tree(root, dict(translation.members))
    if not any(map(tree.is_pinned, root.steps)):
        root.steps = _depth_first(root)
    return tree


def _depth_first(body: Body) -> list[Step]:
    """Masks and other values that come straight from the inputs go first, or they would interrupt the first block."""
    makers = {name: step for step in body.steps for name in step.results}
    reads = body.reads()
    weightless = set(body.inputs)
    for step in body.steps:
        if not step.members and all(name in weightless or name not in makers for name in step.variables):
            weightless.update(step.results)

    def made(names: list[str]) -> list[str]:
        return [makers[name].results[0] for name in names if name in makers]

    early = [name for name in makers if name in weightless and reads[name] > 1]
    seen: set[str] = set()
    return [
        makers[name]
        for root in made([*early, *names_in(body.result)])
        for name in post_order(root, lambda name: made(makers[name].variables), seen)
    ]
