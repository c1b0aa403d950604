"""Converters of Keras' layers, whether a config lists them or patterns found them."""
