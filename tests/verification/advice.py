"""How a reader follows the advice for a planted fault.

Each entry has a pattern for the advice, and makes a change from what the pattern captures: code to stand in the port
where the fault is, or rules for the mapping. So the classes and numbers that are tested are those of the report.
"""

import json


def _code(template):
    return lambda *parts: {"edit": template.format(*parts)}


def _rule(source, target=None, **more):
    return lambda recipe: {"rules": [{"from": source, "to": target or source, "layer": recipe, **more}]}


def _flatten(shape):
    return {"rules": [{"from": "fc1", "to": "fc1", "layer": "dense", "with": {"flatten": json.loads(shape)}}]}


def _source(target, recipe):
    return lambda source: {"rules": [{"from": source, "to": target, "layer": recipe}]}


def _loaded_in_eval_mode():
    return {"mode": ""}


_AS_IT_STANDS = _code("{}")
_END = r" \(error"
_RECIPE = r"[Uu]se `layer: (\w+)`"
_RNN = r"Use (tf2torch\.nn\.\w+)\(\.\.\., (.+)\)" + _END

ADVICE = {
    "cnn-epsilon": (r"Set eps=(\S+)", _AS_IT_STANDS),
    "cnn-conv_padding": (r"Use (tf2torch\.nn\.\w+)", _code("{}(3, 8, 3, 2)")),
    "cnn-max_pool": (r"Use (.+)" + _END, _AS_IT_STANDS),
    "cnn-transposed_padding": (r"Use (tf2torch\.nn\.\w+)", _code("{}(8, 6, 3, 2)")),
    "cnn-flatten": (r"flatten: (\[.+?\])", _flatten),
    "cnn-square_dense": (_RECIPE, _rule("fc2")),
    "cnn-swapped_convs": (r"Map (\w+) here", _source("conv2", "conv")),
    "cnn-hard_sigmoid": (r"hard sigmoid, (.+?)(?: after|" + _END + ")", _AS_IT_STANDS),
    "cnn-no_skip": (r"TensorFlow adds the (?:input of conv2|`max_pool2d` of the output of bn1)", _code("skip")),
    "cnn-nearest": (r"F\.interpolate\(x, size, mode=('.+')\)", _AS_IT_STANDS),
    "cnn-pixel_shuffle": (r"Use (.+)" + _END, _AS_IT_STANDS),
    "cnn-lrn": (r"LocalResponseNorm\(size=5, alpha=(\S+), beta=0.75, k=1\)", _AS_IT_STANDS),
    "cnn-input_range": (r"sees the input as (.+)\. Give", _AS_IT_STANDS),
    "cnn-dropout": (r"pass training=(self\.training)", _AS_IT_STANDS),
    "cnn-unloaded": (r"it was never loaded", _loaded_in_eval_mode),
    "rnn-gru_gates": (_RECIPE, _rule("gru")),
    "rnn-reset_after": (_RNN, _code("{}(6, 6, batch_first=True, {})")),
    "tf1_lstm-forget_bias": (_RECIPE, _rule("rnn", "lstm")),
    "transformer-heads": (r"Set num_heads=(\d+)", _AS_IT_STANDS),
    "audio-no_clip": (r"Add (.+) there", _AS_IT_STANDS),
    "audio-clip_limit": (r"should be (.+)" + _END, _AS_IT_STANDS),
    "audio-stft": (r"Use (.+)" + _END, _AS_IT_STANDS),
    "audio-dilation": (r"TensorFlow's is (\(.+?\))\. Set that", _AS_IT_STANDS),
    "audio-slope": (r"`leaky_relu` before it should be F.leaky_relu with negative_slope=(\S+)", _AS_IT_STANDS),
    "audio-pad": (r"should be F\.pad\(x, (\(.+?\))\)", _AS_IT_STANDS),
    "audio-stride": (r"TensorFlow's is (\(.+?\))\. Set that" + _END, _AS_IT_STANDS),
    "audio-groups": (r"Set num_groups=(\d+)", _AS_IT_STANDS),
    "audio-pool": (r"Use (.+)" + _END, _AS_IT_STANDS),
    "audio-rms": (r"Write (.+), with var, mean = (.+)" + _END, _code("WrittenNorm({!r}, {!r})")),
    "audio-no_mask": (r"masks every later key\. Pass attn_mask, False where", _code("torch.ones(4, 4).bool().tril()")),
    "audio-scale": (r"Pass scale=(\S+)", _AS_IT_STANDS),
    "audio-written+scale": (r"Multiply them by (\S+)", _code("0.5 * {}")),
    "audio-written+softmax_axis": (r"should be softmax\(dim=(-?\d)\)", _AS_IT_STANDS),
    "audio-permute": (r"should be x\.permute(\(.+?\))", _AS_IT_STANDS),
    "audio-edges": (r"Use (.+)" + _END, _AS_IT_STANDS),
    "audio-global_pool": (r"`mean` before it should be `(\w+)`", _code("torch.{}")),
    "audio-factor": (r"uses 2\. Write (\S+) there", _AS_IT_STANDS),
    "audio-no_factor": (r"computes (.+) from the result of `amax`", _code("lambda x: {}")),
    "masked-tanh": (_RNN, _code("{}(4, 5, batch_first=True, {})")),
    "masked-unpacked": (r"Pack the input with (pack_padded_sequence\(.+?\))", _AS_IT_STANDS),
    "masked-plain_mean": (r"Use (.+) for the `mean`", _AS_IT_STANDS),
    "stateful-forgets": (r"Keep the state that gru returns, and pass it as hx", _code("state")),
}
