"""The GPU's schedule: the CPU's stages, each as launches over a grid of threads."""

from narrowcast.backends.gpu.schedule.kernels import Kernel
from narrowcast.backends.gpu.schedule.launches import Launch
from narrowcast.backends.gpu.schedule.program import Arguments, Program, Step, schedule

__all__ = ["Arguments", "Kernel", "Launch", "Program", "Step", "schedule"]
