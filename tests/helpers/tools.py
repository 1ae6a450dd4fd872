"""Outside tools that some tests need. Without one they skip, but in CI they fail."""

import importlib
import os
import shutil

import pytest


def require(found, what):
    if not found:
        in_ci = os.environ.get("NARROWCAST_REQUIRE_TOOLS")
        (pytest.fail if in_ci else pytest.skip)(f"needs {what}")
    return found


def program(*names):
    """The path of the first of these programs that is installed."""
    return require(next(filter(None, map(shutil.which, names)), None), " or ".join(names))


def module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        return require(None, f"the Python package {name} ({error})")
