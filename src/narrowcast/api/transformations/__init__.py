"""Functions of functions: derivatives, `vmap`, `narrow` and control flow."""
