"""Compare a torch model with a TensorFlow trace, name the causes of what differs, and report them."""
