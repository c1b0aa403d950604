"""Converters of TensorFlow's ops."""
