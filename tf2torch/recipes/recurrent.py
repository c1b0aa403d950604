"""Recurrent layers of Keras and cells of TF1. Torch's gate orders are i, f, g, o and r, z, n."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tf2torch.common.specs import BOOLEAN, NUMBER, Spec
from tf2torch.common.text import natural_key
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes.convolutions import CONV
from tf2torch.recipes.layer import TEMPLATE, Misfit, StoredLayer, Supplied, Weights
from tf2torch.recipes.record import Constructor, Options, Settings, Shapes, is_a, recipe
from tf2torch.recipes.spellings import (
    BACKWARD,
    BIAS,
    FORWARD,
    KERNEL,
    RECURRENT_KERNEL,
    STACKED_CELL,
    WRAPPER,
)

PLACEMENT: dict[str, Spec] = {"index": TEMPLATE, "reverse": BOOLEAN, "cell": BOOLEAN}

_MAX_WRAPPERS = 8


def each_cell(
    layer: StoredLayer,
    convert: Callable[[StoredLayer], Weights],
    index: str = "0",
    reverse: bool = False,
    cell: bool = False,
) -> Weights:
    """`index` is the layer's place in a torch module with several; `cell` asks for the names of nn.LSTMCell."""
    if not index.isdecimal():
        raise ShapeError(f"`index` must be a whole number from 0 up, not {index}.")
    if cell and (reverse or int(index)):
        raise ShapeError("a cell's names have no place for `index` or `reverse`. Give each cell its own `to`.")
    cells = list(_cells(layer, 0, None, _MAX_WRAPPERS))
    if len(cells) > 1 and (cell or (reverse and any(backward is not None for _, backward, _ in cells))):
        raise ShapeError(f"it holds {len(cells)} cells. With `cell` or `reverse`, name one of them in `from`.")
    return {
        name + ("" if cell else f"_l{int(index) + depth}{'_reverse' if backward or reverse else ''}"): value
        for depth, backward, found in cells
        for name, value in convert(found).items()
    }


def _cells(
    layer: StoredLayer, depth: int, backward: bool | None, budget: int
) -> Iterator[tuple[int, bool | None, StoredLayer]]:
    names = [name for name, child in layer.node.children.items() if not child.tensor and child.leads_to_tensor()]
    if any(layer.has(name) for name in KERNEL) or "gates" in names or not budget:
        yield depth, backward, layer
        return
    forward, reverse, wrappers, stack = (
        [name for name in names if pattern.fullmatch(name)] for pattern in (FORWARD, BACKWARD, WRAPPER, STACKED_CELL)
    )
    if len(forward) == len(reverse) == 1 and backward is None:
        cells = [
            found
            for name, is_backward in ((forward[0], False), (reverse[0], True))
            for found in _cells(layer.part([name]), depth, is_backward, budget - 1)
        ]
        if len(cells) > 2:
            raise ShapeError(
                "each direction is a stack of its own, while torch joins the directions after every layer. Use two "
                f"one-way modules, with a rule for {forward[0]} and one for {reverse[0]}, and flip the second's input."
            )
        yield from cells
    elif (forward or reverse) and not (stack or wrappers):
        # Keras 3 leaves a `backward_layer` its own name, which could be any layer's
        raise Misfit(
            f"it holds {', '.join(names)}, whose names do not show the two directions; "
            "write a rule for each, the backward one with `with: {reverse: true}`"
        )
    elif stack:
        for name in sorted(stack, key=natural_key):
            yield from _cells(layer.part([name]), depth + int(name.removeprefix("cell_")), backward, budget - 1)
    elif len({layer.node.children[name] for name in wrappers}) == 1:
        yield from _cells(layer.part(wrappers), depth, backward, budget - 1)
    elif wrappers:
        raise Misfit(
            f"it holds the cells {', '.join(wrappers)}, whose names do not show their order; give each an `index`"
        )
    else:
        yield depth, backward, layer


_SPELLINGS = (*KERNEL, RECURRENT_KERNEL, *BIAS)
_STORED = ("kernel", RECURRENT_KERNEL, "bias?use_bias")
_TF1_LSTM_GATES = (0, 2, 1, 3)  # stored as i, j, f, o
_KERAS_GRU_GATES = (1, 0, 2)  # stored as z, r, h
_OWN_ACTIVATIONS = ("relu", "linear", "relu6", "elu", "selu", "softsign", "softplus", "silu", "gelu", "sigmoid")
_RESET_BEFORE = (
    "this GRU resets the state before the recurrent product (reset_after=False), which nn.GRU cannot do with any "
    "weights. Use tf2torch.nn.GRU or tf2torch.nn.GRUCell with reset_after=False"
)


