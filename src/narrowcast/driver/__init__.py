"""The pipeline as a whole, and its caches."""
