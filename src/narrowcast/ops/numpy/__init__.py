"""NumPy's and Python's conventions around a pure operation: `out=`, views and writes."""
