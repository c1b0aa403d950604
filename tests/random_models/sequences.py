"""Embeddings, masks, recurrent layers and attention."""

import textwrap

from tests.random_models.design import Way
from tests.random_models.pointwise import activated

RECURRENT = {"LSTM": ("LSTM", 4), "GRU": ("GRU", 3), "SimpleRNN": ("RNN", 1)}  # torch's name, and the number of gates


def embedding(design, ids, masked, rows=None):
    rows, width = rows or design.VOCABULARY, design.width()
    mask = design.add_mask(ids, Way("x != 0"), Way("x > 0")) if masked else None
    way = Way("self.layer(x)", "last", f"nn.Embedding({rows}, {width})", {"layer": "embedding"})
    step = design.add(design.layer("Embedding", rows, width, mask_zero=masked), ids, way)
    step.mask = mask
    return step


def masking(design, x):
    mask = design.add_mask(x, Way("(x != 0.0).any(-1)", "last"), Way("x.abs().sum(-1) > 0.0", "last"))
    step = design.add(design.layer("Masking"), x, Way("x", "last"))
    step.mask = mask
    return step


def buckets(design, x):
    edges = sorted(design.rng.sample([-20.0, -3.0, -1.0, -0.25, 0.5, 1.0, 2.0, 8.0, 30.0], 4))
    way = Way(f"torch.bucketize(x, x.new_tensor({edges}), right=True)")
    ids = design.add(design.layer("Discretization", edges), x, way)
    return embedding(design, ids, masked=False, rows=len(edges) + 1)


def _stock_way(
    x, kind, units, sequences, time_first, *, both=False, backwards=False, stateful=False, repeats=False, extra=""
):
    name = RECURRENT[kind][0]
    module = f"nn.{name}({x.channels}, {units}, batch_first={not time_first}, bidirectional={both}{extra})"
    lines = ["x = x.flip(1)"] if backwards else []
    if time_first:
        lines.append("x = x.transpose(0, 1)")
    if x.mask:
        lines.append(f"length = x.shape[{0 if time_first else 1}]")
        lines.append(f"x = pack_padded_sequence(x, mask.sum(1), batch_first={not time_first}, enforce_sorted=False)")
    lines.append("steps, state = self.layer(x, self.state)" if stateful else "steps, state = self.layer(x)")
    if stateful:
        lines.append("self.state = state")
    last = "state[0]" if kind == "LSTM" else "state"
    if not sequences:
        lines.append(f"torch.cat([{last}[0], {last}[1]], dim=-1)" if both else f"{last}[-1]")
    elif x.mask:
        lines.append("steps = pad_packed_sequence(steps, batch_first=True, total_length=length)[0]")
        # Keras repeats the last output over padded steps. That matters only where it drops the mask.
        lines.append(f"torch.where(mask[..., None], steps, {last}[-1][:, None])" if repeats else "steps")
    else:
        lines.append("steps.transpose(0, 1)" if time_first else "steps")
    return Way("\n".join(lines), "last", module, {"layer": name.lower()}, "self.state = None" if stateful else "")


def _loop(x, kind, units, body, sequences, backwards, stateful):
    """A loop over time around `body`, which makes `new_h`, and for an LSTM `new_c`, from `step`."""
    states = ["h", "c"] if kind == "LSTM" else ["h"]
    lines = [f"{state} = x.new_zeros(x.shape[0], {units})" for state in states]
    if stateful:
        lines += ["if self.state is not None:", f"    [{', '.join(states)}] = self.state"]
    times = "reversed(range(x.shape[1]))" if backwards else "range(x.shape[1])"
    lines += ["steps = []", f"for t in {times}:", "    step = x[:, t]", textwrap.indent(body, "    ")]
    for state in states:
        update = f"torch.where(mask[:, t, None], new_{state}, {state})" if x.mask else f"new_{state}"
        lines.append(f"    {state} = {update}")
    lines.append("    steps.append(h)")
    if stateful:
        lines.append(f"self.state = [{', '.join(states)}]")
    return "\n".join([*lines, "torch.stack(steps, dim=1)" if sequences else "h"])


def _cell_by_hand(design, kind, units, activation, gate, reset_after):
    given = "F.linear(step, self.layer.weight_ih, self.layer.bias_ih)"
    kept = "F.linear(h, self.layer.weight_hh, self.layer.bias_hh)"
    if kind == "SimpleRNN":
        return f"new_h = {activated(design, activation, f'{given} + {kept}')}"
    if kind == "LSTM":
        i, f, o = (activated(design, gate, name) for name in "ifo")
        return (
            f"i, f, g, o = ({given} + {kept}).chunk(4, dim=1)\n"
            f"new_c = {f} * c + {i} * {activated(design, activation, 'g')}\n"
            f"new_h = {o} * {activated(design, activation, 'new_c')}"
        )
    candidate = "xn + r * hn" if reset_after else f"xn + F.linear(r * h, self.layer.weight_hh[{2 * units}:])"
    return (
        f"xr, xz, xn = {given}.chunk(3, dim=1)\nhr, hz, hn = {kept}.chunk(3, dim=1)\n"
        f"r = {activated(design, gate, 'xr + hr')}\nz = {activated(design, gate, 'xz + hz')}\n"
        f"new_h = z * h + (1 - z) * {activated(design, activation, candidate)}"
    )


