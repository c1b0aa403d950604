"""Write a mapping for the user: from two dataflow graphs, from names and shapes, or from an existing port."""
