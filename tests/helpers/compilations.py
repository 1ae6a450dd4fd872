"""Counting the programs that are compiled."""

from contextlib import contextmanager

import pytest

from narrowcast.driver import pipeline


@contextmanager
def counted():
    """Gives a list, which gains each graph that enters the pipeline."""
    graphs = []

    def noted(graph):
        graphs.append(graph)
        return graph

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "PASSES", [noted, *pipeline.PASSES])
        yield graphs
