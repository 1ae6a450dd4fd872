"""Differentiation and batching. Each replays a graph on tracers, so the results nest freely."""
