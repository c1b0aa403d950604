"""Run a Program in a TF1 session, and hand each value to the trace as soon as it exists."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tf2torch.common.dtypes import Array
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import some
from tf2torch.frontends.trace import TraceWriter
from tf2torch.graph import Graph, Node, node_name
from tf2torch.graph.control_flow import take_branches
from tf2torch.graph.dataflow import Dataflow, DataOp
from tf2torch.graph.op_table import RANDOM, TABLE_KEYS, TABLE_VALUES, VARIABLE
from tf2torch.importers.tensorflow.graph_def import to_tensorflow
from tf2torch.importers.tensorflow.program import Program, RunFailure, Runner
from tf2torch.importers.tensorflow.runtime import short_message, tensorflow

Feeds = Mapping[str, Array]  # by tensor
ALL_OUTPUTS_ARE_RANDOM = "The model samples at random, so every output differs from run to run."
_WINDOWED = re.compile("Conv[23][Dd]|Pool")


def run(program: Program, feeds: Feeds, writer: TraceWriter) -> list[DataOp]:
    """Returns the ops that worked on the data. The program is left with just what ran, and the recorded outputs."""
    if program.runner:
        return _run_elsewhere(program, program.runner, feeds, writer)
    take_branches(program, lambda predicate: bool(evaluate(program, feeds, [predicate])[0]))
    if dead := [name for name, tensor in program.outputs.items() if node_name(tensor) not in program.nodes]:
        raise Tf2TorchError(f"{some(dead)} lies in a branch that this input does not take. Pass another --input.")
    program.prune()
    nodes = list(program.nodes.values())
    graph = to_tensorflow(program, nodes)
    flow = Dataflow(program)
    outputs = _array_outputs(program, flow)
    lock, failures, sizes = threading.Lock(), [], {name: values.size for name, values in feeds.items()}

    def save(name: str, values: Array) -> None:
        try:
            with lock:
                sizes[name] = np.size(values)
                writer.add(name, np.asarray(values))
        except OSError as error:  # TensorFlow would wrap it, and a full disk would pass for a wrong input
            failures.append(error)

    for name, values in feeds.items():
        writer.add(name, values)
    wanted = dict.fromkeys(
        [*filter(flow.is_array, (tensor for op in flow.ops for tensor in op.outputs)), *outputs.values()]
    )
    with graph.as_default():
        py_func = tensorflow().compat.v1.py_func
        saves = {t: py_func(partial(save, t), [graph.get_tensor_by_name(t)], []) for t in wanted if t not in feeds}
    # Without this wait the computation runs ahead of the disk, and every activation stays in memory.
    for op in flow.ops:
        if waits := [saves[tensor] for tensor in dict.fromkeys(op.inputs) if tensor in saves]:
            for entry in op.entries:
                graph.get_operation_by_name(entry)._add_control_inputs(waits)
    with _session(nodes, graph) as session:
        session.run(list(saves.values()), dict(feeds))
    if failures:
        raise failures[0]
    for op in flow.ops:
        # A window larger than its input can give an empty result rather than an error.
        if _WINDOWED.search(op.kind) and sizes.get(op.outputs[0]) == 0 and all(map(sizes.get, op.inputs)):
            raise RunFailure(f"The input is too small for {op.name}, whose result is empty.")
    program.outputs = outputs
    program.prune()
    if _is_all_noise(program, feeds):
        program.notes.append(ALL_OUTPUTS_ARE_RANDOM)
    return flow.ops


def _is_all_noise(program: Program, feeds: Feeds) -> bool:
    """Dropout that keeps everything also draws random numbers, so see whether other draws change the outputs."""
    drawn = [node for node in program.nodes.values() if node.kind in RANDOM]
    reached, outputs = program.downstream(node.name for node in drawn), list(program.outputs.values())
    if not reached.issuperset(map(node_name, outputs)):
        return False
    if any(node.kind.startswith("Stateless") for node in drawn):  # Keras 3 draws these only where they count
        return True
    other = program.copy()
    for node in drawn:
        other.nodes[node.name].attrs = {**node.attrs, "seed": node.attrs.get("seed", 0) + 1, "seed2": 1}
    pairs = zip(evaluate(program, feeds, outputs), evaluate(other, feeds, outputs), strict=True)
    return not any(a.shape == b.shape and np.allclose(a, b, rtol=1e-4, equal_nan=True) for a, b in pairs)


def _run_elsewhere(program: Program, runner: Runner, feeds: Feeds, writer: TraceWriter) -> list[DataOp]:
    flow = Dataflow(program)
    program.outputs = _array_outputs(program, flow)
    program.prune()
    wanted = {*(tensor for op in flow.ops for tensor in op.outputs), *program.outputs.values()} - feeds.keys()

    def save(name: str, values: Array) -> None:
        if name in wanted:
            writer.add(name, values)

    for name, values in feeds.items():
        writer.add(name, values)
    runner.reset()
    runner.run(feeds, save)
    return flow.ops


def _array_outputs(program: Program, flow: Dataflow) -> dict[str, str]:
    outputs = {name: flow.value_of(tensor) for name, tensor in program.outputs.items() if flow.is_array(tensor)}
    if not outputs:
        raise Tf2TorchError("No output of the model is an array of numbers. Pass --signature or --output-tensor.")
    if left_out := [name for name in program.outputs if name not in outputs]:
        program.notes.append(f"The output {some(left_out)} holds no numbers, and was not recorded.")
    return outputs


def evaluate(graph: Graph, feeds: Feeds, tensors: list[str]) -> list[Array]:
    """Just these tensors, with nothing recorded."""
    nodes = graph.upstream([*feeds, *tensors])
    with _session(nodes, to_tensorflow(graph, nodes)) as session:
        return list(session.run(tensors, dict(feeds)))


@contextmanager
def _session(nodes: list[Node], graph: Any) -> Iterator[Any]:
    tf = tensorflow()
    v1, loads, tables = tf.compat.v1, [], []
    with graph.as_default():
        for node in nodes:
            if node.kind in VARIABLE:
                handle, dtype = graph.get_tensor_by_name(f"{node.name}:0"), node.attrs["dtype"].name
                value = v1.placeholder(dtype)
                if node.kind == "VarHandleOp":
                    assign = tf.raw_ops.AssignVariableOp(resource=handle, value=value)
                else:
                    assign = tf.raw_ops.Assign(ref=handle, value=value, validate_shape=False).op
                loads.append((assign, value, node.value))
            elif TABLE_KEYS in node.attrs:
                keys, values = (v1.placeholder(node.attrs[name].dtype.name) for name in (TABLE_KEYS, TABLE_VALUES))
                fill = tf.raw_ops.LookupTableImportV2 if node.kind.endswith("V2") else tf.raw_ops.LookupTableImport
                filling = fill(table_handle=graph.get_tensor_by_name(f"{node.name}:0"), keys=keys, values=values)
                tables.append((filling, {keys: node.attrs[TABLE_KEYS].read(), values: node.attrs[TABLE_VALUES].read()}))
    config = v1.ConfigProto(device_count={"GPU": 0})  # a GPU would round to TF32
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # it would fold and fuse what we look at
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    config.graph_options.place_pruned_graph = True
    try:
        with v1.Session(graph=graph, config=config) as session:
            for batch in _batches(loads):
                session.run([assign for assign, _, _ in batch], {value: held.read() for _, value, held in batch})
            for filling, entries in tables:
                session.run(filling, entries)
            yield session
    except tf.errors.OpError as error:
        if "No OpKernel was registered to support Op 'CudnnRNN" in error.message:
            raise Tf2TorchError(
                "The graph holds a CudnnRNN op, which runs only on a GPU, and models are recorded on the CPU. "
                "Name the model's .h5 file, or pass --tf-model SPEC with code that builds it."
            ) from None
        where = f" at {error.node_def.name}" if error.node_def else ""
        raise RunFailure(f"The model failed{where}: {short_message(error)}") from None


def _batches(loads: list[Any], numbers: int = 1 << 25) -> Iterator[list[Any]]:
    """Each run has a fixed cost, and one run for all would hold every weight twice."""
    batch, size = [], 0
    for load in loads:
        batch.append(load)
        size += int(np.prod(load[2].shape))
        if size >= numbers or load is loads[-1]:
            yield batch
            batch, size = [], 0
