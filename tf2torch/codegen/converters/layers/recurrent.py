"""Recurrent layers. Torch's own modules serve unless there is a mask, or a setting that they lack."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.stated_layer import GRU_GATES, LSTM_GATES
from tf2torch.codegen.builder import Builder
from tf2torch.codegen.registry import Unsupported, converter_of, layer
from tf2torch.codegen.syntax import Code, as_code, call, code, method, shortest, subscript
from tf2torch.codegen.values import Value, compact
from tf2torch.graph import Layer, Operand, TensorType
from tf2torch.importers.keras.defaults import spatial_rank

_CELL = "units activation recurrent_activation use_bias dropout recurrent_dropout reset_after cudnn_weights"
_TF1 = "fused_kernel forget_bias cell_clip"
_LOOP = "return_sequences return_state go_backwards stateful zero_output_for_mask time_major"
_CALL = "initial_state mask"
_RECIPES = {"SimpleRNN": ("rnn", "RNN"), "GRU": ("gru", "GRU"), "LSTM": ("lstm", "LSTM")}
_HARD_SIGMOIDS = {"legacy_hard_sigmoid": "keras2_hard_sigmoid", "hard_sigmoid": "keras3_hard_sigmoid"}
_GATES = ("sigmoid", *_HARD_SIGMOIDS)
_ACTIVATIONS = ("tanh", "relu", "linear", "relu6", "elu", "selu", "softsign", "softplus", "silu", "gelu", *_GATES)
_KERAS1_NAMES = {"W": "kernel", "U": "recurrent_kernel", "b": "bias"}


def _kind(cell: Layer) -> str:
    return cell.kind.removesuffix("Cell")


def _state_count(cell: Layer) -> int:
    return 2 if "LSTM" in cell.kind else 1


def _weights(cell: Layer, prefix: str = "") -> dict[str, Tensor]:
    """Under the names that the recipes know."""
    gates = dict(zip("ifco", LSTM_GATES, strict=True) if "LSTM" in cell.kind else zip("zrh", GRU_GATES, strict=True))
    found = {}
    for name, tensor in cell.weights.items():
        if old := re.fullmatch(r"([WUb])(?:_(\w))?", name):
            name = _KERAS1_NAMES[old[1]] + (f"/{gates[old[2]]}" if old[2] else "")
        found[prefix + re.sub(r"^(gates|candidate)_", r"\1/", name)] = tensor
    return found


def _activations(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not torch's."""
    found = {}
    for name, known in (("activation", _ACTIVATIONS), ("recurrent_activation", _GATES)):
        given = settings.get(name, known[0])
        if not isinstance(given, str) or given not in known:
            raise Unsupported(f"there is no translation of {name}={given!r:.40}")
        if given != known[0]:
            found[name] = _HARD_SIGMOIDS.get(given, given)
    return found


def _module(b: Builder, cells: Sequence[Layer], is_masked: bool, zero_masked: bool, part: str) -> Code:
    """For one cell, or for the two directions of one."""
    settings, (recipe, name) = cells[0].attrs, _RECIPES[_kind(cells[0])]
    options = {"forget_bias": settings["forget_bias"]} if "forget_bias" in settings else {}
    resets_after = settings.get("reset_after", not settings.get("fused_kernel"))
    if name == "GRU" and not (resets_after and settings["use_bias"]):
        options["reset_after"] = resets_after
    prefixes = ["forward_layer/", "backward_layer/"] if len(cells) > 1 else [""]
    tensors = {
        key: t for cell, prefix in zip(cells, prefixes, strict=True) for key, t in _weights(cell, prefix).items()
    }
    fill, keywords = b.fill(recipe, options, tensors), dict[str, Any](batch_first=True)
    if len(cells) > 1:
        keywords["bidirectional"] = True
    if "bias_ih_l0" in fill.supplied:
        fill, keywords["bias"] = fill.without(fill.supplied), False
    if "weight_hr_l0" in fill.shapes:
        keywords["proj_size"] = fill.shapes["weight_hr_l0"][0]
    own = _activations(settings)
    if settings.get("recurrent_dropout"):
        own["recurrent_dropout"] = shortest(settings["recurrent_dropout"])
    if settings.get("cell_clip"):
        own["cell_clip"] = settings["cell_clip"]
    if is_masked and zero_masked:
        own["zero_masked"] = True
    if name == "RNN" and own == {"activation": "relu"} and not is_masked:
        own, keywords["nonlinearity"] = {}, "relu"
    is_stock = not own and not is_masked and not b.is_general and (name != "GRU" or resets_after)
    if name == "GRU" and not is_stock:
        own["reset_after"] = resets_after
    sizes = fill.shapes["weight_ih_l0"][1], fill.shapes["weight_hh_l0"][0] // {"RNN": 1, "GRU": 3, "LSTM": 4}[name]
    home = "nn" if is_stock else "tf2torch.nn"
    return b.module(f"{home}.{name}", *sizes, fill=fill, part=part, **keywords, **own).code


