"""Run the frameworks: record a TensorFlow model in a trace, and build and fill a torch model."""
