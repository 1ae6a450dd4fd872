"""The CPU: its launches, its kernels, its native runner, and export to C."""
