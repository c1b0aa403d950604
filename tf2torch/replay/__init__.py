"""Run a torch model with TensorFlow's recorded values patched in, for verification and for inference."""