def recurrent(design, x, sequences=True, stateful=False):
    if x.rank != 1 or x.sizes[0] > 24:
        return None
    kind, units = design.pick("LSTM", "LSTM", "GRU", "GRU", "SimpleRNN"), design.width()
    name, gates = RECURRENT[kind]
    if not stateful and design.chance(0.3):
        inner = getattr(design.keras.layers, kind)(units, return_sequences=sequences)
        ways = (_stock_way(x, kind, units, sequences, first, both=True) for first in (False, False, True))
        return design.add(design.layer("Bidirectional", inner), x, *ways)
    activation = design.pick("tanh", "tanh", "tanh", "tanh", "relu", "softsign")
    gate = "hard_sigmoid" if kind != "SimpleRNN" and design.chance(0.15) else "sigmoid"
    reset_after, backwards = kind != "GRU" or design.chance(0.75), not x.mask and design.chance(0.15)
    settings = {"return_sequences": sequences, "go_backwards": backwards, "stateful": stateful}
    if kind != "SimpleRNN":
        settings["recurrent_activation"] = gate
    if kind == "GRU":
        settings["reset_after"] = reset_after
    layer = design.layer(kind, units, activation=activation, **settings)
    tensor = layer(x.tensor)

    def looped(body, module):
        options = {"cell": True} if reset_after else {"cell": True, "reset_after": False}
        code = _loop(x, kind, units, body, sequences, backwards, stateful)
        rule = {"layer": name.lower(), "with": options}
        return Way(code, "last", module, rule, "self.state = None" if stateful else "")

    by_hand = _cell_by_hand(design, kind, units, activation, gate, reset_after)
    ways = [looped(by_hand, f"GateWeights({x.channels}, {units}, {gates})")]
    is_relu_rnn = kind == "SimpleRNN" and activation == "relu"
    if is_relu_rnn or (activation, gate, reset_after) == ("tanh", "sigmoid", True):
        extra = ", nonlinearity='relu'" if is_relu_rnn else ""
        body = "new_h, new_c = self.layer(step, (h, c))" if kind == "LSTM" else "new_h = self.layer(step, h)"
        ways.append(looped(body, f"nn.{name}Cell({x.channels}, {units}{extra})"))
        repeats = getattr(tensor, "_keras_mask", None) is None
        options = {"backwards": backwards, "stateful": stateful, "repeats": repeats, "extra": extra}
        ways += [_stock_way(x, kind, units, sequences, first, **options) for first in (False, False, True)]
    return design.add(layer, x, *ways, tensor=tensor)


def stacked_recurrent(design, x):
    """Two Keras layers, which are one torch module."""
    if x.rank != 1 or x.sizes[0] > 24 or x.mask:
        return None
    kind, units, name = design.pick("LSTM", "GRU"), design.width(), design.name("stack")
    tensor, rules = x.tensor, []
    for index in range(2):
        tensor = getattr(design.keras.layers, kind)(units, return_sequences=True, name=f"{name}_{index}")(tensor)
        rules.append({"from": f"{name}_{index}", "layer": kind.lower(), "with": {"index": index}})
    module = f"nn.{kind}({x.channels}, {units}, num_layers=2, batch_first=True)"
    return design.add(name, x, Way("self.layer(x)[0]", "last", module, rules), tensor=tensor)


def decoder(design, x, state):
    layer = design.layer("GRU", state.channels, return_sequences=True)
    module = f"nn.GRU({x.channels}, {state.channels}, batch_first=True)"
    way = Way("self.layer(x, y.unsqueeze(0))[0]", "last", module, {"layer": "gru"})
    return design.add(layer, x, way, y=state, tensor=layer(x.tensor, initial_state=state.tensor))


def repeat_vector(design, x):
    times = design.pick(2, 3, 5)
    return design.add(design.layer("RepeatVector", times), x, Way(f"x.unsqueeze(1).repeat(1, {times}, 1)", "last"))


