"""Tell whether one step of a loop is an LSTM, GRU or simple cell.

Libraries cut and join the gates' products in many ways. So each gate's input is first read as a sum of terms, each of
which says which columns of which weight it uses, and those sums are then compared with the cell's definition.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tf2torch.checkpoint import Tensor
from tf2torch.graph.core import Layer, index_of
from tf2torch.graph.patterns.activations import activations_of
from tf2torch.graph.patterns.matching import Matcher, layer
from tf2torch.graph.patterns.values import slice_index

_MAX_DEPTH = 16
_ONES = "(OnesLike(_) | Fill(_, 1))"  # a dropout mask, outside training
_STATE_BIAS = ("bias of the state",)  # in the place of operands


class Cell(NamedTuple):
    layer: Layer  # without inputs
    states: list[str]  # the output first
    results: list[str]  # their next values


class Term(NamedTuple):
    weight: Tensor
    columns: range
    operands: tuple[str, ...] = ()  # what multiplies the weight, side by side. A bias has none
    row: int | None = None  # of a bias that has two
    beside: tuple[str, ...] = ()  # the operands of the TFLite layer that adds this bias

    def is_of_state(self, h: str) -> bool:
        return self.row == 1 or (h,) in (self.operands, self.beside)


class Gate(NamedTuple):
    activation: str
    terms: list[Term]
    offset: float = 0.0


def find_cell(ops: Matcher, x: str, steps: dict[str, str]) -> Cell | None:
    """The cell that reads `x`. `steps` has the next value of each state."""
    found = (cell for state in steps for kind in (_lstm, _gru, _simple) for cell in kind(ops, x, state, steps))
    return next(found, None)


def _lstm(ops: Matcher, x: str, h: str, steps: dict[str, str]) -> Iterator[Cell]:
    for last in ops.match("o * squashed", steps[h]):
        for activation, memory in [*activations_of(ops, last["squashed"]), ("linear", last["squashed"])]:
            for found in ops.match("f * c + i * g", memory):
                gates = [_gate(ops, tensor) for tensor in (found["i"], found["f"], found["g"], last["o"])]
                i, f, g, o = gates
                if steps.get(found["c"]) != memory or g.activation != activation or i.offset or g.offset or o.offset:
                    continue
                if not i.activation == f.activation == o.activation:
                    continue
                states, results = [h, found["c"]], [steps[h], memory]
                settings = {"activation": activation, "recurrent_activation": i.activation}
                if not f.offset and (weights := _weights(gates, {(x,): "kernel", (h,): "recurrent_kernel"})):
                    yield Cell(_layer("LSTM", i, weights, **settings), states, results)
                elif weights := _weights([i, g, f, o], {(x, h): "kernel"}):
                    fused = _layer("LSTM", i, weights, **settings, fused_kernel=True, forget_bias=f.offset)
                    yield Cell(fused, states, results)


def _gru(ops: Matcher, x: str, h: str, steps: dict[str, str]) -> Iterator[Cell]:
    for found in ops.match("z * h + (1 - z) * new", steps[h], {"h": h}):
        z = _gate(ops, found["z"])
        for activation, total in [*activations_of(ops, found["new"]), ("linear", found["new"])]:
            for r, new, reset_after in _candidates(ops, total, h):
                if z.activation != r.activation or z.offset or r.offset or new.offset:
                    continue
                settings = {"activation": activation, "recurrent_activation": z.activation, "reset_after": reset_after}
                if weights := _weights([z, r, new], {(x,): "kernel", (h,): "recurrent_kernel"}, reset_after):
                    yield Cell(_layer("GRU", z, weights, **settings), [h], [steps[h]])
                gates, candidate = _weights([r, z], {(x, h): "kernel"}), _weights([new], {(x, h): "kernel"})
                if gates and gates.keys() == candidate.keys() and not reset_after:
                    weights = {f"gates_{name}": weight for name, weight in gates.items()}
                    weights |= {f"candidate_{name}": weight for name, weight in candidate.items()}
                    yield Cell(_layer("GRU", z, weights, **settings, fused_kernel=True), [h], [steps[h]])


def _candidates(ops: Matcher, total: str, h: str) -> Iterator[tuple[Gate, Gate, bool]]:
    """A GRU's reset gate, its candidate's sum without that gate, and whether the gate comes after the product."""
    for found in ops.match("given + r * held", total):
        given, held = _sum(ops, found["given"]), _sum(ops, found["held"])
        is_parted = not any(t.is_of_state(h) for t in given.terms) and all(t.is_of_state(h) for t in held.terms)
        if given.terms and held.terms and is_parted:
            yield _gate(ops, found["r"]), Gate("", given.terms + held.terms, abs(given.offset) + abs(held.offset)), True
    new = _sum(ops, total)
    operands = [operand for term in new.terms for operand in term.operands]
    for reset in operands:
        if h not in operands and (gated := ops.first(f"r * (h | h * {_ONES})", reset, {"h": h})):
            terms = [t._replace(operands=tuple(h if o == reset else o for o in t.operands)) for t in new.terms]
            yield _gate(ops, gated["r"]), new._replace(terms=terms), False


def _simple(ops: Matcher, x: str, h: str, steps: dict[str, str]) -> Iterator[Cell]:
    gate = _gate(ops, steps[h])
    if gate.offset:
        return
    if weights := _weights([gate], {(x,): "kernel", (h,): "recurrent_kernel"}):
        yield Cell(_layer("SimpleRNN", gate, weights, activation=gate.activation), [h], [steps[h]])
    elif weights := _weights([gate], {(x, h): "kernel"}):
        yield Cell(_layer("SimpleRNN", gate, weights, activation=gate.activation, fused_kernel=True), [h], [steps[h]])


def _layer(kind: str, gate: Gate, weights: dict[str, Tensor], **settings: object) -> Layer:
    use_bias = any(name.endswith("bias") for name in weights)
    return layer(kind, [], weights, units=len(gate.terms[0].columns), use_bias=use_bias, **settings)


def _weights(gates: list[Gate], kernels: dict[tuple[str, ...], str], two_biases: bool = False) -> dict[str, Tensor]:
    """The weights by name, if each gate in turn takes its share of each. `kernels` names them by their operands."""
    state = next((operands for operands, name in kernels.items() if name == "recurrent_kernel"), None)
    if two_biases and any(term.beside == state for term in gates[0].terms):  # TFLite stores the two apart
        gates = [
            gate._replace(terms=[t._replace(operands=_STATE_BIAS) if t.beside == state else t for t in gate.terms])
            for gate in gates
        ]
        weights = _weights(_without_beside(gates), {**kernels, _STATE_BIAS: "recurrent_bias"})
        return weights if "bias" in weights else {}
    gates = _without_beside(gates)
    weights = {kernels.get(term.operands, "bias"): term.weight for term in gates[0].terms}
    if not weights.keys() >= set(kernels.values()):
        return {}
    units = len(gates[0].terms[0].columns)
    for at, gate in enumerate(gates):
        share = range(at * units, (at + 1) * units)
        wanted = {Term(weights[name], share, operands) for operands, name in kernels.items()}
        if "bias" in weights:
            wanted |= {Term(weights["bias"], share, (), row) for row in ((0, 1) if two_biases else (None,))}
        if len(gate.terms) != len(wanted) or set(gate.terms) != wanted:
            return {}
    widths = {weight.shape[0 if weight.layout == "OI" else -1] for weight in weights.values()}
    return weights if widths == {units * len(gates)} else {}


def _without_beside(gates: list[Gate]) -> list[Gate]:
    return [gate._replace(terms=[term._replace(beside=()) for term in gate.terms]) for gate in gates]


def _gate(ops: Matcher, tensor: str) -> Gate:
    source, part = _cut(ops, tensor, 2) or (tensor, slice(None))  # TF1's GRU splits after the activation
    activation, total = next(activations_of(ops, source), ("linear", source))
    if activation.endswith("softmax") and source != tensor:
        return Gate("", [])
    return _part(_sum(ops, total), part)._replace(activation=activation)


def _part(total: Gate, part: slice) -> Gate:
    return total._replace(terms=[term._replace(columns=term.columns[part]) for term in total.terms])


def _sum(ops: Matcher, tensor: str, rank: int = 2, depth: int = _MAX_DEPTH) -> Gate:
    """It has no terms unless the tensor is a sum of products with weights, biases and numbers."""
    nothing, node, kind = Gate("linear", []), ops.node(tensor), ops.kind(tensor)
    if not depth:
        return nothing
    if weight := ops.weight(tensor):
        is_as_stored = weight.shape == ops.fixed_shape(tensor) and not weight.layout and weight.shape
        return Gate("linear", [Term(weight, range(weight.shape[-1]))]) if is_as_stored else nothing
    if isinstance(node, Layer):
        return _product(ops, node) if node.kind == "Dense" and node.attrs["activation"] == "linear" else nothing
    if cut := _cut(ops, tensor, ops.rank(node.inputs[kind == "Split"]) or rank) if node.inputs else None:
        return _part(_sum(ops, cut[0], rank, depth - 1), cut[1])
    if (row := _row(ops, tensor)) and (bias := ops.weight(row[0])) and bias.shape[:-1] == (2,):
        return Gate("linear", [Term(bias, range(bias.shape[-1]), (), row[1])])
    if found := ops.first("a + C(number)", tensor):
        total = _sum(ops, found["a"], rank, depth - 1)
        return total._replace(offset=total.offset + (ops.scalar(found["number"]) or 0))
    if found := ops.first("a + b", tensor):
        a, b = (_sum(ops, found[name], rank, depth - 1) for name in "ab")
        is_matrix = any(not t.operands and t.row is None and len(t.weight.shape) > 1 for t in a.terms + b.terms)
        if a.terms and b.terms and len(a.terms[0].columns) == len(b.terms[0].columns) and not is_matrix:
            return Gate("linear", a.terms + b.terms, a.offset + b.offset)
    if kind == "MatMul" and not node.attrs.get("transpose_a") and not node.attrs.get("transpose_b"):
        kernel = _sum(ops, node.inputs[1], rank, depth - 1)
        if len(kernel.terms) == 1 and not kernel.terms[0].operands and not kernel.offset:
            joined = ops.first("Concat(a, b, 1 | -1)", node.inputs[0])
            operands = (joined["a"], joined["b"]) if joined else (node.inputs[0],)
            return Gate("linear", [kernel.terms[0]._replace(operands=tuple(_undropped(ops, o) for o in operands))])
    return nothing


def _product(ops: Matcher, dense: Layer) -> Gate:
    """One of TFLite's layers."""
    columns, operands = range(dense.attrs["units"]), (_undropped(ops, dense.inputs[0]),)
    terms = [Term(dense.weights["kernel"], columns, operands)]
    if "bias" in dense.weights:
        terms.append(Term(dense.weights["bias"], columns, beside=operands))
    return Gate("linear", terms)