def _build(kind: str, settings: Settings, shapes: Shapes) -> Constructor:
    """The module for one layer, or for the two directions of one. It returns every step."""
    activation, gate = settings.get("activation", "tanh"), settings.get("recurrent_activation", "sigmoid")
    if activation not in (("tanh", "relu") if kind == "RNN" else ("tanh",)) or gate != "sigmoid":
        raise Misfit(f"nn.{kind} cannot compute its activations")
    kwargs: dict[str, Any] = {"batch_first": True}
    if "weight_ih_l0_reverse" in shapes:
        kwargs["bidirectional"] = True
    if "bias_ih_l0" not in shapes:
        kwargs["bias"] = False
    if activation == "relu":
        kwargs["nonlinearity"] = "relu"
    args = (shapes["weight_ih_l0"][1], shapes["weight_hh_l0"][1])
    if settings.get("reset_after") is False:
        return Constructor("tf2torch.nn.GRU", args, {**kwargs, "reset_after": False})
    return Constructor(f"nn.{kind}", args, kwargs)


def _gru_variants(layer: StoredLayer, module: Any) -> list[Options]:
    is_stock = is_a(module, ["nn.RNNBase", "nn.RNNCellBase"])
    resets = [getattr(module, "reset_after", True)] if is_stock else [True, False]
    return [{} if reset_after and layer.has("bias") else {"reset_after": reset_after} for reset_after in resets]


@recipe(
    "lstm",
    keras={"LSTM": (), "LSTMCell CuDNNLSTM": _STORED},
    spellings=_SPELLINGS,
    family="recurrent",
    modules=("nn.LSTM", "nn.LSTMCell"),
    options={"forget_bias": NUMBER, **PLACEMENT},
    variants=({}, {"forget_bias": 0}, {"forget_bias": 1}),
    variants_for=lambda layer, module: [{}],  # only recorded values can show another forget bias
    build=partial(_build, "LSTM"),
)
def lstm(layer: StoredLayer, forget_bias: float | None = None, **placement: Any) -> Weights:
    """LSTM, CuDNNLSTM, or TF1's LSTMCell and BasicLSTMCell, to nn.LSTM."""

    def convert(cell: StoredLayer) -> Weights:
        if not cell.has(RECURRENT_KERNEL):
            return _tf1_lstm(cell, forget_bias)
        kernel, recurrent = _keras_kernels(cell, gates=4)
        _note_activations(cell, "LSTM")
        if forget_bias is not None:
            raise ShapeError("Keras stores the forget bias within the bias. Remove `forget_bias`.")
        if _is_cudnn(cell, kernel):
            return _torch_weights(kernel, recurrent, *build.split(cell.need(BIAS), 0, 2))
        return _torch_weights(kernel, recurrent, cell.get(BIAS, kernel.shape[1:]))

    return each_cell(layer, convert, **placement)


@recipe(
    "gru",
    keras={"GRU": (), "GRUCell CuDNNGRU": _STORED},
    spellings=_SPELLINGS,
    family="recurrent",
    modules=("nn.GRU", "nn.GRUCell"),
    options={"reset_after": BOOLEAN, **PLACEMENT},
    variants=({}, {"reset_after": True}, {"reset_after": False}),
    variants_for=_gru_variants,
    build=partial(_build, "GRU"),
)
def gru(layer: StoredLayer, reset_after: bool | None = None, **placement: Any) -> Weights:
    """GRU or CuDNNGRU to nn.GRU. With `reset_after: false`, a reset-before GRU or TF1's GRUCell to tf2torch.nn.GRU."""

    def convert(cell: StoredLayer) -> Weights:
        weights, stored = _keras_gru(cell) if cell.has(RECURRENT_KERNEL) else (_tf1_gru(cell), False)
        _note_activations(cell, "GRU")
        if stored is None and isinstance(configured := cell.settings.get("reset_after"), bool):
            stored = configured
        if stored is None and reset_after is None:
            raise ShapeError("without a bias, the file does not show the GRU's `reset_after`. Give it in `with`.")
        if stored is False and reset_after is not False:
            raise ShapeError(f"{_RESET_BEFORE}, and add `with: {{reset_after: false}}`.")
        if stored and reset_after is False:
            raise ShapeError("its config or its two rows of bias show reset_after=True. Remove `reset_after: false`.")
        fix = _RESET_BEFORE if reset_after is False else "this GRU has reset_after=True. Use nn.GRU or nn.GRUCell"
        cell.remarks.settings["reset_after"] = (reset_after is not False, f"{fix}.")
        return weights

    return each_cell(layer, convert, **placement)


