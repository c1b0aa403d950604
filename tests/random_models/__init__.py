"""Seeded random Keras models, right torch twins of them, and random mutants of those twins."""

from tests.random_models.models import keras_model, random_design

__all__ = ["keras_model", "random_design"]
