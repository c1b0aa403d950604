import numpy as np
import pytest
import torch
from torch import nn

from tests.recipes.layer_oracle import assert_close, load, normal, port, refusal, refusal_of_layer
from tests.support import randomise, save_objects


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("key_width", "value_width"), [(6, 6), (5, 4), (6, 4)])
def test_multi_head_attention(tmp_path, keras, key_width, value_width, bias):
    query, key, value = normal(2, 3, 6), normal(2, 4, key_width), normal(2, 4, value_width)[::-1].copy()
    attend = np.tri(3, 4, 1, dtype=bool)
    layer = keras.layers.MultiHeadAttention(2, 3, use_bias=bias)
    layer(query, value, key)
    module = nn.MultiheadAttention(6, 2, bias=bias, kdim=key_width, vdim=value_width, batch_first=True)
    port(tmp_path, layer, module, "attention")
    output, _ = module(*map(torch.from_numpy, (query, key, value)), attn_mask=torch.from_numpy(~attend))
    assert_close(output, layer(query, value, key, attention_mask=attend[None]))


@pytest.mark.parametrize("form", ["h5", "keras"])
def test_attention_from_keras_files(tmp_path, keras, rng, form):
    x, given = normal(2, 3, 6), keras.Input((3, 6))
    model = randomise(keras.Model(given, keras.layers.MultiHeadAttention(3, 2, name="it")(given, given)), rng)
    model.save(str(source := tmp_path / f"m.{form}"))
    module = load(nn.MultiheadAttention(6, 3, batch_first=True), source, "{from: it, to: ., layer: attention}")
    assert_close(module(*[torch.from_numpy(x)] * 3)[0], model(x))


def test_four_linears_under_other_names(tmp_path, keras):
    x, layer = normal(2, 3, 5), keras.layers.MultiHeadAttention(2, 3, value_dim=4, output_shape=7)
    assert "add `with: {separate: true}`" in refusal_of_attention(tmp_path, layer, x)

    sizes = {"query": (5, 6), "k_proj": (5, 6), "v_proj": (5, 8), "out": (8, 7)}
    module = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    port(tmp_path, layer, module, "attention, with: {separate: true}, rename: {q_proj: query, out_proj: out}")
    heads = [module[name](torch.from_numpy(x)).unflatten(-1, (2, -1)).transpose(1, 2) for name in list(sizes)[:3]]
    assert_close(module.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)), layer(x, x))


def refusal_of_attention(folder, layer, x):
    layer(x, x)
    return refusal(save_objects(folder / "m", it=layer), "attention")


def einsum_rule(equation):
    return f'einsum_dense, with: {{equation: "{equation}"}}'


@pytest.mark.parametrize(
    ("equation", "shape", "output", "bias_axes"),
    [
        ("abc,cde->abde", (2, 3, 4), (3, 2, 3), "de"),
        ("abc,cde->abde", (2, 3, 4), (3, 3, 3), "d"),
        ("abc,cde->abde", (2, 3, 4), (3, 3, 3), "e"),
        ("abc,ecd->abde", (2, 3, 3), (3, 3, 3), "de"),
        ("abcd,dce->abe", (2, 3, 4, 4), (3, 5), None),
        ("...c,cd->...d", (2, 3, 4), (4,), "d"),
    ],
)
def test_einsum_dense(tmp_path, keras, equation, shape, output, bias_axes):
    x, layer = normal(*shape), keras.layers.EinsumDense(equation, output, bias_axes=bias_axes)
    width = np.prod(layer(x).shape[2:])
    module = port(tmp_path, layer, nn.Linear(x[0, 0].size, width, bool(bias_axes)), einsum_rule(equation))
    assert_close(module(torch.from_numpy(x).flatten(2)), np.reshape(layer(x), (2, 3, -1)))


@pytest.mark.parametrize(
    ("equation", "output", "bias_axes", "rule", "message"),
    [
        ("abc,cd->abd", (3, 4), "d", "einsum_dense", "does not say which axes are inputs"),
        ("abc,cd->abd", (3, 4), "d", einsum_rule("abc,cde->abde"), "but the equation names the axes cde"),
        ("abc,cd->abd", (3, 4), "bd", None, "differs by position"),
        ("abc,bcd->abd", (3, 4), None, None, "other weights for each position"),
        ("ab...,bc->ac...", (4,), "c", None, "in place of `...`"),
    ],
)
def test_einsum_dense_refusals(tmp_path, keras, equation, output, bias_axes, rule, message):
    layer = keras.layers.EinsumDense(equation, output, bias_axes=bias_axes)
    assert message in refusal_of_layer(tmp_path, layer, rule or einsum_rule(equation), (2, 3, 4))
