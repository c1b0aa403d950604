"""Make the op graph and the layer graph of a source."""