def _undropped(ops: Matcher, tensor: str) -> str:
    found = ops.first(f"x * {_ONES}", tensor)
    return found["x"] if found else tensor


def _cut(ops: Matcher, tensor: str, rank: int) -> tuple[str, slice] | None:
    """The tensor of which this one is a run of columns."""
    node, at = ops.node(tensor), index_of(tensor)
    if node.kind == "Split" and ops.axes(node.inputs[0], rank) == [rank - 1]:
        width = (ops.sizes(tensor) or [""])[-1]
        return (node.inputs[1], slice(at * width, (at + 1) * width)) if isinstance(width, int) else None
    if node.kind == "SplitV" and ops.axes(node.inputs[2], rank) == [rank - 1]:
        sizes = ops.integers(node.inputs[1]) or [-1] * (at + 2)
        if -1 not in sizes[:at] and (sizes[at] >= 0 or at == len(sizes) - 1):
            return node.inputs[0], slice(sum(sizes[:at]), sum(sizes[: at + 1]) if sizes[at] >= 0 else None)
    *before, last = index_taken(ops, tensor) or [None]
    if isinstance(last, slice) and last.step == 1 and before in ([...], [slice(None, None, 1)] * (rank - 1)):
        return node.inputs[0], last
    return None


def _row(ops: Matcher, tensor: str) -> tuple[str, int] | None:
    """The matrix of which this tensor is a row, and which row."""
    node = ops.node(tensor)
    if node.kind == "Unpack" and not node.attrs.get("axis"):
        return node.inputs[0], index_of(tensor)
    if node.kind == "Squeeze" and (split := ops.node(node.inputs[0])).kind == "Split":
        return (split.inputs[1], index_of(node.inputs[0])) if ops.scalar(split.inputs[0]) == 0 else None
    first, *rest = index_taken(ops, tensor) or [None]
    return (node.inputs[0], first) if isinstance(first, int) and rest in ([], [slice(None, None, 1)]) else None


def index_taken(ops: Matcher, tensor: str) -> tuple[object, ...]:
    """The NumPy index of a StridedSlice with constant bounds. Empty for any other tensor."""
    node = ops.node(tensor)
    if node.kind != "StridedSlice":
        return ()
    bounds = [values for bound in node.inputs[1:] if (values := ops.constant(bound)) is not None]
    return slice_index(node.attrs, *bounds) if len(bounds) == 3 else ()