def convolutional_lstm(design, x):
    filters, sequences = design.pick(2, 3), design.chance(0.5)
    settings = {"padding": "same", "recurrent_activation": "sigmoid", "return_sequences": sequences}
    code = (
        f"h = x.new_zeros(x.shape[0], {filters}, x.shape[3], x.shape[4])\n"
        "c = torch.zeros_like(h)\n"
        "steps = []\n"
        "for t in range(x.shape[2]):\n"
        "    given = F.conv2d(x[:, :, t], self.layer.weight_ih, self.layer.bias, padding=1)\n"
        "    i, f, g, o = (given + F.conv2d(h, self.layer.weight_hh, padding=1)).chunk(4, dim=1)\n"
        "    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)\n"
        "    h = torch.sigmoid(o) * torch.tanh(c)\n"
        "    steps.append(h)\n"
    ) + ("torch.stack(steps, dim=2)" if sequences else "h")
    way = Way(code, "first", f"ConvGateWeights({x.channels}, {filters})", {"layer": "conv_lstm"})
    sizes = x.sizes if sequences else x.sizes[1:]
    return design.add(design.layer("ConvLSTM2D", filters, 3, **settings), x, way, sizes=sizes)


def dot_attention(design, x):
    if x.rank != 1:
        return None
    layer = design.layer("Attention")
    ways = "(x @ x.transpose(1, 2)).softmax(-1) @ x", "F.scaled_dot_product_attention(x, x, x, scale=1.0)"
    return design.add(layer, x, *(Way(code, "last") for code in ways), tensor=layer([x.tensor, x.tensor]))


def _projections(widths):
    return "nn.ModuleDict({" + ", ".join(f"'{name}': nn.Linear{pair}" for name, pair in widths.items()) + "})"


def _attention_by_hand(x, size, causal, last, repeats=1):
    """Attention of `x` over `y` from four linear layers: with the formula, and with torch's function."""
    start = "".join(
        f"{name} = self.layer.{name}_proj({given}).unflatten(-1, (-1, {size})).transpose(1, 2)\n"
        for name, given in (("q", "x"), ("k", "y"), ("v", "y"))
    )
    if repeats > 1:
        start += "".join(f"{name} = {name}.repeat_interleave({repeats}, dim=1)\n" for name in "kv")
    allowed = ["mask[:, None, None, :]"] if x.mask else []
    if causal:
        allowed.append("torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(0)")
    formula = f"scores = q @ k.transpose(-1, -2) / math.sqrt({size})\n"
    if allowed:
        start += f"allowed = {' & '.join(allowed)}\n"
        formula += "scores = scores.masked_fill(~allowed, -1e9)\n"
    formula += "mixed = scores.softmax(-1) @ v\n"
    function = f"mixed = F.scaled_dot_product_attention(q, k, v{', attn_mask=allowed' if allowed else ''})\n"
    return [f"{start}{middle}self.layer.{last}(mixed.transpose(1, 2).flatten(2))" for middle in (formula, function)]


def attention(design, x, y=None):
    if x.rank != 1:
        return None
    y, heads, width = y or x, design.pick(1, 2, 2, 3), x.channels
    size = width // heads if width % heads == 0 and design.chance(0.8) else design.pick(2, 4)
    causal, inner = y is x and design.chance(0.3), heads * size
    layer = design.layer("MultiHeadAttention", heads, size)
    widths = {"q_proj": (width, inner), "k_proj": (y.channels, inner), "v_proj": (y.channels, inner)}
    module, rule = _projections(widths | {"out_proj": (inner, width)}), {"layer": "attention"}
    separate = rule | {"with": {"separate": True}}
    ways = [Way(code, "last", module, separate) for code in _attention_by_hand(x, size, causal, "out_proj")]
    if inner == width:
        module = f"nn.MultiheadAttention({width}, {heads}, kdim={y.channels}, vdim={y.channels}, batch_first=True)"
        masks = ", key_padding_mask=~mask" if x.mask else ""
        if causal:
            masks += ", attn_mask=torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)"
        ways += [Way(f"self.layer(x, y, y{masks})[0]", "last", module, rule)] * 2
    return design.add(layer, x, *ways, y=y, tensor=layer(x.tensor, y.tensor, use_causal_mask=causal))


def grouped_attention(design, x):
    if x.rank != 1 or not design.is_keras3:
        return None
    size, width = design.pick(2, 3), x.channels
    layer = design.layer("GroupQueryAttention", size, 4, 2)
    shared = (width, 2 * size)
    widths = {"q_proj": (width, 4 * size), "k_proj": shared, "v_proj": shared, "o_proj": (4 * size, width)}
    codes = _attention_by_hand(x, size, False, "o_proj", repeats=2)
    ways = (Way(code, "last", _projections(widths), {"layer": "group_query_attention"}) for code in codes)
    return design.add(layer, x, *ways, y=x, tensor=layer(x.tensor, x.tensor))


KEEP_MASKS = [recurrent] * 3 + [attention] * 2 + [grouped_attention]
WITH_WEIGHTS = [*KEEP_MASKS, stacked_recurrent]
WITHOUT_WEIGHTS = [dot_attention]
