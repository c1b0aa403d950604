"""Call a Program many times, and watch the choices that it makes."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from tf2torch.common.dtypes import Array, DType
from tf2torch.frontends.probes.choices import Coverage, Site, data_nodes, find_sites
from tf2torch.frontends.tensorflow.session import Feeds, _session, evaluate
from tf2torch.frontends.tensorflow.state import state_updates
from tf2torch.graph import Function, Node, node_name
from tf2torch.graph.control_flow import take_branches
from tf2torch.importers.tensorflow.graph_def import to_tensorflow
from tf2torch.importers.tensorflow.program import Program, RunFailure, Runner
from tf2torch.importers.tensorflow.runtime import short_message, tensorflow

_WINDOWED = re.compile("Conv[23][Dd]|Pool")
_LEAST_PATIENCE = 10


class Watched(Protocol):
    sites: list[Site]
    is_stateful: bool
    lost_state: list[str]  # variables that the model changes in a way that we cannot repeat

    def call(self, feeds: Feeds, tensors: list[str], coverage: Coverage) -> dict[str, Array]: ...

    def reset(self) -> None: ...


@contextmanager
def watching(program: Program, feeds: Feeds) -> Iterator[Watched]:
    """`feeds` settles the branches that follow from flags and sizes. The program is ours to change."""
    varied = [tensor for tensor, values in feeds.items() if values.ndim]
    if program.runner:
        yield _WatchedRunner(program.runner, program, find_sites(program, varied))
        return
    data = data_nodes(program, varied)
    take_branches(program, lambda test: None if node_name(test) in data else bool(evaluate(program, feeds, [test])[0]))
    program.prune()
    watched = _WatchedSession(program, find_sites(program, varied), varied)
    with _session(watched.nodes, watched.graph) as watched.session:
        yield watched


def values_of(program: Program, feeds: Feeds, tensors: list[str]) -> list[Array]:
    """Just these tensors, from a fresh state."""
    if program.runner is None:
        return evaluate(program, feeds, tensors)
    program.runner.reset()
    values = _WatchedRunner(program.runner, program, []).call(feeds, tensors, Coverage())
    program.runner.reset()
    if missing := [tensor for tensor in tensors if tensor not in values]:
        raise RunFailure(f"The interpreter does not show {missing[0]}.")
    return [values[tensor] for tensor in tensors]


class _WatchedRunner:
    def __init__(self, runner: Runner, program: Program, sites: list[Site]) -> None:
        self._runner, self._program = runner, program
        self.sites, self.is_stateful = sites, runner.is_stateful
        self.lost_state: list[str] = []

    def call(self, feeds: Feeds, tensors: list[str], coverage: Coverage) -> dict[str, Array]:
        sites = [site for site in self.sites if site.function is None]
        operands = {tensor for site in sites for tensor in site.operands}
        wanted, seen = {*tensors, *operands}, dict(feeds)

        def see(tensor: str, values: Array) -> None:
            if tensor in wanted:
                seen[tensor] = np.array(values)

        self._runner.run(feeds, see)
        for tensor in operands - seen.keys():
            if (constant := self._program.constant(tensor)) is not None:
                seen[tensor] = constant
        for site in sites:
            if seen.keys() >= set(site.operands):
                coverage.see(site, [seen[tensor] for tensor in site.operands])
        return {tensor: seen[tensor] for tensor in tensors if tensor in seen}

    def reset(self) -> None:
        self._runner.reset()


class _WatchedSession:
    """Each choice waits for a Python callback that is shown its operands, which works in loops and branches too."""

    session: Any

    def __init__(self, program: Program, sites: list[Site], varied: list[str]) -> None:
        tf = tensorflow()
        self.sites, self._coverage, self._lock = sites, Coverage(), threading.Lock()
        self._updates, self.lost_state = state_updates(program, varied)
        self.is_stateful = bool(self._updates)
        self._callbacks = tf.Graph()  # they live as long as it does
        self._add_watchers(program)
        self.nodes = list(program.nodes.values())
        self.graph = to_tensorflow(program, self.nodes)
        with self.graph.as_default():
            windowed = (node for node in self.nodes if _WINDOWED.search(node.kind) and node.types)
            self._windows = [node.name for node in windowed if 0 in (node.types[0].shape or ())]
            self._setters = {update.variable: self._setter(update.variable) for update in self._updates}
        self._state: dict[Node, Array] = {}
        self._patience = 0.0  # in seconds. The first call has no limit

    def _add_watchers(self, program: Program) -> None:
        bodies: dict[str, Function] = dict(program.called_functions(program.nodes.values()))
        for name in {site.function for site in self.sites if site.function}:
            bodies[name] = bodies[name].copy()  # other sizes share the originals
        program.functions = bodies
        for site in self.sites:
            dtype: DType | None = site.node.attrs.get("T") or site.node.attrs.get("SrcT")
            if dtype is None or dtype.kind not in ("float", "int") or dtype.name.startswith("q"):
                continue
            with self._callbacks.as_default():
                token = tensorflow().compat.v1.py_func(partial(self._see, site), [], []).get_attr("token").decode()
            body = bodies[site.function] if site.function else program
            attrs = {"token": token, "Tin": [dtype] * len(site.operands), "Tout": []}
            watcher = Node(f"{site.node.name}/watcher", "PyFunc", site.operands, attrs, list(site.node.controls))
            body.add(watcher)
            body.nodes[site.node.name] = replace(
                body.nodes[site.node.name], controls=[*body.nodes[site.node.name].controls, watcher.name]
            )

    def _see(self, site: Site, *operands: Array) -> None:
        with self._lock:
            self._coverage.see(site, operands)

    def _setter(self, variable: Node) -> tuple[Any, Any]:
        tf = tensorflow()
        handle = self.graph.get_tensor_by_name(f"{variable.name}:0")
        value = tf.compat.v1.placeholder(variable.attrs["dtype"].name)
        if variable.kind == "VarHandleOp":
            return tf.raw_ops.AssignVariableOp(resource=handle, value=value), value
        return tf.raw_ops.Assign(ref=handle, value=value, validate_shape=False).op, value

    def _set(self, state: Mapping[Node, Array]) -> None:
        for variable, values in state.items():
            assign, placeholder = self._setters[variable]
            self.session.run(assign, {placeholder: values})
        self._state |= state

    def call(self, feeds: Feeds, tensors: list[str], coverage: Coverage) -> dict[str, Array]:
        if self._windows:
            raise RunFailure(f"The input is too small for {self._windows[0]}, whose result is empty.")
        self._coverage = coverage
        wanted = [*tensors, *(update.value for update in self._updates)]
        # A loop that runs until its data settles may never end on a probe.
        limit = tensorflow().compat.v1.RunOptions(timeout_in_ms=round(1000 * self._patience))
        start = time.monotonic()
        try:
            results = dict(zip(wanted, map(np.asarray, self.session.run(wanted, dict(feeds), limit)), strict=True))
        except tensorflow().errors.OpError as error:
            raise RunFailure(f"The model failed: {short_message(error)}") from None
        self._patience = self._patience or _LEAST_PATIENCE + 20 * (time.monotonic() - start)
        self._set({u.variable: u.apply(self._state[u.variable], results[u.value]) for u in self._updates})
        return {tensor: results[tensor] for tensor in tensors}

    def reset(self) -> None:
        self._set({variable: variable.value.read() for variable in self._setters if variable.value})
