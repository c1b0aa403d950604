"""Every fault that is planted, with the layer and the cause that `verify` must name first."""

import json
from typing import NamedTuple

import numpy as np

import tf2torch
from tests.support import write_mapping
from tests.verification import originals, ports


def _rules(recipe, *names):
    return [{"from": name, "to": name, "layer": recipe} for name in names]


def _numbered(recipe, *stems):
    return [{"from": stem + "{i}", "to": stem + ".{i}", "layer": recipe} for stem in stems]


MODELS = {
    "cnn": (
        ports.Cnn,
        [
            *_rules("conv", "conv1", "conv2", "conv3", "mix", "widen", "conv4", "conv5"),
            *_rules("batch_norm", "bn1", "bn2"),
            *_rules("conv_transpose", "up"),
            *_rules("dense", "fc2", "head"),
            {"from": "fc1", "to": "fc1", "layer": "dense", "with": {"flatten": [3, 3, 3]}},
        ],
    ),
    "rnn": (
        ports.Rnn,
        [
            *_rules("embedding", "embed"),
            *_rules("lstm", "first", "hard"),
            *_rules("gru", "gru", "last"),
            *_rules("dense", "head"),
            {"from": "old_gru", "to": "old_gru", "layer": "gru", "with": {"reset_after": False}},
        ],
    ),
    "transformer": (
        ports.Transformer,
        [
            *_rules("embedding", "tokens", "positions"),
            *_numbered("layer_norm", "norm_a", "norm_b"),
            *_numbered("dense", "expand", "project"),
            *_rules("attention", "attention0"),
            *_rules("dense", "pooler"),
            {"from": "attention1", "to": "attention1", "layer": "attention", "with": {"separate": True}},
        ],
    ),
    "audio": (
        ports.Audio,
        [
            *_rules("conv", "conv1", "conv2"),
            *_rules("group_norm", "groups"),
            *_rules("dense", "mix", "query", "head", "score"),
            *_rules("embedding", "ages"),
            {"from": "norm/gamma", "to": "norm.weight"},
        ],
    ),
    "masked": (ports.Masked, [*_rules("embedding", "embed"), *_rules("lstm", "lstm"), *_rules("dense", "bag", "head")]),
    "stateful": (ports.Stateful, [*_rules("gru", "gru"), *_rules("dense", "head")]),
    "tf1_lstm": (
        ports.Tf1Lstm,
        [{"from": "rnn", "to": "lstm", "layer": "lstm"}, {"from": "head", "to": "head", "layer": "dense"}],
    ),
}


class Fault(NamedTuple):
    model: str
    name: str  # which the port also gets
    layer: str
    cause: str
    rules: tuple = ()  # these override the right ones
    mode: str = ""  # "training" or "unloaded": the model is verified as it is

    def __str__(self):
        return f"{self.model}-{self.name}"


def _rule(source, target, recipe=None, **more):
    return {"from": source, "to": target, **({"layer": recipe} if recipe else {}), **more}


def _swapped(first, second, recipe, rename=str):
    return _rule(first, rename(second), recipe), _rule(second, rename(first), recipe)


def _gates(order, size):
    return [{"select": {"axis": 0, "indices": [gate * size + n for gate in order for n in range(size)]}}]


