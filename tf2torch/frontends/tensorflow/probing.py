"""Run the probes of a recorded model, and add them to its trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property

from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.frontends.probes.choices import Coverage, data_nodes
from tf2torch.frontends.probes.search import Answer, Inputs, change
from tf2torch.frontends.tensorflow.watching import Watched, watching
from tf2torch.frontends.trace import Choice, TraceWriter
from tf2torch.graph import node_name
from tf2torch.graph.op_table import PASSES_THROUGH, SWITCH
from tf2torch.importers.tensorflow.program import Input, Program, RunFailure

_STORED_IN_FULL = 1 << 22  # numbers in a trace, up to which a probe keeps every value and not just its outputs
_SAME = 1e-5


class Prober:
    """Asks the source, at the size of `inputs` or at others that fit `declared`. One session is open at a time."""

    def __init__(
        self,
        build: Callable[[list[Input]], Program],
        inputs: list[Input],
        declared: list[Input],
        recorded: Program,
        writer: TraceWriter,
    ) -> None:
        self._build, self._inputs, self._recorded, self._writer = build, inputs, recorded, writer
        self._tensors = [name for name in writer.names if name not in recorded.inputs.values()]
        self._numbers_of_a_call = writer.numbers
        self._declared, self._stack = declared, ExitStack()
        self._has_same_names = False  # the open program calls its values what the first run called them
        self._open_for: list[Input] | None = None
        self._first: tuple[Inputs, Mapping[str, Array]] | None = None  # its inputs and outputs
        self._program: Program
        self.watched: Watched

    def __enter__(self) -> Prober:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def ask(self, calls: list[Inputs]) -> Answer:
        """Consecutive calls, from a fresh state. Raises RunFailure if the source rejects one."""
        self._open(calls[0])
        self.watched.reset()
        answer = Answer([], [], [], Coverage())
        for inputs in calls:
            self._call(inputs, answer)
        self._first = self._first or (calls[0], answer.outputs[0])
        return answer

    def ask_if_accepted(self, calls: list[Inputs]) -> Answer | None:
        try:
            return self.ask(calls)
        except RunFailure:
            return None

    def keep(self, description: str, answer: Answer, only_warns: bool) -> None:
        self._writer.add_probe(description, answer.values, only_warns, answer.floors)

    def _open(self, inputs: Inputs) -> None:
        sized = [wanted._replace(shape=inputs[wanted.name].shape) for wanted in self._inputs]
        if self._open_for == sized or (self._open_for == self._declared and sized != self._inputs):
            return
        self._stack.close()  # first, since an open session switches eager execution off
        self._open_for = None
        shared = None if sized == self._inputs else self._for_any_size
        self._program = shared.copy() if shared else self._build(sized)
        feeds = {self._program.inputs[name]: values for name, values in inputs.items()}
        self.watched = self._stack.enter_context(watching(self._program, feeds))
        self._has_same_names = self._data_path(self._program) == self._data_path(self._recorded)
        self._open_for = self._declared if shared else sized
        if shared and not self._repeats_first_call():
            self._for_any_size = self._open_for = None
            self._open(inputs)

    def _repeats_first_call(self) -> bool:
        """A model that is traced without its sizes may be another one, as with Keras 3's TimeDistributed."""
        assert self._first is not None
        answer = Answer([], [], [], Coverage())
        self.watched.reset()
        try:
            self._call(self._first[0], answer)
        except RunFailure:
            return False
        return all(change(values, answer.outputs[0][name]) <= _SAME for name, values in self._first[1].items())

    @cached_property
    def _for_any_size(self) -> Program | None:
        """One build for all other sizes saves much time. Some models cannot be traced without their sizes."""
        if self._recorded.runner:
            return None
        try:
            program = self._build(self._declared)
        except Tf2TorchError:
            return None
        # TF1's branches are settled when a session opens, perhaps by a size.
        # Keras 3's TimeDistributed vectorises a free length, and then gives other values than it does when called.
        return None if any(node.kind in SWITCH or "/pfor/" in node.name for node in program.nodes.values()) else program

    def _data_path(self, program: Program) -> dict[str, str]:
        """The kind of each node whose values are recorded, or that works on the data."""
        needed = {node.name for node in program.upstream(program.outputs[name] for name in self._recorded.outputs)}
        names = (data_nodes(program, program.inputs.values()) & needed) | set(map(node_name, self._tensors))
        nodes = (program.nodes[name] for name in names if name in program.nodes)
        return {node.name: node.kind for node in nodes if node.kind not in PASSES_THROUGH and node.kind != "PyFunc"}

    def _call(self, inputs: Inputs, answer: Answer) -> None:
        program, recorded = self._program, self._recorded
        inputs = {w.name: w.grid.nearest(inputs[w.name]) if w.grid else inputs[w.name] for w in self._inputs}
        ends = {name: program.outputs[name] for name in recorded.outputs}
        has_room = self._writer.numbers + self._numbers_of_a_call <= _STORED_IN_FULL
        between = self._tensors if has_room and self._has_same_names else []
        feeds = {program.inputs[name]: values for name, values in inputs.items()}
        found = self.watched.call(feeds, [*ends.values(), *between], answer.coverage)
        outputs = {name: found[tensor] for name, tensor in ends.items()}
        stored: dict[str, Array] = {tensor: found[tensor] for tensor in between if tensor in found}
        stored |= {recorded.inputs[name]: values for name, values in inputs.items()}
        stored |= {recorded.outputs[name]: values for name, values in outputs.items()}
        floors: Mapping[str, float] = program.runner.output_floors if program.runner else {}
        answer.outputs.append(outputs)
        answer.values.append(stored)
        answer.floors.append({name: floors[tensor] for name, tensor in ends.items() if tensor in floors})

    def untested(self) -> list[Choice]:
        """What no probe can reach, or be seen to reach. Ask after the first call."""
        lost = [Choice(name, "the state", ["fresh"], ["carried from call to call"]) for name in self.watched.lost_state]
        if self._program.runner is None:
            return lost
        hidden = dict.fromkeys(site.op for site in self.watched.sites if site.function)
        return [Choice(op, "a choice that the interpreter does not show", [], ["either side"]) for op in hidden]
