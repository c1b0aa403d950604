"""Multi-head attention."""

from math import prod

from tf2torch.common.specs import BOOLEAN
from tf2torch.plan import build
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr
from tf2torch.recipes.layer import Misfit, StoredLayer, Supplied, Weights
from tf2torch.recipes.linear import DENSE
from tf2torch.recipes.record import Constructor, Settings, Shapes, Sublayer, recipe
from tf2torch.recipes.spellings import (
    BIAS,
    KERNEL,
)

_QUERY = Sublayer("query", "q_proj", ("query", "query_dense", "_query_dense"))
_KEY = Sublayer("key", "k_proj", ("key", "key_dense", "_key_dense"))
_VALUE = Sublayer("value", "v_proj", ("value", "value_dense", "_value_dense"))
_OUTPUT = Sublayer("output", "out_proj", ("attention_output", "output_dense", "_output_dense"))
_INPUTS = ("q_proj", "k_proj", "v_proj")


def _as_linear(layer: StoredLayer, projection: Sublayer) -> dict[str, Expr | Supplied]:
    """Merge the heads of a projection. Its kernel is (width, heads, size), or (heads, size, ...) for the output."""
    part, is_output = layer.part(projection.scopes), projection.role == "output"
    kernel = part.main(KERNEL, [3, 4, 5] if is_output else [3])
    inputs = 2 if is_output else 1
    flat = build.reshape(kernel, (prod(kernel.shape[:inputs]), prod(kernel.shape[inputs:])))
    bias, size = part.get(BIAS, kernel.shape[inputs:]), flat.shape[1:]
    return {
        f"{projection.module}.weight": DENSE.to_torch(flat),
        f"{projection.module}.bias": build.reshape(bias, size) if bias else Supplied(build.full(size, 0, kernel.dtype)),
    }


def _build_attention(settings: Settings, shapes: Shapes) -> Constructor:
    if "q_proj.weight" in shapes:
        raise Misfit("its projections are separate, so it needs a module of its own")
    kwargs = {"dropout": settings.get("dropout", 0.0), "batch_first": True}
    if "k_proj_weight" in shapes:
        kwargs |= {"kdim": shapes["k_proj_weight"][1], "vdim": shapes["v_proj_weight"][1]}
    if "in_proj_bias" not in shapes:
        kwargs["bias"] = False
    return Constructor("nn.MultiheadAttention", (shapes["out_proj.weight"][0], settings["num_heads"]), kwargs)


@recipe(
    "attention",
    keras={"MultiHeadAttention": ()},
    axes=DENSE,  # of each projection
    sublayers=(_QUERY, _KEY, _VALUE, _OUTPUT),
    modules=("nn.MultiheadAttention",),
    options={"separate": BOOLEAN},
    variants=({}, {"separate": True}),
    build=_build_attention,
)
def attention(layer: StoredLayer, separate: bool = False) -> Weights:
    """MultiHeadAttention to nn.MultiheadAttention, or with `separate: true` to q_proj, k_proj, v_proj and out_proj."""
    made = {name: v for part in (_QUERY, _KEY, _VALUE, _OUTPUT) for name, v in _as_linear(layer, part).items()}
    if separate:
        return made

    values = {name: value.value if isinstance(value, Supplied) else value for name, value in made.items()}
    weights = {name: values[f"{name}.weight"] for name in (*_INPUTS, "out_proj")}
    width, heads, _ = layer.part(_QUERY.scopes).main(KERNEL, [3]).shape
    layer.remarks.settings["num_heads"] = (heads, f"its kernels show {heads} heads. Set num_heads={heads}.")
    if any(weight.shape[0] != width for weight in weights.values()):
        raise ShapeError(
            f"nn.MultiheadAttention needs heads × size, and the output, to equal the query's width {width}. "
            "Use four nn.Linear modules, and add `with: {separate: true}`."
        )
    inward = [weights[name] for name in _INPUTS]
    same_widths = all(weight.shape[1] == width for weight in inward)
    joined = build.concat([values[f"{name}.bias"] for name in _INPUTS], 0)
    return {
        **(
            {"in_proj_weight": build.concat(inward, 0)} if same_widths else {f"{n}_weight": weights[n] for n in _INPUTS}
        ),
        "in_proj_bias": joined if joined.sources() else Supplied(joined),
        "out_proj.weight": weights["out_proj"],
        "out_proj.bias": made["out_proj.bias"],
    }


_GROUPED = (_QUERY, _KEY, _VALUE, _OUTPUT._replace(module="o_proj"))
_GATE = Sublayer("gate", "gate_proj", ("gate", "gate_dense", "_gate_dense"))


def _heads(layer: StoredLayer) -> list[int]:
    return [layer.part(projection.scopes).main(KERNEL, [3]).shape[1] for projection in (_QUERY, _KEY, _VALUE)]


@recipe(
    "group_query_attention",
    keras={"GroupQueryAttention GroupedQueryAttention": ()},
    axes=DENSE,  # of each projection
    sublayers=(*_GROUPED, _GATE),
    shown_by=lambda layer, module: len(set(_heads(layer))) > 1,
)
def group_query_attention(layer: StoredLayer) -> Weights:
    """GroupQueryAttention to q_proj, k_proj, v_proj and o_proj, and to gate_proj if it has a gate."""
    query, key, value = _heads(layer)
    if key != value or not key or query % key:
        raise Misfit(f"its {query} query heads do not form groups over {key} key heads and {value} value heads")
    projections = (*_GROUPED, _GATE) if any(map(layer.has, _GATE.scopes)) else _GROUPED
    made = {name: weight for projection in projections for name, weight in _as_linear(layer, projection).items()}
    return {name: weight for name, weight in made.items() if not isinstance(weight, Supplied)}
