"""Show what a source holds, and how two sources differ."""
