"""Ahead-of-time export: a whole program as one object file and a C header."""

from narrowcast.backends.cpu.export.module import Export
from narrowcast.backends.cpu.export.names import Names

__all__ = ["Export", "Names"]