def _scan(
    b: Builder,
    cells: Sequence[Layer],
    x: Value,
    mask: Value | None,
    initial: list[Value],
    loop: Mapping[str, Any],
    part: str = "",
) -> tuple[Value, list[Code]]:
    """Every step's output, and the last states. `initial` has those of each direction in turn, as the result does."""
    count, rate = _state_count(cells[0]), cells[0].attrs.get("dropout")
    module = _module(b, cells, mask is not None, loop.get("zero_output_for_mask", False), part)
    if rate and b.node.kwargs.get("training") is not False:  # type: ignore[attr-defined]
        dropout = b.module("tf2torch.nn.SharedDropout", shortest(rate), shared=(1,), part=f"{part}_dropout".lstrip("_"))
        x = b.each("dropout(x)", x, dropout=dropout)
    stacked = [
        subscript(initial[at], None) if len(cells) == 1 else call("torch.stack", initial[at::count])
        for at in range(count if initial else 0)
    ]
    kept = [b.state(code("None"), f"{part}_{name}".lstrip("_")) for name in "hc"[:count] if loop.get("stateful")]
    given: Any = tuple(stacked) if len(stacked) == 2 else next(iter(stacked), None)
    if kept and not stacked:
        given = kept[0] if count == 1 else code("None if h is None else (h, c)", h=kept[0], c=kept[1])
    called = call(module, x, *([] if given is None else [given]), **({} if mask is None else {"mask": mask}))
    output, states = b.variable(), [b.variable(name) for name in "hc"[:count]]
    b.step(ast.Assign([as_code((output, tuple(states) if count == 2 else states[0]))], called), [output, *states])
    for member, state in zip(kept, states, strict=False):
        b.step(ast.Assign([member.code], method(state, "detach")))
    width = cells[0].attrs["units"] * len(cells)
    finals = [subscript(state, direction) for direction in range(len(cells)) for state in states]
    return Value(output, x.dtype, x.shape and (*x.shape[:2], width)), finals


def _cells(node: Layer) -> list[Layer]:
    """The layer's cells, from the first to the top."""
    if node.kind not in ("RNN", "StackedRNNCells"):
        if _kind(node) not in _RECIPES or node.is_custom:
            raise Unsupported(f"there is no translation of {node.kind} as a cell")
        converter_of(node)
        return [node]
    inner = node.attrs.get("cell") or node.attrs["cells"]
    return [cell for one in (inner if isinstance(inner, list) else [inner]) for cell in _cells(one)]


def _sequence(b: Builder) -> tuple[Value, Value | None, list[Value]]:
    assert isinstance(b.node, Layer)
    if b.node.kwargs.get("training") and "dropout" in repr(b.node.attrs):
        b.remark("The call is pinned to training, but the port drops only in training mode")
    x, mask = b.real(0, 3), b.mask()
    if mask and b.node.is_keras3 and "initial_state" in b.node.kwargs and "mask" not in b.node.kwargs:
        b.remark("As in Keras 3, a layer that is given an initial state does not see the mask")
        mask = None
    if b.node.attrs.get("time_major"):
        x = b.value(b.op("Transpose", x, [1, 0, 2], like=TensorType(x.dtype)))
        mask = mask and b.each("x.T", mask)
    given = [
        state
        for states in b.node.kwargs.get("initial_state", ())
        for state in ([states] if isinstance(states, Operand) else states)
    ]
    return b.plain(x), mask, [b.plain(b.real(state)) for state in given]


