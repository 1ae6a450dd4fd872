"""NumPy's functions, and those that it lacks, written over the primitives.

Importing this package registers every function with NumPy's dispatch. Start with `core`, which the
rest are written in. Most functions are pure operations on tracers. What a call does to memory is
wrapped around them, in `numpy`.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    # Of the layers, only convolution has functions of NumPy's. The rest are imported by name.
    if ".nn." not in _module.name or _module.name.endswith(".convolution"):
        importlib.import_module(_module.name)
