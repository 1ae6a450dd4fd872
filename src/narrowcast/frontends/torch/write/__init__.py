"""`convert` for a module: which submodules stay wide, and the hooks that make them so."""
