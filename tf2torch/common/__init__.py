"""Small things that every package uses: errors, text, dtypes, boxes and files."""
