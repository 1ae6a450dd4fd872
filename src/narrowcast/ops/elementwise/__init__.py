"""Functions of single elements that need no approximation. Each rounds once."""