@recipe(
    "rnn",
    keras={"SimpleRNN": (), "SimpleRNNCell": _STORED},
    spellings=_SPELLINGS,
    family="recurrent",
    modules=("nn.RNN", "nn.RNNCell"),
    options=PLACEMENT,
    build=partial(_build, "RNN"),
)
def rnn(layer: StoredLayer, **placement: Any) -> Weights:
    """SimpleRNN, or TF1's BasicRNNCell, to nn.RNN."""

    def convert(cell: StoredLayer) -> Weights:
        if cell.has(RECURRENT_KERNEL):
            kernel, recurrent = _keras_kernels(cell, gates=1)
            _note_activations(cell, "RNN")
        else:
            joined = cell.main(KERNEL, [2])
            kernel, recurrent = _split_rows(joined, joined.shape[1])
        return _torch_weights(kernel, recurrent, cell.get(BIAS, kernel.shape[1:]))

    return each_cell(layer, convert, **placement)


@recipe("conv_lstm", keras={"ConvLSTM2D": (), "ConvLSTMCell": _STORED}, spellings=_SPELLINGS, family="recurrent")
def conv_lstm(layer: StoredLayer) -> Weights:
    """ConvLSTM2D to tf2torch.nn.ConvLSTM2d."""

    def convert(cell: StoredLayer) -> Weights:
        kernel = cell.main(KERNEL, [3, 4, 5])
        recurrent = cell.need([RECURRENT_KERNEL], (*kernel.shape[:-2], _units(kernel, 4), kernel.shape[-1]))
        return {
            "weight_ih": CONV.to_torch(kernel),
            "weight_hh": CONV.to_torch(recurrent),
            **cell.bias(kernel.shape[-1]),
        }

    return each_cell(layer, convert, cell=True)


def _note_activations(cell: StoredLayer, module: str) -> None:
    """The weights are right either way, but a stock module would compute something else with them."""
    activation, gate = cell.settings.get("activation", "tanh"), cell.settings.get("recurrent_activation", "sigmoid")
    if module == "RNN" and activation == "relu":
        cell.note('its activation is relu, so nn.RNN needs nonlinearity="relu".')
    elif module != "RNN" and activation in _OWN_ACTIVATIONS and gate == "sigmoid":
        advice = f'It needs tf2torch.nn.{module} with activation="{activation}".'
        cell.note(f"its activation is {activation}, which nn.{module} cannot compute. {advice}")
    elif activation != "tanh" or gate not in ("sigmoid", "hard_sigmoid"):
        name, value = ("activation", activation) if activation != "tanh" else ("recurrent_activation", gate)
        shown = value if isinstance(value, str) else "a function of its own"
        cell.note(f"its {name} is {shown}, which nn.{module} cannot compute. It needs a cell of your own.")
    elif gate == "hard_sigmoid":
        cell.remarks.notes.append(
            f"A recurrent layer has hard_sigmoid gates, which nn.{module} cannot compute. It needs "
            f'tf2torch.nn.{module} with recurrent_activation="keras2_hard_sigmoid", or "keras3_hard_sigmoid" '
            "if Keras 3 ran it."
        )


def _units(kernel: Expr, gates: int) -> int:
    if kernel.shape[-1] % gates:
        raise Misfit(f"its kernel of shape {kernel.shape} does not hold {gates} gates")
    return kernel.shape[-1] // gates


def _keras_kernels(cell: StoredLayer, gates: int) -> tuple[Expr, Expr]:
    kernel = cell.main(KERNEL, [2])
    recurrent = cell.need([RECURRENT_KERNEL], (_units(kernel, gates), kernel.shape[1]))
    if gates > 1 and _is_cudnn(cell, kernel):
        return _from_cudnn(kernel, gates), _from_cudnn(recurrent, gates)
    return kernel, recurrent


def _is_cudnn(cell: StoredLayer, kernel: Expr) -> bool:
    """CuDNNLSTM and CuDNNGRU always have a bias, and only they store its two halves in one row."""
    bias = cell.get(BIAS)
    return bias is not None and bias.shape == (2 * kernel.shape[1],)


