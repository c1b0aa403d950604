"""Run the probes of a recorded model, and add them to its trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from tf2torch.common.dtypes import Array
from tf2torch.frontends.probes.choices import Coverage
from tf2torch.frontends.probes.search import Answer, Inputs
from tf2torch.frontends.tensorflow.watching import Watched, watching
from tf2torch.frontends.trace import Choice, TraceWriter
from tf2torch.importers.tensorflow.program import Input, Program, RunFailure

_STORED_IN_FULL = 1 << 22  # numbers in a trace, up to which a probe keeps every value and not just its outputs


class Prober:
    """Asks the source, which is built again for each size of input. Only one such build is open at a time."""

    def __init__(
        self, build: Callable[[list[Input]], Program], inputs: list[Input], recorded: Program, writer: TraceWriter
    ) -> None:
        self._build, self._inputs, self._recorded, self._writer = build, inputs, recorded, writer
        self._tensors = [name for name in writer.names if name not in recorded.inputs.values()]
        self._numbers_of_a_call = writer.numbers
        self._stack = ExitStack()
        self._open_for: list[Input] | None = None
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
        if sized != self._open_for:
            self._stack.close()
            self._open_for, self._program = None, self._build(sized)
            feeds = {self._program.inputs[name]: values for name, values in inputs.items()}
            self.watched = self._stack.enter_context(watching(self._program, feeds))
            self._open_for = sized

    def _call(self, inputs: Inputs, answer: Answer) -> None:
        program, recorded = self._program, self._recorded
        inputs = {w.name: w.grid.nearest(inputs[w.name]) if w.grid else inputs[w.name] for w in self._inputs}
        ends = {name: program.outputs[name] for name in recorded.outputs}
        between = self._tensors if self._can_store_in_full() else []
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

    def _can_store_in_full(self) -> bool:
        """There is room, and the values have the names that they had in the first run."""
        if self._writer.numbers + self._numbers_of_a_call > _STORED_IN_FULL:
            return False
        nodes = self._program.nodes
        return all(name in nodes and nodes[name].kind == node.kind for name, node in self._recorded.nodes.items())

    def untested(self) -> list[Choice]:
        """What no probe can reach, or be seen to reach. Ask after the first call."""
        lost = [Choice(name, "the state", ["fresh"], ["carried from call to call"]) for name in self.watched.lost_state]
        if self._program.runner is None:
            return lost
        hidden = dict.fromkeys(site.op for site in self.watched.sites if site.function)
        return [Choice(op, "a choice that the interpreter does not show", [], ["either side"]) for op in hidden]
