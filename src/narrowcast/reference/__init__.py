"""The reference interpreter, in NumPy. It shares no arithmetic with the compiler."""

from narrowcast.reference.interpreter import interpret

__all__ = ["interpret"]