def _from_cudnn(kernel: Expr, gates: int) -> Expr:
    """Each gate's block has the shape (inputs, units), but cuDNN reads its numbers as (units, inputs)."""
    blocks = build.split(kernel, 1, gates)
    return build.concat([build.permute(build.reshape(block, block.shape[::-1]), (1, 0)) for block in blocks], 1)


def _keras_gru(cell: StoredLayer) -> tuple[Weights, bool | None]:
    """The weights, and `reset_after` if the bias shows it."""
    kernel, recurrent = (_reorder(value, _KERAS_GRU_GATES) for value in _keras_kernels(cell, gates=3))
    bias, size = cell.get(BIAS), kernel.shape[1]
    if bias is None:
        return _torch_weights(kernel, recurrent, None), None
    if second := cell.get(["recurrent_bias"], (size,)):  # TFLite stores the two rows apart
        return _torch_weights(kernel, recurrent, *(_reorder(row, _KERAS_GRU_GATES) for row in (bias, second))), True
    if bias.shape == (size,):
        return _torch_weights(kernel, recurrent, _reorder(bias, _KERAS_GRU_GATES)), False
    both = build.reshape(bias, (2, size)) if _is_cudnn(cell, kernel) else cell.need(BIAS, (2, size))
    rows = build.split(_reorder(both, _KERAS_GRU_GATES), 0, 2)
    return _torch_weights(kernel, recurrent, *(build.reshape(row, (size,)) for row in rows)), True


def _tf1_gru(cell: StoredLayer) -> Weights:
    gates, candidate = cell.part(["gates"]), cell.part(["candidate"])
    new = candidate.main(KERNEL, [2])
    rows, hidden = new.shape
    joined = build.concat([gates.need(KERNEL, (rows, 2 * hidden)), new], 1)
    bias = build.concat([gates.need(BIAS, (2 * hidden,)), candidate.need(BIAS, (hidden,))], 0)
    kernel, recurrent = _split_rows(joined, hidden)
    return _torch_weights(kernel, recurrent, bias)


def _tf1_lstm(cell: StoredLayer, forget_bias: float | None) -> Weights:
    joined = cell.main(KERNEL, [2])
    hidden = _units(joined, 4)
    projection = cell.part(["projection"]).main(KERNEL, [2]) if cell.has("projection") else None
    if projection and projection.shape[0] != hidden:
        raise Misfit(f"its projection of shape {projection.shape} does not take {hidden} units")
    kernel, recurrent = _split_rows(_reorder(joined, _TF1_LSTM_GATES), projection.shape[1] if projection else hidden)
    i, j, f, o = build.split(cell.need(BIAS, (4 * hidden,)), 0, 4)
    if cell.has("w_f_diag"):
        raise ShapeError("it has peephole connections, which nn.LSTM cannot hold. Write a cell of your own.")
    if forget_bias is None:
        forget_bias = 0 if "cudnn" in cell.node.name else 1
        cell.remarks.notes.append(
            f"TF1 LSTM cells do not store their forget_bias, so the default, {forget_bias}, was added. "
            "If the model used another, give it with `with: {forget_bias: ...}`."
        )
    bias = build.concat([i, build.combine(np.add, f, forget_bias) if forget_bias else f, j, o], 0)
    projected = {"weight_hr": build.permute(projection, (1, 0))} if projection else {}
    return {**_torch_weights(kernel, recurrent, bias), **projected}


def _split_rows(joined: Expr, state: int) -> list[Expr]:
    """TF1 multiplies the input and the state, side by side, with one kernel."""
    if joined.shape[0] <= state:
        raise Misfit(f"its kernel of shape {joined.shape} has too few rows for an input and a state of {state}")
    return build.split(joined, 0, [joined.shape[0] - state, state])


def _reorder(value: Expr, order: Sequence[int]) -> Expr:
    gates = build.split(value, -1, len(order))
    return build.concat([gates[gate] for gate in order], -1)


def _torch_weights(kernel: Expr, recurrent: Expr, bias_ih: Expr | None, bias_hh: Expr | None = None) -> Weights:
    zeros = Supplied(build.full(kernel.shape[1:], 0, kernel.dtype))
    return {
        "weight_ih": build.permute(kernel, (1, 0)),
        "weight_hh": build.permute(recurrent, (1, 0)),
        "bias_ih": bias_ih or zeros,
        "bias_hh": bias_hh or zeros,
    }
