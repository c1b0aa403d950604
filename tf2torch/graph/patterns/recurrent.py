"""Loops that run recurrent cells over a sequence, as Keras and `tf.nn.dynamic_rnn` write them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from tf2torch.common.dtypes import DTYPES, DType
from tf2torch.graph.core import Layer, Node, Operand, PartialShape, TensorType, node_name
from tf2torch.graph.patterns.cells import Cell, find_cell, index_taken
from tf2torch.graph.patterns.loops import Loop
from tf2torch.graph.patterns.matching import Match, Matcher
from tf2torch.graph.patterns.rewriting import Rewriter
from tf2torch.graph.patterns.values import FROM_VARIABLE, TRIALS, stored

_READ = (
    "TensorListGetItem(TensorListFromTensor(steps, _), time, _)"
    " | TensorArrayRead(array, time, TensorArrayScatter(array, order, steps, _))"
    " | (gather := Gather(steps, time, 0))"
)
_WRITE = "TensorListSetItem(list, (last := 0) | time, value) | TensorArrayWrite(array, (last := 0) | time, value, list)"
# TFLite has no lists, and writes a row of a tensor by joining it with the rows before and after.
_WRITE_ROW = (
    "Concat(Slice(list, origin, Concat(Reshape(time, _), rest, 0)), (row := Reshape(value, _) | ExpandDims(value, 0)),"
    " Slice(list, Concat(Reshape(time + 1, _), corner, 0), all), 0)"
)
_MASKED = "Select(Tile(mask, _) | mask, new, old)"
_FINISHED = "Select(GreaterEqual(time, lengths), old, new)"  # TF1's `sequence_length`


class _Misfit(Exception):
    """The loop does something that no recurrent layer does."""


def lift_loop(loop: Loop, rewriter: Rewriter) -> None:
    try:
        found = _Recurrence(loop, rewriter)
        nodes, aliases = found.replacement()
    except _Misfit:
        return
    if rewriter.replace(nodes, aliases, [*loop.members, *found.absorbed]):
        loop.ops.carry_sizes(aliases)


def _require(condition: object) -> None:
    if not condition:
        raise _Misfit


class _Recurrence:
    """Reads the loop's variables as counters, states, a list of outputs and, under a mask, the last output."""

    def __init__(self, loop: Loop, rewriter: Rewriter) -> None:
        self.loop, self.ops, self.rewriter, self.variables = loop, loop.ops, rewriter, loop.variables
        self.absorbed: list[str] = []  # ops after the loop that only fetch its results
        self.counters = [tensor for tensor in self.variables if self._counts(tensor)]
        self.steps: dict[str, str] = {}  # the next value of each state, where it is not masked
        self.masks: dict[str, str] = {}
        self.lengths = ""  # of the sequences, where those take the place of a mask
        self.writes = {}
        for tensor, variable in self.variables.items():
            if write := self.ops.first(_WRITE, variable.next, {"list": tensor}) or self._row_write(tensor):
                self.writes[tensor] = write
            elif (found := self._masked(variable.next)) and (found["old"] == tensor or self._holds_output(tensor)):
                self.lengths = found.get("lengths", self.lengths)
                self.steps[tensor], self.masks[tensor] = found["new"], found["mask"]
            elif tensor not in self.counters:
                self.steps[tensor] = variable.next
        self.sequence, self.cells = self._find_cells()
        self.x, self.is_time_major, self.go_backwards = self._source(self.sequence)
        _require(self._runs_over_sequence(loop.condition))

    def _counts(self, tensor: str) -> bool:
        variable = self.variables[tensor]
        return self.ops.scalar(variable.initial) == 0 and bool(self.ops.first("i + 1", variable.next, {"i": tensor}))

    def _row_write(self, tensor: str) -> Match | None:
        ops, variable = self.ops, self.variables[tensor]
        if found := ops.first(_WRITE_ROW, variable.next, {"list": tensor}):
            bounds = [ops.integers(found[name]) for name in ("origin", "rest", "corner", "all")]
            fits = bounds == [[0, 0, 0], [-1, -1], [0, 0], [-1, -1, -1]]
        else:  # a list with one place
            found = ops.first("(row := Reshape(value, _) | ExpandDims(value, 0))", variable.next)
            fits = ops.fixed_shape(variable.initial)[:1] == (1,)
            found = {**found, "last": ""} if found else None
        is_row = found and ops.fixed_shape(found["row"]) == (1, *ops.fixed_shape(found["value"]))
        return found if fits and is_row and ops.rank(variable.initial) == 3 else None

    def _masked(self, tensor: str) -> Match:
        """The `new` value, the `old` one that stands where the `mask` is off, and any `lengths` that are the mask."""
        found = self.ops.first(_FINISHED, tensor)
        if not found:
            return self.ops.first(_MASKED, tensor) or {}
        picks_rows = self.ops.node(tensor).kind == "Select" and self.ops.rank(found["lengths"]) == 1
        is_given = node_name(found["lengths"]) not in self.loop.body
        return {**found, "mask": found["lengths"]} if picks_rows and is_given and found["time"] in self.counters else {}

    def _read(self, element: str) -> str:
        """The time-major tensor of which it is the present step, or else nothing."""
        found = self.ops.first(_READ, element)
        if not found or found["time"] not in self.counters:
            return ""
        if "gather" in found and (self.ops.rank(found["steps"]) != 3 or node_name(found["steps"]) in self.loop.body):
            return ""
        return found["steps"] if "order" not in found or self._is_every_step(found["order"], found["steps"]) else ""

    def _is_length(self, tensor: str, sequence: str) -> bool:
        if found := self.ops.first("Max(length, _)", tensor):  # of a number, in Keras 3
            tensor = found["length"]
        lengths = (self.ops.shape(sequence, trial)[:1] for trial in TRIALS)
        return all(self.ops.integers(tensor, trial) == length for trial, length in enumerate(lengths))

    def _is_every_step(self, order: str, sequence: str) -> bool:
        found = self.ops.first("Range(0, length, 1)", order)
        if found and self._is_length(found["length"], sequence):
            return True
        length = (self.ops.sizes(sequence) or [""])[0]
        return isinstance(length, int) and self.ops.integers(order) == list(range(length))

    def _find_cells(self) -> tuple[str, list[Cell]]:
        """The time-major sequence, and the stack of cells that reads it."""
        states = {tensor: step for tensor, step in self.steps.items() if not self._holds_output(tensor)}
        for element in (f"{name}:0" for name in self.loop.body):
            if not (sequence := self._read(element)):
                continue
            cells, left, x = [], dict(states), element
            while cell := find_cell(self.ops, x, left):
                cells.append(cell)
                left, x = {tensor: step for tensor, step in left.items() if tensor not in cell.states}, cell.results[0]
            if cells and all(step == x for step in left.values()):
                return sequence, cells
        raise _Misfit

    def _holds_output(self, tensor: str) -> bool:
        """Whether it is the output that is zeroed where the mask is off."""
        return self.ops.first("Select(_, _, ZerosLike(_))", self.variables[tensor].next) is not None

    def _source(self, sequence: str) -> tuple[str, bool, bool]:
        """The tensor from which the sequence was made, whether that is time-major, and whether it was reversed."""
        found = self.ops.first("Reverse(x, 0)", sequence)
        source = found["x"] if found else sequence
        is_swapped = self._swaps_time(self.ops.node(source))
        return self.ops.node(source).inputs[0] if is_swapped else source, not is_swapped, bool(found)

    def _swaps_time(self, node: Node) -> bool:
        return node.kind == "Transpose" and self.ops.integers(node.inputs[1]) == [1, 0, 2]

    def _runs_over_sequence(self, condition: str) -> bool:
        if both := self.ops.first("LogicalAnd(a, b)", condition):
            return self._runs_over_sequence(both["a"]) and self._runs_over_sequence(both["b"])
        found = self.ops.first("Less(time, limit)", condition)
        if not found or found["time"] not in self.counters:
            return False
        # It may stop after the longest sequence, since the rest of the list is zeros.
        longest = "Minimum(limit, Maximum(1, Max(lengths, _)))"
        found = self.ops.first(longest, found["limit"], {"lengths": self.lengths}) or found
        return self._is_length(found["limit"], self.sequence)

    def _mask(self, nodes: list[Node]) -> str:
        """The mask of shape (batch, time) that holds back every state, or nothing. New ops are added to `nodes`."""
        if not self.masks:
            return ""
        _require(self.masks.keys() == self.steps.keys() and len(set(self.masks.values())) == 1)
        if self.lengths:
            _require(not self.go_backwards)
            return self._mask_of_lengths(nodes)
        _require(sequence := self._read(next(iter(self.masks.values()))))
        source, is_time_major, is_reversed = self._source(sequence)
        found = self.ops.first("ExpandDims(mask, -1 | 2)", source) or {}
        if not found and (found := self.ops.first("Reshape(mask, _)", source) or {}):
            _require(self.ops.rank(found["mask"]) == 2)
            _require(self.ops.reshapes(source, found["mask"], lambda shape: [*shape, 1]))
        _require(found and is_reversed == self.go_backwards)
        if not is_time_major:
            return found["mask"]
        nodes += self._swapped(found["mask"], "mask", self.ops.type_of(found["mask"]), rank=2)
        return nodes[-1].outputs[0]

    def _mask_of_lengths(self, nodes: list[Node]) -> str:
        dtype, (batch, time) = DTYPES[self.ops.graph.type_of(self.lengths).dtype], self._batch_and_time()

        def add(name: str, kind: str, inputs: list[str], shape: PartialShape, **attrs: object) -> str:
            types = [TensorType("bool" if kind == "Less" else dtype.name, shape)]
            nodes.append(Node(f"{self.loop.name}/mask/{name}", kind, inputs, attrs, types=types))
            return nodes[-1].outputs[0]

        def constant(name: str, values: object) -> str:
            nodes.append(self._constant(f"mask/{name}", values, dtype))
            return nodes[-1].outputs[0]

        if time is None:
            data = DTYPES[self.ops.graph.type_of(self.x).dtype]
            shape = add("shape", "Shape", [self.x], (3,), T=data, out_type=dtype)
            operands = [shape, constant("time_axis", 0 if self.is_time_major else 1), constant("axis", 0)]
            count = add("count", "GatherV2", operands, (), Tparams=dtype, Tindices=dtype, Taxis=dtype, batch_dims=0)
        else:
            count = constant("count", time)
        steps = add("steps", "Range", [constant("start", 0), count, constant("step", 1)], (time,), Tidx=dtype)
        column = add(
            "lengths", "Reshape", [self.lengths, constant("column", [-1, 1])], (batch, 1), T=dtype, Tshape=dtype
        )
        return add("Less", "Less", [steps, column], (batch, time), T=dtype)

    def _batch_and_time(self) -> tuple[int | None, int | None]:
        first, second = (*(self.ops.type_of(self.x).shape or ()), None, None)[:2]
        return (second, first) if self.is_time_major else (first, second)

    def _zeroes_masked_output(self, value: str) -> bool:
        """How the value that goes into the list follows from the top cell's output."""
        output = self.cells[-1].results[0]
        if not self.masks:
            _require(value == output)
            return False
        found = self._masked(value)
        _require(found and found["new"] == output and found["mask"] in self.masks.values())
        if _is_zero(self.ops, found["old"]):
            return True
        # Otherwise it repeats the output before, which starts as zeros.
        _require(not self.lengths)
        before = self.variables.get(found["old"])
        _require(before and _is_zero(self.ops, before.initial) and not self._holds_output(found["old"]))
        _require(self.steps.get(found["old"]) == output)
        return False

    def _fetches(self) -> Iterator[tuple[str, str]]:
        """The tensors after the loop that hold its outputs, each as `last`, `sequence` or `time_major`."""
        for tensor, write in self.writes.items():
            final, keeps_last = self.variables[tensor].final, "last" in write
            _require(not self.lengths if keeps_last else write["time"] in self.counters)
            if "row" in write:
                places = self.ops.fixed_shape(self.variables[tensor].initial)[:1]
                _require(not self.lengths and (keeps_last or places == (self.ops.sizes(self.sequence) or ())[:1]))
                yield from self._uses(final, keeps_last) if final and self.rewriter.is_used(final) else []
                continue
            for reader in self.rewriter.readers(final) if final else []:
                fetched = f"{reader.name}:0"
                if reader.kind == "TensorArraySizeV3":
                    continue
                if found := self.ops.first(
                    "TensorArrayRead(array, time - 1, _)", fetched, {"array": write.get("array", "")}
                ):
                    _require(not keeps_last and found["time"] in (self.variables[c].final for c in self.counters))
                    _require(not self.lengths)
                    yield fetched, "last"
                    continue
                _require(self._is_stacked(fetched, self.variables[tensor].initial, keeps_last))
                uses = dict(self._uses(fetched, keeps_last))
                if fetched not in uses:
                    self.absorbed.append(reader.name)
                yield from uses.items()

    def _uses(self, stacked: str, keeps_last: bool) -> Iterator[tuple[str, str]]:
        """What the model takes from the stacked outputs."""
        users = self.rewriter.readers(stacked)
        roles = [self._role(user) for user in users]
        _require(not keeps_last or (set(roles) == {"last"} and not self.rewriter.is_output(stacked)))
        if "" in roles or self.rewriter.is_output(stacked):
            yield stacked, "time_major"
        else:
            yield from ((f"{user.name}:0", role) for user, role in zip(users, roles, strict=True))

    def _role(self, user: Node) -> str:
        if self._swaps_time(user):
            return "sequence"
        first, *rest = index_taken(self.ops, f"{user.name}:0") or [None]
        sizes = (self.ops.sizes(user.inputs[0]) or ())[1:]
        # TFLite spells out the axes that are taken whole.
        is_whole = all(
            isinstance(part, slice) and part.start in (None, 0) and part.stop in (None, size) and part.step == 1
            for part, size in zip_longest(rest, sizes[: len(rest)])
        )
        return "last" if first == -1 and is_whole and not self.lengths else ""

    def _is_stacked(self, fetched: str, empty: str, keeps_last: bool) -> bool:
        """Whether it is the whole list, and the list has just one place for each output."""
        node = self.ops.node(empty)
        size = {"TensorListReserve": node.inputs[1:], "TensorArrayV3": node.inputs}.get(node.kind)
        if not size or not (self.ops.scalar(size[0]) == 1 if keeps_last else self._is_length(size[0], self.sequence)):
            return False
        if found := self.ops.first("TensorArrayGather(_, order, _)", fetched):
            is_whole = self.ops.first("Range(0, TensorArraySize(_, _), 1)", found["order"]) is not None
            return is_whole or self._is_every_step(found["order"], self.sequence)
        return self.ops.kind(fetched) == "TensorListStack"

    def replacement(self) -> tuple[list[Node], dict[str, str]]:
        """The new nodes, and the tensors that they replace."""
        nodes: list[Node] = []
        fetches, mask = dict(self._fetches()), self._mask(nodes)
        _require(len(self.writes) <= 1)
        zeroes = any(self._zeroes_masked_output(write["value"]) for write in self.writes.values() if fetches)
        batch, time = self._batch_and_time()
        x = self.x
        aliases: dict[str, str] = {}
        if self.is_time_major:
            nodes += self._swapped(x, "batch_major", self.ops.graph.type_of(x))
            x = nodes[-1].outputs[0]
        for cell in self.cells:
            layer, is_top = cell.layer, cell is self.cells[-1]
            if mask and self.go_backwards and len(self.cells) > 1 and cell is self.cells[1]:
                # The first layer gave its outputs in reverse.
                axis = self._constant("mask/time_axis", [1], DTYPES["int32"])
                attrs = {"T": DTYPES["bool"], "Tidx": DTYPES["int32"]}
                name, types = f"{self.loop.name}/mask/reversed", [TensorType("bool", (batch, time))]
                nodes += [axis, Node(name, "ReverseV2", [mask, *axis.outputs], attrs, types=types)]
                mask = nodes[-1].outputs[0]
            finals = [self.variables[state].final for state in cell.states]
            return_sequences = not is_top or bool(set(fetches.values()) - {"last"})
            needs_last = is_top and return_sequences and "last" in fetches.values()
            return_state = needs_last or any(final and self.rewriter.is_used(final) for final in finals)
            layer.attrs = {
                **layer.attrs,
                "return_sequences": return_sequences,
                "return_state": return_state,
                "go_backwards": self.go_backwards and cell is self.cells[0],
                "zero_output_for_mask": zeroes,
            }
            state = TensorType(self.ops.graph.type_of(cell.results[0]).dtype, (batch, layer.attrs["units"]))
            output = state._replace(shape=(batch, time, layer.attrs["units"])) if return_sequences else state
            layer.name = f"{self.loop.name}#{len(nodes)}"
            layer.types = [output, *[state] * len(finals)] if return_state else [output]
            initial = [self.variables[state].initial for state in cell.states]
            _call(layer, x, mask, [] if all(_is_zero(self.ops, tensor) for tensor in initial) else initial)
            _require(not (needs_last and mask and (zeroes or "initial_state" in layer.kwargs)))
            aliases |= {final: tensor for final, tensor in zip(finals, layer.outputs[1:], strict=False) if final}
            nodes.append(layer)
            x = layer.outputs[0]
        top = nodes[-1]
        for tensor, role in fetches.items():
            aliases[tensor] = top.outputs[1] if role == "last" and top.attrs["return_sequences"] else x
            if role == "time_major":
                nodes += self._swapped(x, f"time_major_{len(nodes)}", top.types[0])
                aliases[tensor] = nodes[-1].outputs[0]
        return nodes, aliases

    def _constant(self, name: str, values: object, dtype: DType) -> Node:
        value = stored(f"{self.loop.name}/{name}", np.array(values), dtype)
        return Node(value.path, "Const", [], {"dtype": dtype}, types=[TensorType(dtype.name, value.shape)], value=value)

    def _swapped(self, tensor: str, name: str, given: TensorType, rank: int = 3) -> list[Node]:
        """New ops that swap the time and batch axes."""
        order = self._constant(f"{name}/order", [1, 0, 2][:rank], DTYPES["int32"])
        shape = (given.shape[1], given.shape[0], *given.shape[2:]) if given.shape else None
        attrs, types = {"T": DTYPES[given.dtype], "Tperm": DTYPES["int32"]}, [given._replace(shape=shape)]
        return [order, Node(f"{self.loop.name}/{name}", "Transpose", [tensor, *order.outputs], attrs, types=types)]


def _call(layer: Layer, x: str, mask: str, initial_state: list[str]) -> None:
    layer.inputs = [x, *initial_state]
    if initial_state:
        layer.kwargs["initial_state"] = [Operand(at) for at in range(1, len(layer.inputs))]
    if mask:
        layer.kwargs["mask"] = Operand(len(layer.inputs))
        layer.inputs.append(mask)
    if layer.kwargs:
        layer.args = [Operand(0)]


def _is_zero(ops: Matcher, tensor: str) -> bool:
    while ops.kind(tensor) in ("Tile", "ExpandDims", "Sum"):
        tensor = ops.node(tensor).inputs[0]
    node = ops.node(tensor)
    if node.kind == "Const" and node.value and not node.attrs.get(FROM_VARIABLE):  # frozen zeros look like weights
        return not node.value.read().any()
    return ops.first("ZerosLike(_) | Fill(_, 0)", tensor) is not None
