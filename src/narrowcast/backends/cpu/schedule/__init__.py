"""The CPU's schedule: stages as calls of kernels, grouped into launches."""