_TURNED = {"weight": [{"rearrange": "o i ... -> i o ..."}]}
_QK = {"with": {"separate": True}, "rename": {"q_proj": "k_proj", "k_proj": "q_proj"}}
_DIRECTIONS = (
    _rule("first/forward_layer", "first", "lstm", **{"with": {"reverse": True}}),
    _rule("first/backward_layer", "first", "lstm"),
)
FAULTS = [
    Fault("cnn", "epsilon", "bn2", "epsilon"),
    Fault("cnn", "conv_padding", "conv1", "padding"),
    Fault("cnn", "no_padding", "conv2", "padding"),
    Fault("cnn", "max_pool", "conv2", "padding"),
    Fault("cnn", "valid_pool", "conv2", "padding"),
    Fault("cnn", "avg_pool", "up", "padding"),
    Fault("cnn", "transposed_padding", "up", "padding"),
    Fault("cnn", "flatten", "fc1", "flatten_order", _rules("dense", "fc1")),
    Fault("cnn", "square_dense", "fc2", "layout", [_rule("fc2/kernel", "fc2.weight")]),
    Fault("cnn", "square_conv", "conv3", "layout", [_rule("conv3", "conv3", "conv", ops=_TURNED)]),
    Fault("cnn", "swapped_convs", "conv2", "swapped_weights", _swapped("conv2", "conv3", "conv")),
    Fault("cnn", "swapped_norms", "bn1", "swapped_weights", _swapped("bn1", "bn2", "batch_norm")),
    Fault(
        "cnn", "gamma_beta", "bn2", "swapped_weights", [_rule("bn2/gamma", "bn2.bias"), _rule("bn2/beta", "bn2.weight")]
    ),
    Fault("cnn", "leaky_slope", "conv2", "activation"),
    Fault("cnn", "hard_sigmoid", "widen", "activation"),
    Fault("cnn", "no_relu", "conv3", "activation"),
    Fault("cnn", "no_softmax", "output", "activation"),
    Fault("cnn", "no_skip", "mix", "wiring"),
    Fault("cnn", "nearest", "widen", "resize"),
    Fault("cnn", "align_corners", "conv5", "resize"),
    Fault("cnn", "pixel_shuffle", "conv4", "depth_to_space"),
    Fault("cnn", "lrn", "mix", "lrn"),
    Fault("cnn", "input_range", "conv1", "input"),
    Fault("cnn", "input_order", "conv1", "input"),
    Fault("cnn", "dropout", "fc2", "training_mode"),
    Fault("cnn", "training", "bn1", "training_mode", mode="training"),
    Fault("cnn", "unloaded", "conv1", "weights", mode="unloaded"),
    Fault("rnn", "gru_gates", "gru", "gate_order", [_rule("gru", "gru", "gru", ops=_gates((1, 0, 2), 6))]),
    Fault("rnn", "lstm_gates", "first", "gate_order", [_rule("first", "first", "lstm", ops=_gates((0, 2, 1, 3), 5))]),
    Fault("rnn", "directions", "first", "swapped_weights", _DIRECTIONS),
    Fault("rnn", "reset_after", "old_gru", "reset_after"),
    Fault("rnn", "gates", "hard", "activation"),
    Fault("rnn", "batch_first", "gru", "layout"),
    Fault("rnn", "last_step", "head", "wiring"),
    Fault(
        "tf1_lstm", "forget_bias", "lstm", "forget_bias", [_rule("rnn", "lstm", "lstm", **{"with": {"forget_bias": 0}})]
    ),
    Fault("audio", "no_clip", "conv1", "clip"),
    Fault("audio", "clip_limit", "conv1", "clip"),
    Fault("audio", "stft", "conv1", "stft"),
    Fault("audio", "dilation", "conv1", "dilation"),
    Fault("audio", "slope", "conv2", "activation"),
    Fault("audio", "pad", "conv2", "padding"),
    Fault("audio", "stride", "conv2", "stride"),
    Fault("audio", "groups", "groups", "groups"),
    Fault("audio", "pool", "mix", "pooling"),
    Fault("audio", "rms", "norm", "normalization"),
    Fault("audio", "no_mask", "head", "mask"),
    Fault("audio", "scale", "head", "attention_scale"),
    Fault("audio", "written+scale", "head", "attention_scale"),
    Fault("audio", "written+softmax_axis", "head", "activation"),
    Fault("audio", "permute", "mix", "layout"),
    Fault("audio", "edges", "ages", "bucket_edges"),
    Fault("audio", "global_pool", "score", "pooling"),
    Fault("audio", "factor", "score", "constant"),
    Fault("audio", "no_factor", "score", "constant"),
    Fault("masked", "tanh", "lstm", "activation"),
    Fault("masked", "unpacked", "lstm", "mask"),
    Fault("masked", "plain_mean", "bag", "mask"),
    Fault("stateful", "forgets", "gru", "state"),
    Fault("transformer", "epsilon", "norm_b.0", "epsilon"),
    Fault("transformer", "tanh_gelu", "project.0", "activation"),
    Fault("transformer", "written_gelu", "project.1", "activation"),
    Fault("transformer", "heads", "attention0", "heads"),
    Fault("transformer", "no_residual", "norm_b.0", "wiring"),
    Fault("transformer", "square_dense", "pooler", "layout", [_rule("pooler/kernel", "pooler.weight")]),
    Fault(
        "transformer",
        "query_key",
        "attention1.q_proj",
        "swapped_weights",
        [_rule("attention1", "attention1", "attention", **_QK)],
    ),
    Fault(
        "transformer",
        "swapped_layers",
        "expand.0",
        "swapped_weights",
        _swapped("expand0", "expand1", "dense", lambda name: f"{name[:-1]}.{name[-1]}"),
    ),
    Fault(
        "transformer",
        "swapped_kernels",
        "project.0",
        "swapped_weights",
        [_rule(f"project{n}/kernel", f"project.{1 - n}.weight", ops=[{"rearrange": "i o -> o i"}]) for n in (0, 1)],
    ),
]


class Bench:
    """One original with seeded weights and inputs, recorded once."""

    def __init__(self, model, folder, seed=0):
        self.folder, (self.port, self.rules) = folder, MODELS[model]
        self.source, self.trace = getattr(originals, model)(folder, np.random.default_rng(seed)), folder / "trace"
        tf2torch.record(self.source, self.trace, seed=seed)

    def mapping(self, overrides=()):
        rules = [*self.rules, *({**rule, "override": True} for rule in overrides)]
        return write_mapping(self.folder, f"rules: {json.dumps(rules)}")

    def verify(self, name="", rules=(), mode="", edit=""):
        port, mapping = self.port(name, edit).eval(), self.mapping(rules)
        if mode != "unloaded" and name not in ("reset_after", "heads", "groups"):  # which load_into refuses
            tf2torch.load_into(port.train(mode == "training"), self.source, mapping)
        return tf2torch.verify(self.source, mapping, port, trace=self.trace, as_is=bool(mode))


def blamed(report):
    """The findings that name a cause. An output that only follows from them names none."""
    return [(finding.name, finding.cause) for finding in report.mismatches if finding.cause]
