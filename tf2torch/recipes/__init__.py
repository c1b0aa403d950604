"""Layer recipes: the one home of what differs between TensorFlow's and torch's weight layouts."""

from tf2torch.recipes import activations, attention, convolutions, linear, norms, recurrent
from tf2torch.recipes.layer import RECIPES, Layer, Misfit, Supplied

__all__ = [
    "RECIPES",
    "Layer",
    "Misfit",
    "Supplied",
    "activations",
    "attention",
    "convolutions",
    "linear",
    "norms",
    "recurrent",
]
