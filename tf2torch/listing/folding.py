"""Fold a list of layers: what recurs becomes a block with parameters, and a run of equal lines becomes one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from os.path import commonprefix

_SCREEN_LINES = 32  # a list that is no longer is clearer without blocks
_MAX_BLOCK_LINES, _MAX_BLOCKS, _MAX_PARAMETERS, _MIN_SAVING = 64, 40, 5, 6


@dataclass(eq=False)
class Row:
    name: str
    kind: str
    settings: dict[str, str]
    inputs: list[str]  # tensors
    outputs: list[str]
    shape: str
    is_custom: bool = False
    is_block: bool = False
    times: int = 1


@dataclass
class Block:
    """A setting that differs between its uses has the value `$name`, and each use gives `name`."""

    name: str
    inputs: list[str]
    rows: list[Row]
    parameters: list[str] = field(default_factory=list)


def fold(rows: list[Row], outputs: list[str], blocks: list[Block]) -> list[Row]:
    """Each row must follow its inputs. New blocks are appended to `blocks`."""
    while (
        len(rows) > _SCREEN_LINES and len(blocks) < _MAX_BLOCKS and (shorter := _extract_block(rows, outputs, blocks))
    ):
        rows = shorter
    return _join_runs(rows, outputs)


def _extract_block(rows: list[Row], outputs: list[str], blocks: list[Block]) -> list[Row] | None:
    for length, starts in _recurring(rows, outputs):
        uses = [rows[start : start + length] for start in starts]
        # Settings that always change together are one parameter.
        parameters: dict[tuple[str, ...], str] = {}
        body = [replace(row, settings=dict(row.settings), shape="") for row in uses[0]]
        for at, row in enumerate(body):
            for setting in row.settings:
                values = tuple(use[at].settings[setting] for use in uses)
                if len(set(values)) > 1:
                    namesakes = sum(taken.rstrip("0123456789") == setting for taken in parameters.values())
                    name = f"{setting}{namesakes + 1}" if namesakes else setting
                    while name in parameters.values():  # a setting's own name may end in a digit
                        name += "_"
                    row.settings[setting] = "$" + parameters.setdefault(values, name)
        if len(parameters) > _MAX_PARAMETERS:
            continue
        name, inputs = f"Block{len(blocks) + 1}", _outer_inputs(body)
        blocks.append(Block(name, inputs, _join_runs(body, body[-1].outputs), list(parameters.values())))
        shorter = list(rows)
        for number, (start, use) in reversed(list(enumerate(zip(starts, uses, strict=True)))):
            settings = {parameter: values[number] for values, parameter in parameters.items()}
            label = _joint_name([row.name for row in use])
            shorter[start : start + length] = [
                Row(label, name, settings, _outer_inputs(use), use[-1].outputs, use[-1].shape, is_block=True)
            ]
        return shorter
    return None


def _recurring(rows: list[Row], outputs: list[str]) -> list[tuple[int, list[int]]]:
    """Stretches of like kinds and wiring that only their last row leaves: length and starts, the best saving first."""
    last_use = {tensor: at for at, row in enumerate(rows) for tensor in row.inputs} | dict.fromkeys(outputs, len(rows))
    needed_until = [max((last_use.get(tensor, 0) for tensor in row.outputs), default=0) for row in rows]
    kinds = [(row.kind, row.is_custom, *row.settings) for row in rows]
    forms: dict[object, int] = {}
    found: dict[tuple[int, int], list[int]] = defaultdict(list)
    for end in range(len(rows)):
        form, numbers = -1, dict[str, int]()
        for start in range(end, max(end - _MAX_BLOCK_LINES, -1), -1):
            row = rows[start]
            if (start < end and needed_until[start] > end) or not row.inputs:
                break
            wiring = tuple(numbers.setdefault(tensor, len(numbers)) for tensor in (*row.outputs, *row.inputs))
            form = forms.setdefault((form, kinds[start], len(row.inputs), wiring), len(forms))
            length = end - start + 1
            starts = found[length, form]
            if not starts or starts[-1] + length <= start:
                starts.append(start)

    def saving(length: int, starts: list[int]) -> int:
        return len(starts) * (length - 1) - length - 2

    worthwhile = [(n, starts) for (n, _), starts in found.items() if n > 2 and saving(n, starts) >= _MIN_SAVING]

    def merit(candidate: tuple[int, list[int]]) -> tuple[float, int]:
        """People cut where one tensor passes, keep a skip connection inside its block, and end on the activation."""
        length, starts = candidate
        inputs = {start: _outer_inputs(rows[start : start + length]) for start in starts}
        closed = [start for start in starts if all(last_use[tensor] < start + length for tensor in inputs[start])]
        return saving(length, starts) * (1 + len(closed) / len(starts)) / len(inputs[starts[0]]) ** 2, starts[0]

    return sorted(worthwhile, key=merit, reverse=True)


def _outer_inputs(rows: list[Row]) -> list[str]:
    made = {tensor for row in rows for tensor in row.outputs}
    return list(dict.fromkeys(tensor for row in rows for tensor in row.inputs if tensor not in made))


def _join_runs(rows: list[Row], outputs: list[str]) -> list[Row]:
    """Equal rows of which each feeds only the next."""
    readers: dict[str, int] = defaultdict(int)
    for tensor in (*outputs, *(tensor for row in rows for tensor in row.inputs)):
        readers[tensor] += 1
    runs: list[list[Row]] = []
    for row in rows:
        last = runs[-1][-1] if runs else None
        is_next = last and len(row.inputs) == len(last.inputs) == 1 and row.inputs == last.outputs
        is_equal = last and (last.kind, last.settings, last.shape) == (row.kind, row.settings, row.shape)
        if is_next and is_equal and readers[row.inputs[0]] == 1:
            runs[-1].append(row)
        else:
            runs.append([row])
    return [
        replace(run[0], name=_joint_name([row.name for row in run]), outputs=run[-1].outputs, times=len(run))
        for run in runs
    ]


def _joint_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    shared = commonprefix(names)  # noqa: RUF071 (these are names, not paths)
    whole_words = shared[: max(shared.rfind("/"), shared.rfind("_")) + 1]
    if whole_words:
        return f"{whole_words}*"
    return f"{names[0].partition(' … ')[0]} … {names[-1].rpartition(' … ')[2].rpartition('/')[2]}"
