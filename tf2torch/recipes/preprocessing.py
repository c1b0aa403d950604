"""What preprocessing layers learned, for their twins in tf2torch.nn."""

import json

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.preprocessing import first_index
from tf2torch.common.dtypes import DTYPES, Array
from tf2torch.plan import build
from tf2torch.plan.expr import Expr, Recoded
from tf2torch.recipes.layer import Misfit, StoredLayer, Weights
from tf2torch.recipes.record import recipe


def packed(tokens: Array) -> Array:
    """Strings become the bytes of a JSON list, which is how tf2torch.nn holds them."""
    import numpy as np

    if tokens.dtype != object:
        return tokens.astype("int64") if tokens.dtype.kind == "i" else tokens
    texts = [token.decode("utf-8", "surrogateescape") for token in tokens]
    text = json.dumps(texts, ensure_ascii=False, separators=(",", ":"))
    return np.frombuffer(text.encode("utf-8", "surrogateescape"), "uint8")


def _for_torch(tensor: Tensor) -> Expr:
    if tensor.dtype.kind != "string":
        return build.cast(build.source(tensor), DTYPES["int64"]) if tensor.dtype.kind == "int" else build.source(tensor)
    values = packed(tensor.read())
    return Recoded(values.shape, DTYPES["uint8"], tensor.path, values, tensor)


@recipe(
    "vocabulary",
    keras={},
    family="preprocessing",
    modules=("tf2torch.nn.VocabularyHolder",),
)
def vocabulary(layer: StoredLayer) -> Weights:
    """TextVectorization, StringLookup, IntegerLookup or a lookup table, with its IDF weights, to tf2torch.nn's."""
    children = {name: layer.node.children.get(name) for name in ("vocabulary", "values", "idf_weights")}
    held = {name: child.tensor for name, child in children.items() if child and child.tensor}
    if "vocabulary" not in held or held["vocabulary"].role != "preprocessing":
        raise Misfit("it has no vocabulary")
    tokens = held["vocabulary"]
    if tokens.settings and (first := first_index(tokens.settings)) is not None:
        fix = f"its first token has the index {first}. Give the module its mask_token, num_oov_indices and output_mode."
        layer.remarks.settings["first_index"] = first, fix
    is_text = tokens.dtype.kind == "string"
    fix = (
        "it looks up strings, and the module integers." if is_text else "it looks up integers, and the module strings."
    )
    layer.remarks.settings["holds_text"] = is_text, fix
    return {name: _for_torch(tensor) for name, tensor in held.items()}


@recipe("discretization", keras={}, family="preprocessing", modules=("tf2torch.nn.Discretization",))
def discretization(layer: StoredLayer) -> Weights:
    """Discretization to tf2torch.nn.Discretization."""
    return {"bin_boundaries": layer.main(["bin_boundaries"], [1])}


@recipe("normalization", keras={}, family="preprocessing")
def normalization(layer: StoredLayer) -> Weights:
    """Normalization to tf2torch.nn.Normalization. Its `count` has no use there, so list it under `ignore`."""
    mean = layer.need(["mean"])
    if layer.has("gamma") or layer.has("beta"):
        raise Misfit("it has a scale or an offset, which Normalization does not")
    return {"mean": mean, "variance": layer.need(["variance"], mean.shape)}
