"""The public verbs. The command line only parses arguments for these, and prints their results."""
