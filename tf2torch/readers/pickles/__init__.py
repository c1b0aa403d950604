"""Pickles, which are parsed and never run. Torch files and NumPy dumps share this."""
