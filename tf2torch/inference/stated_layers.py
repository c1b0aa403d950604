"""Regroup the source's layers as its ops do, where the file states them."""

from __future__ import annotations

from tf2torch.checkpoint import Checkpoint, Tensor
from tf2torch.checkpoint.stated_layer import StatedLayer, is_all_zeros
from tf2torch.inference.parts import Origin, total_size


def as_stated(checkpoint: Checkpoint, origins: list[Origin]) -> list[Origin]:
    holders = {tensor: origin for origin in origins for tensor in origin.tensors.values()}
    cells, absorbed = [], set[Tensor]()
    for number, layer in enumerate(checkpoint.stated_layers):
        if layer.is_recurrent:
            cells.append(_cell(checkpoint, layer))
            absorbed.update(layer.kernels, layer.biases)
        elif (origin := holders.get(layer.kernels[0])) and origin.family == "plain" and not origin.compound:
            if not layer.is_named:
                origin.route = (f"layer_{number}",)
            absorbed.update(layer.biases, layer.zeros)
            # Zeros fit a torch layer with a bias or without, as a layer with no bias does.
            if layer.biases and not origin.has_bias and not is_all_zeros(bias := layer.biases[0]):
                origin.tensors[bias.path], origin.loose["bias"] = bias, bias.path
                origin.has_bias, origin.rows = True, bias.size
    return [origin for origin in origins if not absorbed.issuperset(origin.tensors.values())] + cells


def _cell(checkpoint: Checkpoint, layer: StatedLayer) -> Origin:
    return Origin(
        name=layer.name,
        route=(layer.name,),
        node=next(filter(None, (namespace.find([layer.name]) for namespace in checkpoint.namespaces()))),
        family="recurrent",
        recipes=("lstm", "rnn"),
        shape=layer.kernels[0].shape,
        size=total_size(kernel.shape for kernel in layer.kernels),
        tensors={tensor.path: tensor for tensor in (*layer.kernels, *layer.biases)},
    )
