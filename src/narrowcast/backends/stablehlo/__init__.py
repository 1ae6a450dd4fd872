"""A graph as StableHLO text, with the interpreter's bits wherever StableHLO can say them."""

from narrowcast.backends.stablehlo.program import to_stablehlo

__all__ = ["to_stablehlo"]
