"""The machines that narrowcast compiles for."""

from narrowcast.targets.cpus import TARGETS, find_target, host
from narrowcast.targets.target import Target

__all__ = ["TARGETS", "Target", "find_target", "host"]
