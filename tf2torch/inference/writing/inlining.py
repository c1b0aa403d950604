"""Dissolve the blocks that save nothing, and name the others."""

from __future__ import annotations

from dataclasses import replace

from tf2torch.inference.proposal import FlatRule
from tf2torch.inference.writing.file_text import Body
from tf2torch.inference.writing.lines import ITSELF, NUMBERS, WORDS, Action, Block, Line, rule_of
from tf2torch.inference.writing.probe import Probe, unused_name

_SHORT = {"batch_norm": "bn", "layer_norm": "norm", "group_norm": "norm", "einsum_dense": "dense"}
_LONGEST_SEQUENCE = 4


def as_body(lines: list[Line], probe: Probe) -> Body:
    root = Block(lines)
    calls = _calls(root)
    done: set[Block] = set()

    def dissolve(block: Block) -> None:
        done.add(block)
        for line in block.lines:
            if isinstance(line.action, Block) and line.action not in done:
                dissolve(line.action)
        block.lines = [new for line in block.lines for new in _inlined(line, calls, probe.separator)]

    dissolve(root)
    names: dict[Block, str] = {}
    taken: set[str] = set()
    for block in _calls(root):
        names[block] = unused_name(_wish(block), taken)
        taken.add(names[block])

    def rules(block: Block) -> list[FlatRule]:
        def fields(action: Action | Block) -> FlatRule:
            return action.fields if isinstance(action, Action) else {"block": names.get(action) or names[block]}

        return [rule_of(line, fields(line.action)) for line in block.lines]

    texts = "".join(text for block in (root, *names) for line in block.lines for text in (*line.paths, *line.keys))
    tables = {name: entries for name, entries in probe.tables.items() if f"{{{name}[" in texts}
    return Body(rules(root), {name: rules(block) for block, name in names.items()}, tables)


def _calls(root: Block) -> dict[Block, list[Line]]:
    """The lines that use each block, outer blocks first."""
    calls: dict[Block, list[Line]] = {}
    pending = [root]
    for block in pending:
        for line in block.lines:
            if isinstance(line.action, Block) and line.action is not ITSELF:
                pending += [] if line.action in calls else [line.action]
                calls.setdefault(line.action, []).append(line)
    return calls


def _inlined(call: Line, calls: dict[Block, list[Line]], separator: str) -> list[Line]:
    block = call.action
    if isinstance(block, Action) or block.recursive:
        return [call]
    size, uses = len(block.lines), len(calls[block])
    if size > 1:
        saves_lines = size * uses > size + uses + 1
        if saves_lines or any(line.optional or _marks(line) for line in calls[block]):
            return [call]
        if uses > 1 and any(line.optional for line in block.lines):
            return [call]

    renamed: dict[int, int] = {}
    for family in (NUMBERS, WORDS):
        inner = sorted({mark for line in block.lines for mark in _marks(line)} & set(family))
        free = [mark for mark in family if mark not in _marks(call)]
        if len(inner) > len(free):
            return [call]
        renamed |= dict(zip(map(ord, inner), map(ord, free), strict=False))
    if _marks(call) and any(len(line.paths) != 1 for line in block.lines):
        return [call]  # only the first path of a rule should capture

    def below(outer: str, texts: tuple[str, ...], joint: str) -> tuple[str, ...]:
        return tuple(joint.join(filter(None, (outer, text.translate(renamed)))) for text in texts)

    return [
        replace(
            line,
            paths=below(call.paths[0], line.paths, separator),
            keys=below(call.keys[0], line.keys, "."),
            optional=line.optional or call.optional,
        )
        for line in block.lines
    ]


def _marks(line: Line) -> set[str]:
    return set("".join(line.paths[:1])) & {*NUMBERS, *WORDS}


def _wish(block: Block) -> str:
    """What most of its uses are called, or else what it holds, as in conv_bn."""
    label, uses = block.labels.most_common(1)[0]
    if block.recursive:
        return f"{label}_level".lstrip("_")
    if label and 3 * uses > 2 * block.labels.total():
        return label
    actions = [line.action for line in block.lines if not line.optional]
    layers = [action.fields.get("layer", "") if isinstance(action, Action) else "" for action in actions]
    if all(layers):
        layers = layers if len(layers) <= _LONGEST_SEQUENCE else list(dict.fromkeys(layers))[:_LONGEST_SEQUENCE]
    return "_".join(_SHORT.get(name, name) for name in layers) if layers and all(layers) else label or "group"
