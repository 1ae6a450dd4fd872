"""ONNX's node tests, compiled."""

import pytest
from node_cases import cases, check


@pytest.mark.slow
@pytest.mark.parametrize("name", cases())
def test_node(name):
    check(cases()[name], "cpu")
