"""The GPU's schedule: each stage as launches over a grid of threads."""
