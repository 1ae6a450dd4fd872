"""A function that is written with NumPy. Tracing it is the work of `jit`."""
