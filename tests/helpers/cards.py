"""What the tests for a card need besides the card. Without it they skip, and name it."""

import os

import tools
from onnx_models import MINILM

import narrowcast as nc
from narrowcast.backends.gpu.cuda import libraries
from narrowcast.backends.registry import open_device


def require_libraries(*engines):
    for engine in engines:
        reason = libraries.absence(open_device("cuda"), engine)
        tools.require(not reason, f"{engine}: {reason}")


def minilm():
    """From the hub, or from the file that `scripts/check_gpu.py --minilm` was given."""
    try:
        return nc.onnx.load(os.environ.get("MINILM_FILE", MINILM))
    except (OSError, ImportError) as error:
        return tools.require(None, f"MiniLM: {error}")
