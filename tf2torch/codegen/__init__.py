"""Write a torch model from a layer graph.

`translate` has a converter turn each node into statements and modules. `rendering` then names and folds those, and
makes the files. No framework is imported.
"""