def _one_way(
    b: Builder, node: Layer, loop: Mapping[str, Any], x: Value, mask: Value | None, initial: list[Value], part: str = ""
) -> tuple[Value, Code, list[Code]]:
    """Every step's output in the order in which they ran, the last output, and the last states."""
    if loop["go_backwards"]:
        x, mask = b.each("x.flip(1)", x), mask and b.each("x.flip(1)", mask)
    cells, finals = _cells(node), list[Code]()
    if initial and len(initial) != sum(map(_state_count, cells)):
        raise Unsupported("it is not given one initial state for each of its states")
    for at, cell in enumerate(cells):
        own = initial[len(finals) : len(finals) + _state_count(cell)]
        x, states = _scan(b, [cell], x, mask, own, loop, f"{part}_{at}".lstrip("_") if len(cells) > 1 else part)
        finals += states
    return x, subscript(x, slice(None), -1), finals


def _results(b: Builder, outputs: Sequence[Any], states: Sequence[Code], is_sequence: bool) -> list[Value]:
    results = [
        b.result(as_code(part), like=TensorType("float32"), index=at) for at, part in enumerate([*outputs, *states])
    ]
    mask = b.passed_mask() if is_sequence else None
    return [replace(x, mask=mask) if at < len(outputs) else x for at, x in enumerate(results)]


@layer("SimpleRNN GRU LSTM RNN", f"cell {_CELL} {_TF1} {_LOOP}", arguments=f"{_CALL} training")
def recurrent(b: Builder, node: Layer) -> list[Value]:
    (x, mask, initial), loop = _sequence(b), node.attrs
    if loop.get("stateful") and node.version == (0, 0):
        b.remark("TFLite keeps a state until you reset its variables. The port starts each call from zeros in")
        loop = {**loop, "stateful": False}
    steps, last, states = _one_way(b, node, loop, x, mask, initial)
    is_sequence = node.attrs["return_sequences"]
    output = (method(steps, "transpose", 0, 1) if node.attrs.get("time_major") else steps) if is_sequence else last
    return _results(b, [output], states if node.attrs["return_state"] else [], is_sequence)


@layer("SimpleRNNCell GRUCell LSTMCell StackedRNNCells", f"cells {_CELL}", arguments="states training")
def cell(b: Builder, node: Layer) -> list[Value]:
    x, given = b.plain(b.real()), [b.plain(b.real(at)) for at in range(1, len(node.inputs))]
    steps = b.let(subscript(x, slice(None), None), TensorType(x.dtype))
    _, last, states = _one_way(b, node, {"go_backwards": False}, steps, None, given)
    return _results(b, [last], states, False)


_MERGES = {"concat": "torch.cat([a, b], -1)", "sum": "a + b", "mul": "a * b", "ave": "(a + b) / 2"}


