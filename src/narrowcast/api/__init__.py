"""The public objects: arrays, compiled functions and models."""
