"""Multi-head attention."""

from math import prod

from tf2torch.mapping.specs import BOOLEAN
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import BIAS, KERNEL, Layer, Supplied, Weights, recipe

PROJECTIONS = {
    "q_proj": ("query", "query_dense", "_query_dense"),
    "k_proj": ("key", "key_dense", "_key_dense"),
    "v_proj": ("value", "value_dense", "_value_dense"),
    "out_proj": ("attention_output", "output_dense", "_output_dense"),
}
_INPUTS = ("q_proj", "k_proj", "v_proj")


@recipe("attention", separate=BOOLEAN)
def attention(layer: Layer, separate: bool = False) -> Weights:
    """MultiHeadAttention to nn.MultiheadAttention, or with `separate: true` to q_proj, k_proj, v_proj and out_proj."""
    weights: dict[str, Expr] = {}
    biases: dict[str, Expr | Supplied] = {}
    for name, spellings in PROJECTIONS.items():
        part = layer.part(spellings)
        kernel = part.main(KERNEL, [3, 4, 5] if name == "out_proj" else [3])
        inputs = 2 if name == "out_proj" else 1  # (width, heads, size) on the way in; (heads, size, ...) out
        flat = build.reshape(kernel, (prod(kernel.shape[:inputs]), prod(kernel.shape[inputs:])))
        weights[name], bias = build.permute(flat, (1, 0)), part.get(BIAS, kernel.shape[inputs:])
        size = flat.shape[1:]
        biases[name] = build.reshape(bias, size) if bias else Supplied(build.full(size, 0, kernel.dtype))
    if separate:
        return {
            f"{name}.{kind}": held[name] for name in weights for kind, held in (("weight", weights), ("bias", biases))
        }

    width, heads, _ = layer.part(PROJECTIONS["q_proj"]).main(KERNEL, [3]).shape
    layer.remarks.settings["num_heads"] = (heads, f"its kernels show {heads} heads. Set num_heads={heads}.")
    if any(weight.shape[0] != width for weight in weights.values()):
        raise ShapeError(
            f"nn.MultiheadAttention needs heads × size, and the output, to equal the query's width {width}. "
            "Use four nn.Linear modules, and add `with: {separate: true}`."
        )
    inward = [weights[name] for name in _INPUTS]
    same_widths = all(weight.shape[1] == width for weight in inward)
    parts = [biases[name] for name in _INPUTS]
    joined = build.concat([part.value if isinstance(part, Supplied) else part for part in parts], 0)
    return {
        **(
            {"in_proj_weight": build.concat(inward, 0)} if same_widths else {f"{n}_weight": weights[n] for n in _INPUTS}
        ),
        "in_proj_bias": joined if joined.sources() else Supplied(joined),
        "out_proj.weight": weights["out_proj"],
        "out_proj.bias": biases["out_proj"],
    }
