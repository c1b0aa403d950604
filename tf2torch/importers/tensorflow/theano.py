"""Make TensorFlow compute what Theano did with the same file. Today's Keras loads its kernels still mirrored."""

from typing import Any

import numpy as np

from tf2torch.checkpoint import Tensor
from tf2torch.checkpoint.layouts import mirrored_axes
from tf2torch.importers.tensorflow.program import Program, Variable


def convolve_as_theano(program: Program, node: str, tensor: Tensor, layer: Any) -> None:
    axes = mirrored_axes(tensor.layout)
    if not axes or not hasattr(layer, "dilation_rate"):  # a locally connected layer is no convolution
        return
    program.variables[node] = Variable(tensor.shape, lambda: np.flip(tensor.read(), axes))
    if getattr(layer, "padding", "") == "same" and max(getattr(layer, "strides", (1,))) > 1:
        program.notes.append(
            "The model was run by TensorFlow, which may pad a strided `same` convolution on one side only. Theano "
            "padded both, as torch's `padding=kernel_size // 2` does, so compare with outputs that Theano gave."
        )
