"""Where this package's source is, found so that no module depends on its own place in it."""

import hashlib
import os
import sys

FOLDER: str = sys.modules[__name__.partition(".")[0]].__path__[0]
PREFIX = FOLDER + os.sep
"""How the path of each of its files begins."""


def source_digest(folder: str = FOLDER) -> str:
    """It covers every module, so none can drop out of it by being moved or added."""
    digest = hashlib.sha256()
    for parent, _, names in sorted(os.walk(folder)):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(parent, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()
