"""A TensorFlow model as an op graph that can be run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.common.boxes import Shape
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import did_you_mean, nearest, some
from tf2torch.graph import Graph, Node, PartialShape, node_name, tensor_name
from tf2torch.graph.control_flow import drop_side_effects, inline_calls
from tf2torch.graph.op_table import ASSIGNS, CONSTANT
from tf2torch.readers.storage import computed


class RunFailure(Tf2TorchError):
    """The model rejected its input. One of another size may do."""


class Grid(NamedTuple):
    """The floats that a quantised tensor can hold. A stored integer `q` stands for `scale * (q - zero_point)`."""

    dtype: str
    scale: float
    zero_point: int

    def encode(self, values: Array) -> Array:
        limits = np.iinfo(self.dtype)
        stored: Array = np.clip(np.rint(values / self.scale) + self.zero_point, limits.min, limits.max)
        return stored.astype(self.dtype)

    def decode(self, stored: Array) -> Array:
        return np.asarray(self.scale * (stored.astype("float64") - self.zero_point), "float32")

    def nearest(self, values: Array) -> Array:
        return self.decode(self.encode(values))


class Input(NamedTuple):
    name: str
    dtype: str
    shape: PartialShape | None  # None if even the rank is unknown
    grid: Grid | None = None  # of a float input that the source takes as quantised integers


class Runner(Protocol):
    """Runs a program in place of a TensorFlow session."""

    is_stateful: bool
    tensorflow_ops: set[str]  # those that it would hand to TensorFlow, needed or not
    # What quantisation did to each output in the last run, as a relative L2 error by tensor. A float model has none.
    # The values before the outputs are those of the model without quantisation, so they need no floor.
    output_floors: dict[str, float]

    def run(self, feeds: Mapping[str, Array], see: Callable[[str, Array], None]) -> None:
        """One call, fed by tensor, that shows each value on the data path. Raises RunFailure if it is rejected."""

    def reset(self) -> None:
        """Go back to the initial state."""


@dataclass
class Program(Graph):
    runner: Runner | None = None  # if it has one, its nodes have their types and are not for a session
    layer_settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the path of a weight
    node_notes: dict[str, str] = field(default_factory=dict)  # these matter only if their node is needed
    dropouts: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)  # by the Identity that each left
    trusted: bool = False  # it came from the user's own code, not from a file
    traced: Any = None  # the graph of a live model, which keeps its Python callbacks alive
    with_effects: Graph | None = None  # as it was before its assignments were dropped, if it has any

    def flatten(self) -> None:
        inline_calls(self)
        if any(node.kind in ASSIGNS for node in self.nodes.values()):
            self.with_effects = Graph(self.copy().nodes)
        self.node_notes |= drop_side_effects(self)

    def all_notes(self) -> list[str]:
        needed = (note for name, note in self.node_notes.items() if name in self.nodes)
        return list(dict.fromkeys([*self.notes, *needed]))

    def feed(self, described: Input) -> str:
        return self.add_input(described.name, DTYPES[described.dtype], described.shape)

    def add_array(self, name: str, values: Array, dtype: DType) -> str:
        return self.add_constant(computed(name, values.shape, dtype, lambda: values))

    def add_state(self, name: str, dtype: DType, shape: Shape) -> Node:
        """A variable that holds zeros until it is linked."""
        return self.add_variable(computed(name, shape, dtype, lambda: np.zeros(shape, dtype.numpy)))

    def add_table(self) -> Node:
        """Stands for a resource that serves lookups. It has no entries yet."""
        attrs = {"key_dtype": DTYPES["string"], "value_dtype": DTYPES["int64"]}
        return self.add(Node("table", "HashTableV2", attrs=attrs))

    def choose_outputs(self, names: list[str]) -> None:
        """A name is that of a tensor, or else of one of the model's own outputs."""
        own = {name: self.outputs[name] for name in names if name in self.outputs and node_name(name) not in self.nodes}
        found = own | self.find_tensors([name for name in names if name not in own])
        self.outputs = {name.removesuffix(":0"): found[name.removesuffix(":0")] for name in names}

    def find_tensors(self, names: list[str]) -> dict[str, str]:
        """The tensors that the user named, by their shortest names."""
        for name in names:
            if node_name(name) not in self.nodes or not tensor_name(name).partition(":")[2].isdecimal():
                close = nearest(name, list(self.nodes)[-5000:])
                advice = f"Nearest: {', '.join(close)}." if close else "`tf2torch tree --ops` lists them."
                raise Tf2TorchError(f"The graph has no tensor {name}. {advice}")
        return {name.removesuffix(":0"): tensor_name(name) for name in names}

    def link_constants(self, checkpoint: Checkpoint) -> None:
        """The checkpoint lists the weights that are frozen into the graph under their nodes' names."""
        constants: dict[str, list[Node]] = {}
        for node in self.every_node():
            if node.kind in CONSTANT:
                constants.setdefault(node.origin, []).append(node)
        for tensor in checkpoint.tensors.values():
            origin = tensor.key or (tensor.path if tensor.path in constants else tensor.path.removeprefix("graph/"))
            if tensor.role == "weight":
                for node in constants.get(origin, []):
                    link(node, tensor)


class Model(NamedTuple):
    inputs: list[Input] | None  # None if the model does not say
    build: Callable[[list[Input]], Program]
    inner_inputs: Sequence[str] = ()  # tensors of a graph that could be fed in place of its inputs
    other_names: Mapping[str, str] = {}  # an input's name, by that of its tensor
    settings: Mapping[str, Array] = {}  # the placeholders that keep one value, such as a training flag


def link(node: Node, tensor: Tensor) -> None:
    node.value, node.weight = tensor, None if tensor.role == "state" else tensor


def choose_signature(names: Iterable[str], wanted: str | None) -> str | None:
    known = sorted(name for name in names if not name.startswith("__saved_model"))
    if wanted is not None and wanted not in known:
        advice = did_you_mean(wanted, known) if known else "It has none: leave out --signature."
        raise Tf2TorchError(f"The model has no signature `{wanted}`. {advice}")
    if wanted or not known:
        return wanted
    if usual := [name for name in ("serving_default", "serve", "default", "predict") if name in known]:
        return usual[0]
    if len(known) > 1:
        raise Tf2TorchError(f"The model has several signatures. Pass --signature with one of: {some(known, 24)}.")
    return known[0]
