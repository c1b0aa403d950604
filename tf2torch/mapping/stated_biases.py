"""Biases that belong to a kernel by the file's ops and not by their names, as in TFLite.

A `layer` rule for the kernel takes its bias along, unless the mapping itself maps or ignores that bias.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from tf2torch.checkpoint import Checkpoint, Node, Tensor
from tf2torch.checkpoint.stated_layer import is_all_zeros
from tf2torch.mapping.model_check import Parameter
from tf2torch.plan import Plan, build


class StatedBiases:
    """Each kernel's bias. A bias of zeros stands for none, so it needs no rule."""

    def __init__(self, checkpoint: Checkpoint, spoken_for: Collection[Tensor]) -> None:
        plain = (layer for layer in checkpoint.stated_layers if not layer.is_recurrent)
        biases = {layer.kernels[0]: bias for layer in plain for bias in layer.biases if bias not in spoken_for}
        self.zeros = {kernel: bias for kernel, bias in biases.items() if is_all_zeros(bias)}
        self.joined = {kernel: bias for kernel, bias in biases.items() if kernel not in self.zeros}
        replaced = {bias for layer in checkpoint.stated_layers for bias in layer.zeros if bias not in spoken_for}
        self.needless = {*self.zeros.values(), *replaced}

    def supply_zeros(self, plan: Plan, model: Mapping[str, Parameter]) -> None:
        """Write zeros where the torch layer has a bias all the same."""
        if not self.zeros:
            return
        for key, target in list(plan.targets.items()):
            bias, kernels = f"{key.removesuffix('weight')}bias", target.value.sources()
            is_wanted = bias in model and bias not in plan.targets
            if is_wanted and target.layer and kernels and all(kernel in self.zeros for kernel in kernels):
                value = build.full(model[bias].shape, 0, target.value.dtype)
                plan.targets[bias] = replace(target, key=bias, value=value, steps=(target.layer,), supplied=True)


def with_bias(node: Node, biases: Mapping[Tensor, Tensor]) -> Node:
    if node.tensor is None or node.tensor not in biases:
        return node
    layer = Node(node.parent, node.name)
    layer.tensor, layer.insert(["bias"]).tensor = node.tensor, biases[node.tensor]
    return layer