@layer("Bidirectional", "layer backward_layer merge_mode", arguments=f"{_CALL} training")
def bidirectional(b: Builder, node: Layer) -> list[Value]:
    sides, mode = [node.attrs["layer"], node.attrs["backward_layer"]], node.attrs["merge_mode"]
    if any(side.attrs.get("time_major") for side in sides) or (mode and mode not in _MERGES):
        raise Unsupported("there is no translation of time_major, or of its merge_mode")
    is_sequence, has_state = sides[0].attrs["return_sequences"], sides[0].attrs["return_state"]
    loops = [{**side.attrs, "zero_output_for_mask": is_sequence} for side in sides]
    if sides[0].kind.startswith("ConvLSTM"):
        return _two_conv_lstms(b, sides, mode)
    (x, mask, initial), stacks = _sequence(b), list(map(_cells, sides))
    settings = [{key: cells[0].attrs.get(key) for key in f"{_CELL} {_TF1}".split()} for cells in stacks]
    is_twin = (
        settings[0] == settings[1]
        and [[_kind(cell) for cell in cells] for cells in stacks] == [[_kind(stacks[0][0])]] * 2
    )
    if is_twin and [loop["go_backwards"] for loop in loops] == [False, True] and not (mask and initial):
        steps, states = _scan(b, [cells[0] for cells in stacks], x, mask, initial, loops[0])
        halves: list[Any] = [states[0], states[len(states) // 2]]
        if is_sequence and mode == "concat":
            return _results(b, [steps], states if has_state else [], True)
        if is_sequence:
            halves = list(b.unpack(method(steps, "chunk", 2, -1), "forward", "backward"))
    else:
        half, halves, states = len(initial) // 2, [], []
        for side, loop, part, given in zip(
            sides, loops, ("forward", "backward"), (initial[:half], initial[half:]), strict=True
        ):
            steps, last, finals = _one_way(b, side, loop, x, mask, given, part)
            halves.append((method(steps, "flip", 1) if part == "backward" else steps) if is_sequence else last)
            states += finals
    outputs = [code(_MERGES[mode], a=halves[0], b=halves[1])] if mode else halves
    return _results(b, outputs, states if has_state else [], is_sequence)


_CONV_LSTM = "filters kernel_size strides padding dilation_rate data_format activation recurrent_activation use_bias"


@layer(
    "ConvLSTM#D",
    f"{_CONV_LSTM} dropout recurrent_dropout return_sequences return_state go_backwards zero_output_for_mask",
    only={"stateful": False},
    arguments="initial_state",
)
def conv_lstm(b: Builder, node: Layer, part: str = "") -> list[Value]:
    settings, rank = node.attrs, spatial_rank(node.kind)
    if b.mask() is not None:
        raise Unsupported("there is no translation of a masked ConvLSTM")
    if settings["dropout"] or settings["recurrent_dropout"]:
        b.remark("Dropout inside a ConvLSTM is not carried")
    is_first = settings["data_format"] == "channels_first"
    frame = () if is_first else (0, rank + 1, *range(1, rank + 1))
    order = () if is_first else (0, 1, rank + 2, *range(2, rank + 2))
    x = b.arranged(b.real(0, rank + 3), order or tuple(range(rank + 3)))
    x = b.each("x.flip(1)", x) if settings["go_backwards"] else x
    fill = b.fill("conv_lstm", tensors=_weights(node))
    keywords = {"recurrent_activation": "sigmoid", **_activations(settings), "padding": settings["padding"]}
    keywords |= {"dilation": compact(settings["dilation_rate"])} if max(settings["dilation_rate"]) > 1 else {}
    keywords |= {} if settings["use_bias"] else {"bias": False}
    sizes = (
        fill.shapes["weight_ih"][1],
        settings["filters"],
        compact(settings["kernel_size"]),
        compact(settings["strides"]),
    )
    module = b.module(f"tf2torch.nn.ConvLSTM{rank}d", *sizes, fill=fill, part=part, **keywords)
    initial = tuple(
        b.arranged(state, frame or tuple(range(rank + 2))) for state in node.kwargs.get("initial_state", ())
    )
    steps, hidden, cell = b.variable(), b.variable("h"), b.variable("c")
    called = call(module, x, *([initial] if initial else []))
    b.step(ast.Assign([as_code((steps, (hidden, cell)))], called), [steps, hidden, cell])
    parts = [(steps, order) if settings["return_sequences"] else (hidden, frame)]
    parts += [(hidden, frame), (cell, frame)] if settings["return_state"] else []
    return [b.result(name, permuted, index=at) for at, (name, permuted) in enumerate(parts)]


def _two_conv_lstms(b: Builder, sides: list[Layer], mode: str | None) -> list[Value]:
    assert isinstance(b.node, Layer)
    if b.node.kwargs.get("initial_state") or sides[0].attrs["return_state"] or not mode:
        raise Unsupported("there is no translation of the states of a bidirectional ConvLSTM")
    for side in sides:
        converter_of(side)
    (ahead,), (back,) = (conv_lstm(b, side, part) for side, part in zip(sides, ("forward", "backward"), strict=True))
    back = b.each("x.flip(1)", back) if sides[0].attrs["return_sequences"] else back
    formula = _MERGES[mode].replace("-1", "dim")
    return [b.result(code(formula, a=ahead, b=back, dim=ahead.dim(-1)), ahead.permuted)]
