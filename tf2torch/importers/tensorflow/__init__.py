"""The op graphs that take TensorFlow to import: graph files, SavedModels and live models."""
