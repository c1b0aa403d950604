"""Change one thing in a twin's code, at random. The changes know Python and torch's names, and no fault."""

import ast
import copy
from collections import defaultdict
from dataclasses import dataclass

from tests.random_models.twins import Line

# A name or a string may become any other of its group.
GROUPS = [
    "relu relu6 elu selu gelu silu mish softplus softsign leaky_relu hardswish hardsigmoid hardtanh celu",
    "ReLU ReLU6 ELU SELU GELU SiLU Mish Softplus Softsign LeakyReLU Hardswish Hardsigmoid Tanh Sigmoid Identity",
    "tanh sigmoid relu",
    "mean sum amax amin",
    "maximum minimum add mul",
    "softmax log_softmax cumsum",
    "Softmax LogSoftmax Softmin",
    "sqrt rsqrt square abs",
    "tril triu",
    "any all",
    "max min",
    "ones_like zeros_like",
    "new_zeros new_ones",
    "weight_ih weight_hh",
    "bias_ih bias_hh",
    "weight bias",
    "q_proj k_proj v_proj",
    "nearest nearest-exact bilinear bicubic area",
    "same valid",
    *(f"max_pool{n}d avg_pool{n}d" for n in (1, 2, 3)),
    *(f"MaxPool{n}d AvgPool{n}d" for n in (1, 2, 3)),
    *(f"adaptive_max_pool{n}d adaptive_avg_pool{n}d" for n in (1, 2, 3)),
]
# Keywords that may be added to a call whose name holds the key.
KEYWORDS = {
    "pool": ["ceil_mode=True", "padding=1"],
    "nn.conv": ["padding_mode='reflect'", "padding_mode='replicate'", "padding_mode='circular'"],
    "convtranspose": ["output_padding=1"],
    "f.pad": ["mode='replicate'", "mode='reflect'", "value=1.0"],
    "gelu": ["approximate='tanh'"],
    "elu": ["alpha=0.5"],
    "softplus": ["beta=2.0", "threshold=5.0"],
    "interpolate": ["antialias=True"],
    "scaled_dot": ["is_causal=True", "scale=1.0"],
    "multihead": ["add_zero_attn=True"],
    "nn.embedding": ["max_norm=2.0", "padding_idx=0"],
    "nn.rnn": ["nonlinearity='relu'"],
}
OPERATORS = [ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod]
COMPARISONS = [ast.Gt, ast.GtE, ast.Lt, ast.NotEq, ast.Eq]


@dataclass
class Mutant:
    source: str
    line: Line  # as it was
    change: str


def _parsed(text):
    return ast.parse(text, mode="eval").body


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _others(name):
    return [other for group in map(str.split, GROUPS) if name in group for other in group if other != name]


def _swaps(items):
    return [[*items[:i], items[i + 1], items[i], *items[i + 2 :]] for i in range(len(items) - 1)]


def constant(node, variables):
    if not isinstance(node, ast.Constant) or node.value is None:
        return []
    value = node.value
    if isinstance(value, bool):
        values = [not value]
    elif isinstance(value, int):
        values = [value + 1, value - 1, value * 2, -value]
    elif isinstance(value, float):
        values = [value * 0.01, value * 0.5, value * 1.1, value * 10, -value] if value else [0.1, -0.1, 1.0]
    else:
        values = _others(value)
    return [_parsed(repr(other)) for other in values if other != value]


def keyword(node, variables):
    if not isinstance(node, ast.Call):
        return []
    name, present = ast.unparse(node.func).lower(), [given.arg for given in node.keywords]
    options = [[given for given in node.keywords if given is not dropped] for dropped in node.keywords]
    for text in (text for key, texts in KEYWORDS.items() if key in name for text in texts):
        added = _parsed(f"f({text})").keywords[0]
        if added.arg not in present:
            options.append([*node.keywords, added])
    return [_with(node, keywords=keywords) for keywords in options]


def operator(node, variables):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        return [_with(node, op=ast.BitOr())]
    if isinstance(node, ast.BinOp):
        return [_with(node, op=other()) for other in OPERATORS if not isinstance(node.op, other)]
    if isinstance(node, ast.Compare):
        return [_with(node, ops=[other()]) for other in COMPARISONS if not isinstance(node.ops[0], other)]
    return []


def swap(node, variables):
    if isinstance(node, ast.BinOp):
        return [_with(node, left=node.right, right=node.left)]
    if isinstance(node, ast.Call):
        return [_with(node, args=args) for args in _swaps(node.args)]
    if isinstance(node, ast.Tuple | ast.List):
        return [_with(node, elts=items) for items in _swaps(node.elts)]
    return []


def drop(node, variables):
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    if isinstance(node, ast.Call):
        return node.args + ([node.func.value] if isinstance(node.func, ast.Attribute) else [])
    return [ast.Pass()] if isinstance(node, ast.Assign) else []


def function(node, variables):
    if isinstance(node, ast.Attribute):
        return [_with(node, attr=other) for other in _others(node.attr)]
    return [_with(node, id=other) for other in _others(node.id)] if isinstance(node, ast.Name) else []


def variable(node, variables):
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in variables:
        return [_with(node, id=other) for other in variables if other != node.id]
    return []


MUTATIONS = [constant, keyword, operator, swap, drop, function, variable]


def mutants(twin, rng):
    """Every mutant once. Each draw takes a layer, then a kind of mutation, then a place and a change."""
    options = defaultdict(lambda: defaultdict(list))
    for method in (node for node in ast.walk(ast.parse(twin.source)) if isinstance(node, ast.FunctionDef)):
        variables = [argument.arg for argument in method.args.args[1:]]
        for statement in method.body:
            nodes = [node for node in ast.walk(statement) if hasattr(node, "lineno")]
            stored = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
            variables = list(dict.fromkeys(variables + stored))
            for node in nodes:
                if step := twin.lines[node.lineno - 1].step:
                    for mutation in MUTATIONS:
                        for new in mutation(node, variables):
                            options[step][mutation].append((node, new))
    while options:
        step = rng.choice(list(options))
        mutation = rng.choice(list(options[step]))
        changes = options[step][mutation]
        node, new = changes.pop(rng.randrange(len(changes)))
        if not changes:
            del options[step][mutation]
        if not options[step]:
            del options[step]
        line = twin.lines[node.lineno - 1]
        text = ast.unparse(new)
        if isinstance(new, ast.BinOp | ast.UnaryOp | ast.Compare):
            text = f"({text})"
        changed = line.text[: node.col_offset] + text + line.text[node.end_col_offset :]
        if changed == line.text:
            continue
        texts = [other.text for other in twin.lines]
        texts[node.lineno - 1] = changed
        yield Mutant("\n".join(texts) + "\n", line, f"{line.text.strip()}  ->  {changed.strip()}")
