"""Make inputs from a graph, so that a port is tested on what the model can do. See docs/probes.md."""
