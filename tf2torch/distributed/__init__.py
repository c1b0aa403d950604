"""Work that several processes share: keeping them in step, and the part of a tensor that each one holds."""
